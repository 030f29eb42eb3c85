"""What each pruning method costs in accuracy. docs/accuracy.md has the method.

python tools/bench_accuracy.py DATA [SUITE ...]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from benchmarks.models import DISTILBERT, RESNET, SMOLLM
from torch import nn

import asp
from asp.cli.prune import perplexity
from asp.cli.texts import windows

STAGES = ("dense", "magnitude", "wanda", "sparsegpt", "admm", "distill", "int8", "int8-calibrated")


def stages(
    dense: nn.Module, batches: list, score: Callable[[nn.Module], str], wanted: list[str]
) -> None:
    """`distill` and the int8 stages start from the last stage before them that is in floats."""
    floats = dense
    for stage in wanted:
        model = copy.deepcopy(floats if stage.startswith(("distill", "int8")) else dense)
        start = time.perf_counter()
        if stage.startswith("int8"):
            asp.quantize(model, calibration=None if stage == "int8" else batches)
        elif stage == "distill":
            asp.distill(floats := model, dense, batches)
        elif stage == "dense":
            floats = model
        else:
            calibration = None if stage == "magnitude" else batches
            asp.prune_model(floats := model, method=stage, calibration=calibration)
        seconds = time.perf_counter() - start
        print(f"  {stage:<17}{score(model)}  {seconds:.0f} s", flush=True)


def language_model(name: str, options: argparse.Namespace) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    calibration, test = (
        windows(
            (options.data / "wikitext-2" / file).read_text(encoding="utf-8"), tokenizer, 256, 64
        )
        for file in ("valid.txt", "test.txt")
    )
    stages(model, calibration, lambda each: f"{perplexity(each, test):.2f}", options.stages)


def sst2(options: argparse.Namespace) -> None:
    model = hf.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILBERT)

    def read(file: str, count: int | None = None) -> tuple[list, torch.Tensor]:
        lines = (options.data / "sst2" / file).read_text(encoding="utf-8").splitlines()[:count]
        texts, labels = zip(*(line.rsplit("\t", 1) for line in lines), strict=True)
        groups = [list(texts[at : at + 8]) for at in range(0, len(texts), 8)]
        batches = [tokenizer(each, padding=True, return_tensors="pt") for each in groups]
        return batches, torch.tensor(list(map(int, labels)))

    (calibration, _), (dev, labels) = read("train.tsv", options.sentences), read("dev.tsv")

    @torch.no_grad()
    def accuracy(model: nn.Module) -> str:
        guesses = torch.cat([model(**batch).logits.argmax(dim=1) for batch in dev])
        return f"{(guesses == labels).float().mean():.2%}"

    stages(model, calibration, accuracy, options.stages)


def kept_share(model: nn.Module) -> float:
    twin = copy.deepcopy(model)
    asp.prune_model(twin)
    names = list(asp.get_masks(twin))
    kept, whole = (
        sum(each.get_parameter(name).abs().sum(dtype=torch.float64) for name in names)
        for each in (twin, model)
    )
    return float(kept / whole)


@torch.no_grad()
def permutation(options: argparse.Namespace) -> None:
    images, tokens = torch.randn(2, 1, 3, 224, 224), torch.randint(1000, 9000, (2, 1, 24))
    for auto, name, (traced, other) in [
        (hf.AutoModelForImageClassification, RESNET, images),
        (hf.AutoModelForImageClassification, "google/vit-base-patch16-224", images),
        (hf.AutoModelForSequenceClassification, DISTILBERT, tokens),
        (hf.AutoModelForCausalLM, SMOLLM, tokens),
    ]:
        model = auto.from_pretrained(name, dtype=torch.float32)
        before, share, start = model(other).logits, kept_share(model), time.perf_counter()
        asp.permute_channels(model, traced)
        seconds, error = time.perf_counter() - start, (model(other).logits - before).abs().max()
        print(
            f"  {name}: keeps {share:.2%}, then {kept_share(model):.2%}; logits up to "
            f"{before.abs().max():.0f} move by {error:.1e}; {seconds:.0f} s",
            flush=True,
        )


@torch.no_grad()
def apex(options: argparse.Namespace) -> None:
    recovered, times = [], []
    for seed in range(1, 26):
        weight = torch.from_numpy(np.random.RandomState(seed).rand(128, 64)).float()
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 128))
        model[1].weight.copy_(weight)
        start = time.perf_counter()
        asp.permute_channels(model, torch.randn(1, 64))
        times.append(time.perf_counter() - start)
        before, after = ((each * asp.create_mask(each)).sum() for each in (weight, model[1].weight))
        recovered.append(float((after - before) / (weight.topk(32).values.sum() - before)))
    print(
        f"  seed 1: {recovered[0]:.1%}; mean of 25: {statistics.mean(recovered):.1%}; "
        f"{statistics.median(times):.1f} s each"
    )


SUITES = {
    "distilgpt2": lambda options: language_model("distilbert/distilgpt2", options),
    "smollm": lambda options: language_model(SMOLLM, options),
    "sst2": sst2,
    "permutation": permutation,
    "apex": apex,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder with wikitext-2/ and sst2/")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--sentences", type=int, default=512, help="to calibrate sst2 on")
    options = parser.parse_args()
    if not set(options.suites) <= set(SUITES):
        parser.error(f"choose among {', '.join(SUITES)}")
    hf.logging.disable_progress_bar()
    for suite in options.suites or SUITES:
        print(suite, flush=True)
        torch.manual_seed(0)
        SUITES[suite](options)


if __name__ == "__main__":
    main()
