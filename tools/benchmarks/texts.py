"""The real text that models are calibrated and scored on."""

import random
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


def running_reviews(data: Path, tokenizer: Callable) -> list[dict[str, Tensor]]:
    """Return SST-2's test sentences, joined into running text and cut up like `wikitext`."""
    return windows(" ".join(reviews(data, "test.tsv")[0]), tokenizer, 256, 64)


def encyclopedia(data: Path) -> list[str]:
    """Return Wikipedia text, to score a model on another domain than its calibration reviews."""
    text = (data / "wikitext-2" / "test.txt").read_text(encoding="utf-8")
    return [each for each in re.split(r" \. |\n", text) if 8 <= len(each.split()) <= 40][:512]


def _sections(data: Path, file: str) -> list[tuple[str, str, str]]:
    """Return each paragraph of WikiText as (article's title, section's heading, text)."""
    text = (data / "wikitext-2" / file).read_text(encoding="utf-8")
    title, heading, found = "", "", []
    for line in re.sub(r" @(.)@ ", r"\1", text).splitlines():
        if line.startswith(" = = "):
            heading = line.strip(" =")
        elif line.startswith(" = "):
            title, heading = line.strip(" ="), ""
        elif len(line.split()) >= 20:
            found.append((title, heading, line.strip()))
    return found


def encyclopedia_sentences(data: Path, file: str) -> list[str]:
    """Return WikiText's sentences in their order, without the placeholder for rare words."""
    sentences = (part for *_, text in _sections(data, file) for part in text.split(" . "))
    cleaned = (part.replace("<unk> ", "").removesuffix(" .") for part in sentences)
    return [f"{part} ." for part in cleaned if 8 <= len(part.split()) <= 50]


def search_results(data: Path, file: str) -> list[tuple[str, str]]:
    """Return (query, passage) pairs. A query is an article's title and one of its headings.

    Each query has three pairs in a row: with a paragraph of its section, with one from elsewhere in
    its article, and with one from any article.
    """
    sections, chooser, pairs = _sections(data, file), random.Random(0), []
    for title, heading, text in sections:
        others = [other for name, part, other in sections if name == title and part != heading]
        if heading and others:
            passages = text, chooser.choice(others), chooser.choice(sections)[2]
            pairs += [(f"{title} {heading}".lower(), passage) for passage in passages]
    return pairs


def batched(texts: list[str], tokenizer: Callable) -> list:
    groups = (texts[at : at + 8] for at in range(0, len(texts), 8))
    return [tokenizer(each, padding=True, return_tensors="pt") for each in groups]
