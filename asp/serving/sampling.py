"""Choosing the next token, as transformers does. NumPy's calls cost a tenth of torch's here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from asp.serving.options import GenerationOptions


def next_token(
    scores: NDArray[np.float32], seen: Sequence[int], may_end: bool, options: GenerationOptions
) -> int:
    """It overwrites `scores`. Samples come from torch's generator, so `manual_seed` holds."""
    if (penalty := options.repetition_penalty) not in (None, 1):
        repeated = scores[seen]
        scores[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
    if not may_end:
        scores[[each for each in options.end_tokens if each < len(scores)]] = -np.inf
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):  # NaN counts as the largest
        raise RuntimeError(f"the model's largest logit is {scores[best]}, so no token follows.")
    return _sample(scores, best, options) if options.do_sample else best


def _sample(scores: NDArray[np.float32], best: int, options: GenerationOptions) -> int:
    top_k, top_p = options.top_k or len(scores), options.top_p
    if top_k < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k])
    else:
        tokens = np.arange(len(scores))
    is_nucleus = top_p is not None and top_p < 1
    if is_nucleus:
        tokens = tokens[np.argsort(-scores[tokens])]
    below_best = scores[tokens].astype(np.float64) - scores[best]
    with np.errstate(over="ignore"):
        shares = np.exp(below_best / (options.temperature or 1)).cumsum()
    if is_nucleus:
        shares = shares[: np.searchsorted(shares, top_p * shares[-1]) + 1]
    drawn = torch.rand((), dtype=torch.float64, device="cpu").item() * shares[-1]
    return int(tokens[np.searchsorted(shares, drawn, side="right")])
