"""Prunes models with calibration. That takes minutes, so results are cached in a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

import asp


class Recipe(NamedTuple):
    n: int = 2
    m: int = 4
    budget: float | None = None

    def __str__(self) -> str:
        return f"{self.n}:{self.m}" if self.budget is None else f"budget {self.budget:g}"

    def folder(self, kept: Path, suite: str) -> Path:
        return kept / "-".join([suite, *(f"{each:g}" for each in self if each is not None)])

    def apply(self, model: nn.Module, batches: Sequence, kept: Path | None, suite: str) -> None:
        if kept and self.folder(kept, suite).exists():
            asp.load_compressed(model, self.folder(kept, suite))
            return
        asp.prune_model(model, self.n, self.m, calibration=batches, max_divergence=self.budget)
        if kept:
            asp.save_compressed(model, self.folder(kept, suite))
