"""What each pruning method costs in accuracy. docs/accuracy.md has the method.

python tools/bench_accuracy.py DATA [SUITE ...]
"""

import argparse
import collections
import copy
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from benchmarks.models import DISTILBERT, RESNET, SMOLLM
from torch import Tensor, nn

import asp
from asp.calibration.fast_products import FastProducts
from asp.cli.prune import perplexity
from asp.cli.texts import windows

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STAGES = ("dense", "magnitude", "wanda", "sparsegpt", "admm", "distill", "int8", "int8-calibrated")


def stages(
    dense: nn.Module, batches: list, score: Callable[[nn.Module], str], options: argparse.Namespace
) -> None:
    """`distill` and the int8 stages start from the last stage before them that is in floats."""
    floats = dense
    for stage in options.stages:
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
            asp.prune_model(
                floats := model,
                *options.pattern,
                method=stage,
                calibration=calibration,
                max_divergence=options.max_divergence,
            )
        seconds = time.perf_counter() - start
        print(f"  {stage:<17}{score(model)}  {seconds:.0f} s", flush=True)
        if options.max_divergence and stage != "dense":
            patterns = [each["pattern"] for each in asp.summary(model).to_dict()["layers"]]
            print(f"    {dict(collections.Counter(patterns))}")
        if options.keep and stage in ("admm", "distill"):
            asp.save_compressed(model, options.keep / f"{type(model).__name__}-{stage}")


def language_model(name: str, options: argparse.Namespace) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    calibration, test = (
        windows(
            (options.data / "wikitext-2" / file).read_text(encoding="utf-8"), tokenizer, 256, 64
        )
        for file in ("valid.txt", "test.txt")
    )
    reviews = windows("\n".join(sentences(options, "dev.tsv")[0]), tokenizer, 256, 32)
    if options.self_calibrate:
        calibration = asp.hf.generate_calibration(model, tokenizer)

    def score(each: nn.Module) -> str:
        with FastProducts():
            return f"{perplexity(each, test):.2f}, reviews {perplexity(each, reviews):.2f}"

    stages(model, calibration, score, options)


def sentences(options: argparse.Namespace, file: str) -> tuple[list[str], list[int]]:
    lines = (options.data / "sst2" / file).read_text(encoding="utf-8").splitlines()
    texts, labels = zip(*(line.rsplit("\t", 1) for line in lines), strict=True)
    return list(texts), list(map(int, labels))


def batched(texts: list[str], tokenizer: Callable) -> list:
    groups = (texts[at : at + 8] for at in range(0, len(texts), 8))
    return [tokenizer(each, padding=True, return_tensors="pt") for each in groups]


def encyclopedia(options: argparse.Namespace) -> list[str]:
    """The second domain of a model that is calibrated on reviews."""
    text = (options.data / "wikitext-2" / "test.txt").read_text(encoding="utf-8")
    return [each for each in re.split(r" \. |\n", text) if 8 <= len(each.split()) <= 40][:512]


class SentenceEmbeddings(nn.Module):
    """The mean of the tokens' vectors, as sentence-transformers takes it for this model."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = hf.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> dict[str, Tensor]:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        sums = (tokens * attention_mask[..., None]).sum(dim=1)
        return {"token_embeddings": tokens, "sentence_embedding": nn.functional.normalize(sums)}


def minilm(options: argparse.Namespace) -> None:
    dense, tokenizer = SentenceEmbeddings().eval(), hf.AutoTokenizer.from_pretrained(MINILM)
    train = batched(sentences(options, "train.tsv")[0][: options.sentences], tokenizer)
    tests = [
        batched(each, tokenizer)
        for each in (sentences(options, "dev.tsv")[0], encyclopedia(options))
    ]

    def score(model: nn.Module) -> str:
        found = (asp.compare(model, dense, each) for each in tests)
        return ", encyclopedia ".join(
            f"cosine {each.cosine:.4f} (divergence {each.divergence:.4f})" for each in found
        )

    stages(dense, train, score, options)


def sst2(options: argparse.Namespace) -> None:
    model = hf.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILBERT)

    calibration = batched(sentences(options, "train.tsv")[0][: options.sentences], tokenizer)
    (texts, labels), dense = sentences(options, "dev.tsv"), model
    dev, other = batched(texts, tokenizer), batched(encyclopedia(options), tokenizer)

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


SUITES = {
    "distilgpt2": lambda options: language_model("distilbert/distilgpt2", options),
    "smollm": lambda options: language_model(SMOLLM, options),
    "sst2": sst2,
    "minilm": minilm,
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
    parser.add_argument("--max-divergence", type=float)
    parser.add_argument("--self-calibrate", action="store_true", help="for the language models")
    parser.add_argument("--keep", type=Path, help="a folder to save the calibrated models in")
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
