"""The real text that models are calibrated and scored on."""

import re
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from asp.data.tokenizing import windows


def wikitext(data: Path, file: str, tokenizer: Callable) -> list[dict[str, Tensor]]:
    return windows((data / "wikitext-2" / file).read_text(encoding="utf-8"), tokenizer, 256, 64)


def reviews(data: Path, file: str) -> tuple[list[str], list[int]]:
    """SST-2's sentences, and their labels."""
    lines = (data / "sst2" / file).read_text(encoding="utf-8").splitlines()
    texts, labels = zip(*(line.rsplit("\t", 1) for line in lines), strict=True)
    return list(texts), list(map(int, labels))


def encyclopedia(data: Path) -> list[str]:
    """Return Wikipedia text, to score a model on another domain than its calibration reviews."""
    text = (data / "wikitext-2" / "test.txt").read_text(encoding="utf-8")
    return [each for each in re.split(r" \. |\n", text) if 8 <= len(each.split()) <= 40][:512]


def batched(texts: list[str], tokenizer: Callable) -> list:
    groups = (texts[at : at + 8] for at in range(0, len(texts), 8))
    return [tokenizer(each, padding=True, return_tensors="pt") for each in groups]
