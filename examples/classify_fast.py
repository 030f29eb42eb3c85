"""Make a 2:4 int8 sentiment classifier without labels, and print its accuracy and its speed.

    make .venv/.bench .venv/.int8-peers
    .venv/bin/python examples/classify_fast.py SST2_FOLDER

The folder's train.tsv and dev.tsv hold a sentence, a tab and a label on each line. Only the score
reads the labels. The speed is beside dense int8 on ONNX Runtime, OpenVINO and torch.ao.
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

sys.path.append(str(Path(__file__).parents[1] / "tools"))  # for the race alone

from benchmarks.int8_peers import Peers
from benchmarks.models import DISTILBERT, Logits
from benchmarks.timing import Result, race

REQUEST_TOKENS, BATCH = 24, 16


def make_sparse(dense: nn.Module, batches: list, file: Path) -> None:
    model = copy.deepcopy(dense)
    asp.prune_model(model, calibration=batches)
    asp.quantize(model, calibration=batches[:16])
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    example = {"input_ids": batches[0]["input_ids"]}
    asp.export(model, file, example, dynamic_shapes={"input_ids": sizes})


def read(file: Path) -> tuple[list[str], list[int]]:
    lines = [line.rpartition("\t") for line in file.read_text(encoding="utf-8-sig").splitlines()]
    rows = [(text, int(label)) for text, _, label in lines if label.strip().isdigit()]
    if not rows:
        sys.exit(f"{file} has no line with a sentence, a tab and a number for its label.")
    return [text for text, _ in rows], [label for _, label in rows]


def accuracy(model: Callable, requests: list[Tensor], labels: list[int]) -> float:
    guesses = torch.cat([model(input_ids=ids).logits.argmax(dim=1) for ids in requests])
    return float((guesses == torch.tensor(labels)).float().mean())


def speed_ups(served: Callable, dense: nn.Module, requests: list[Tensor]) -> dict[str, float]:
    cut = [(ids[:, :REQUEST_TOKENS],) for ids in requests if ids.shape[1] >= REQUEST_TOKENS][:32]
    runs = Peers(Logits(dense).eval(), cut, "transformer").runs(cut[0])
    runs["asp"] = lambda ids: served(input_ids=ids)
    laps = race({name: functools.partial(run, *cut[0]) for name, run in runs.items()}, 15, True)
    result = Result("", "", laps)
    return {peer: result.ratio(peer) for peer in result.peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder with train.tsv and dev.tsv")
    parser.add_argument("--model", default=DISTILBERT)
    parser.add_argument("--sentences", type=int, default=2048, help="to calibrate on")
    parser.add_argument("--out", type=Path, default="classifier.pt2")
    options = parser.parse_args()
    dense = hf.AutoModelForSequenceClassification.from_pretrained(options.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    encode = functools.partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    # Neighbours of one length need little padding.
    texts = sorted(read(options.data / "train.tsv")[0][: options.sentences], key=len)
    sentences, labels = read(options.data / "dev.tsv")
    batches = [encode(texts[at : at + BATCH]) for at in range(0, len(texts), BATCH)]
    make_sparse(dense, [batches[at] for at in torch.randperm(len(batches))], options.out)

    served, requests = asp.load_exported(options.out), [encode(s).input_ids for s in sentences]
    with torch.no_grad():
        for name, model in (("dense float32", dense), ("2:4 int8", served)):
            print(f"{name}: {accuracy(model, requests, labels):.2%} right", flush=True)
        for peer, ratio in speed_ups(served, dense, requests).items():
            print(f"one request of {REQUEST_TOKENS} tokens: {ratio:.2f}x dense int8 on {peer}")


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
