"""Measure the accuracy loss of each pruning method. docs/accuracy.md has the method.

python tools/bench_accuracy.py DATA [SUITE ...]
"""

import argparse
import collections
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from benchmarks import tasks
from benchmarks.models import (
    DISTILBERT,
    DISTILGPT2,
    MINILM,
    PYTHIA,
    RESNET,
    SMOLLM,
    SentenceEmbeddings,
)
from benchmarks.recipes import Recipe
from benchmarks.texts import batched, encyclopedia, reviews, wikitext
from torch import nn

import asp
from asp.calibration.fast_matmuls import FastMatmuls
from asp.data.tokenizing import windows
from asp.evaluation.comparison import perplexity

STAGES = ("dense", "magnitude", "wanda", "sparsegpt", "admm", "distill", "int8", "int8-calibrated")


def stages(
    dense: nn.Module, batches: list, score: Callable[[nn.Module], str], options: argparse.Namespace
) -> None:
    """Run the stages. Distilling and quantizing start from the latest float model."""
    floats, recipe = dense, Recipe(*options.pattern, options.max_divergence, options.min_agreement)
    for stage in options.stages:
        model = copy.deepcopy(floats if stage.startswith(("distill", "int8")) else dense)
        start = time.perf_counter()
        if stage.startswith("int8"):
            asp.quantize(model, calibration=None if stage == "int8" else batches)
        elif stage == "distill":
            asp.distill(floats := model, dense, batches)
        elif stage == "dense":
            floats = model
        elif stage == "admm":
            recipe.apply(floats := model, batches, options.keep, options.suite)
        else:
            calibration = None if stage == "magnitude" else batches
            asp.prune_model(
                floats := model,
                *options.pattern,
                method=stage,
                calibration=calibration,
                min_agreement=options.min_agreement,
                max_divergence=options.max_divergence,
            )
        seconds = time.perf_counter() - start
        print(f"  {stage:<17}{score(model)}  {seconds:.0f} s", flush=True)
        if (options.max_divergence or options.min_agreement) and stage != "dense":
            patterns = [each["pattern"] for each in asp.summary(model).to_dict()["layers"]]
            print(f"    {dict(collections.Counter(patterns))}")


def language_model(name: str, options: argparse.Namespace) -> None:
    dense = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    calibration, test = (wikitext(options.data, f, tokenizer) for f in ("valid.txt", "test.txt"))
    other = windows("\n".join(reviews(options.data, "dev.tsv")[0]), tokenizer, 256, 32)
    if options.self_calibrate:
        calibration = asp.hf.generate_calibration(dense, tokenizer)

    def score(model: nn.Module, batches: list) -> str:
        with FastMatmuls():
            if options.max_divergence is None and options.min_agreement is None:
                return f"{perplexity(model, batches):.2f}"
            found = asp.compare(model, dense, batches)
        return (
            f"{found.perplexity:.2f} (agreement {found.agreement:.1%}, "
            f"divergence {found.divergence:.4f})"
        )

    stages(dense, calibration, lambda m: f"{score(m, test)}, reviews {score(m, other)}", options)


def minilm(options: argparse.Namespace) -> None:
    dense, tokenizer = SentenceEmbeddings().eval(), hf.AutoTokenizer.from_pretrained(MINILM)
    train = batched(reviews(options.data, "train.tsv")[0][: options.sentences], tokenizer)
    tests = [
        batched(each, tokenizer)
        for each in (reviews(options.data, "dev.tsv")[0], encyclopedia(options.data))
    ]

    def score(model: nn.Module) -> str:
        found = (asp.compare(model, dense, each) for each in tests)
        return ", encyclopedia ".join(
            f"agreement {each.agreement:.1%} (cosine {each.cosine:.4f})" for each in found
        )

    stages(dense, train, score, options)


def sst2(options: argparse.Namespace) -> None:
    model = hf.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILBERT)

    calibration = batched(reviews(options.data, "train.tsv")[0][: options.sentences], tokenizer)
    (texts, labels), dense = reviews(options.data, "dev.tsv"), model
    dev, other = batched(texts, tokenizer), batched(encyclopedia(options.data), tokenizer)

    @torch.no_grad()
    def accuracy(model: nn.Module) -> str:
        guesses = torch.cat([model(**batch).logits.argmax(dim=1) for batch in dev])
        agreement = asp.compare(model, dense, other).top1_agreement
        right = (guesses == torch.tensor(labels)).float().mean()
        return f"{right:.2%}, agrees on {agreement:.1%} of the encyclopedia"

    stages(model, calibration, accuracy, options)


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


def with_command(name: str, options: argparse.Namespace) -> None:
    """Run `asp prune --quantize int8` on a task's model, and measure the result on unseen data."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = tasks.made_by_command(
            name, options.flags, options.data, options.keep or Path(scratch)
        )
        tasks.print_quality(name, options.data, folder)


SUITES = {
    "distilgpt2": lambda options: language_model(DISTILGPT2, options),
    "pythia": lambda options: language_model(PYTHIA, options),
    "smollm": lambda options: language_model(SMOLLM, options),
    "sst2": sst2,
    "minilm": minilm,
    **{name: functools.partial(with_command, name) for name in tasks.TASKS},
    "permutation": permutation,
    "apex": apex,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder with wikitext-2/ and sst2/")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--sentences", type=int, default=512, help="to calibrate encoders on")
    parser.add_argument("--pattern", type=int, nargs=2, default=(2, 4), metavar=("N", "M"))
    parser.add_argument("--min-agreement", type=float)
    parser.add_argument("--max-divergence", type=float)
    parser.add_argument("--self-calibrate", action="store_true", help="for the language models")
    parser.add_argument("--flags", default="", help=f"of `asp prune`, for {', '.join(tasks.TASKS)}")
    parser.add_argument("--keep", type=Path, help="a folder that keeps admm's models")
    options = parser.parse_args()
    if not set(options.suites) <= set(SUITES):
        parser.error(f"choose among {', '.join(SUITES)}")
    hf.logging.disable_progress_bar()
    for suite in options.suites or SUITES:
        print(suite, flush=True)
        torch.manual_seed(0)
        options.suite = f"{suite}-self" if options.self_calibrate else suite
        SUITES[suite](options)


if __name__ == "__main__":
    main()
