"""Prunes models with calibration. That takes minutes, so results are cached in a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

import asp


class Recipe(NamedTuple):
    n: int = 2
    m: int = 4
    max_divergence: float | None = None
    min_agreement: float | None = None

    def __str__(self) -> str:
        budget = self.max_divergence or self.min_agreement
        return f"{self.n}:{self.m}" if budget is None else f"budget {budget:g}"

    def folder(self, kept: Path, suite: str) -> Path:
        return kept / "-".join([suite, *map(str, self)])

    def apply(self, model: nn.Module, batches: Sequence, kept: Path | None, suite: str) -> None:
        if kept and self.folder(kept, suite).exists():
            asp.load_compressed(model, self.folder(kept, suite))
            return
        asp.prune_model(model, calibration=batches, **self._asdict())
        if kept:
            asp.save_compressed(model, self.folder(kept, suite))
