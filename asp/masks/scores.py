"""Scorers, which rate a weight's entries without calibration data.

Scores are non-negative and in float32 or wider. The entries with the highest scores are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

# A scorer maps the chunks of one weight to their scores. Calling it again gives the same scores.
Scorer = Callable[[Iterable[Tensor]], Iterator[Tensor]]


def magnitudes(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    for chunk in chunks:
        yield chunk.to(torch.float64 if chunk.dtype == torch.float64 else torch.float32).abs()


def random_scores(seed: int) -> Scorer:
    def score(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        # Draw on the CPU, so that a seed gives the same mask on every device.
        generator = torch.Generator().manual_seed(seed)
        for chunk in chunks:
            draws = torch.rand(chunk.shape, generator=generator, dtype=torch.float32, device="cpu")
            yield draws.to(chunk.device)

    return score
