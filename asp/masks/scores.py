"""Scores: non-negative, in float32 or wider, and higher for the entries to keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

# Maps a weight's chunks to their scores, and gives the same scores when called again.
Scorer = Callable[[Iterable[Tensor]], Iterator[Tensor]]


def magnitudes(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    for chunk in chunks:
        yield chunk.to(torch.float64 if chunk.dtype == torch.float64 else torch.float32).abs()


def random_scores(seed: int) -> Scorer:
    def score(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        # Drawn on the CPU, so that a seed means the same mask on every device.
        generator = torch.Generator().manual_seed(seed)
        for chunk in chunks:
            draws = torch.rand(chunk.shape, generator=generator, dtype=torch.float32, device="cpu")
            yield draws.to(chunk.device)

    return score
