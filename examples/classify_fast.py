"""Make a 2:4 int8 sentiment classifier without labels, and print its accuracy and its speed.

    make .venv/.bench .venv/.int8-peers
    .venv/bin/python examples/classify_fast.py SST2_FOLDER

Each line of the folder's train.tsv and dev.tsv holds a sentence, a tab and a label. The labels are
used only to measure the accuracy. The speed is compared with dense int8 on ONNX Runtime, OpenVINO
and torch.ao.
"""

import argparse
import copy
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor, nn

import asp

sys.path.append(str(Path(__file__).parents[1] / "tools"))  # Only the timing code needs this.

from benchmarks.int8_peers import Peers
from benchmarks.models import DISTILBERT, Logits
from benchmarks.timing import Result, race

REQUEST_TOKENS, BATCH = 24, 16


def make_sparse(dense: nn.Module, batches: list, file: Path) -> None:
    """Prune and quantize a copy of `dense`, calibrated on `batches`, and export it to `file`."""
    model = copy.deepcopy(dense)
    asp.prune_model(model, calibration=batches)
    asp.quantize(model, calibration=batches[:16])
    dynamic_dims = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    example = {"input_ids": batches[0]["input_ids"]}
    asp.export(model, file, example, dynamic_shapes={"input_ids": dynamic_dims})


def read_tsv(file: Path) -> tuple[list[str], list[int]]:
    """Return the file's sentences and their labels. A header line is skipped."""
    lines = [line.rpartition("\t") for line in file.read_text(encoding="utf-8-sig").splitlines()]
    rows = [(text, int(label)) for text, _, label in lines if label.strip().isdigit()]
    if not rows:
        sys.exit(f"{file} has no line with a sentence, a tab and a number for its label.")
    return [text for text, _ in rows], [label for _, label in rows]


def accuracy(model: Callable, requests: list[Tensor], labels: list[int]) -> float:
    predictions = torch.cat([model(input_ids=ids).logits.argmax(dim=1) for ids in requests])
    return float((predictions == torch.tensor(labels)).float().mean())


def speed_ups(served: Callable, dense: nn.Module, requests: list[Tensor]) -> dict[str, float]:
    """Return the speed-up of `served` over each other runtime's int8 version of `dense`."""
    inputs = [(ids[:, :REQUEST_TOKENS],) for ids in requests if ids.shape[1] >= REQUEST_TOKENS][:32]
    runs = Peers(Logits(dense).eval(), inputs, "transformer").runs(inputs[0])
    runs["asp"] = lambda ids: served(input_ids=ids)
    calls = {name: functools.partial(run, *inputs[0]) for name, run in runs.items()}
    result = Result("", "", race(calls, seconds=15, in_bursts=True))
    return {peer: result.ratio(peer) for peer in result.peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder with train.tsv and dev.tsv")
    parser.add_argument("--model", default=DISTILBERT)
    parser.add_argument("--sentences", type=int, default=2048, help="how many to calibrate on")
    parser.add_argument("--out", type=Path, default="classifier.pt2")
    options = parser.parse_args()
    dense = hf.AutoModelForSequenceClassification.from_pretrained(options.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    encode = functools.partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    # Sorting by length keeps the padding in each batch small.
    texts = sorted(read_tsv(options.data / "train.tsv")[0][: options.sentences], key=len)
    sentences, labels = read_tsv(options.data / "dev.tsv")
    batches = [encode(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)]
    make_sparse(dense, [batches[index] for index in torch.randperm(len(batches))], options.out)

    served = asp.load_exported(options.out)
    requests = [encode(sentence).input_ids for sentence in sentences]
    with torch.no_grad():
        for name, model in (("dense float32", dense), ("2:4 int8", served)):
            print(f"{name}: {accuracy(model, requests, labels):.2%} accuracy", flush=True)
        for peer, ratio in speed_ups(served, dense, requests).items():
            print(f"one request of {REQUEST_TOKENS} tokens: {ratio:.2f}x as fast as {peer} in int8")


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
