"""Choosing the next token, as transformers does. NumPy's calls cost a tenth of torch's here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asp.runtime.generation_options import GenerationOptions, as_list


class Progress(NamedTuple):
    """How far a call of `generate` has come, in tokens."""

    prompt_length: int  # It includes the padding, as in transformers.
    made: int
    wanted: int


def constrain(
    scores: NDArray[np.float32], seen: list[int], progress: Progress, options: GenerationOptions
) -> None:
    """Apply the penalty and the rules that ban or force tokens. `seen` holds no padding."""
    if (penalty := options.repetition_penalty) not in (None, 1):
        repeated = scores[seen]
        scores[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
    if forced := _forced_tokens(progress, options):
        if max(forced) >= len(scores):
            raise ValueError(f"the forced token {max(forced)} is outside the vocabulary.")
        scores.fill(-np.inf)
        scores[forced] = 0
    elif banned := [token for token in _banned(seen, progress, options) if token < len(scores)]:
        scores[banned] = -np.inf


def next_token(scores: NDArray[np.float32], options: GenerationOptions) -> int:
    """Samples come from torch's generator, so `manual_seed` holds."""
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):  # NaN counts as the largest
        raise RuntimeError(f"the model's largest logit is {scores[best]}, so no token follows.")
    return _sample(scores, best, options) if options.do_sample else best


def _forced_tokens(progress: Progress, options: GenerationOptions) -> list[int]:
    if options.forced_eos_token_id is not None and progress.made + 1 == progress.wanted:
        return as_list(options.forced_eos_token_id)
    is_first = progress.prompt_length + progress.made == 1
    return as_list(options.forced_bos_token_id) if is_first else []


def _banned(seen: list[int], progress: Progress, options: GenerationOptions) -> Iterator[int]:
    fewest = options.min_new_tokens
    if fewest is None:
        fewest = (options.min_length or 0) - progress.prompt_length
    if progress.made < fewest:
        yield from options.end_tokens
    yield from options.suppress_tokens or ()
    forced_count = int(progress.prompt_length == 1 and options.forced_bos_token_id is not None)
    if progress.made == forced_count:
        yield from options.begin_suppress_tokens or ()
    if size := options.no_repeat_ngram_size:
        prefix = seen[len(seen) - size + 1 :]
        ends = range(size - 1, len(seen))
        yield from (seen[end] for end in ends if seen[end - size + 1 : end] == prefix)
    for *start, last in options.bad_words_ids or ():
        is_lone_end_token = not start and last in options.end_tokens
        if not is_lone_end_token and seen[len(seen) - len(start) :] == start:
            yield last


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
        weights = np.exp(below_best / (options.temperature or 1))  # The likeliest token has 1.
    shares = weights.cumsum()
    if is_nucleus:
        shares = shares[: np.searchsorted(shares, top_p * shares[-1]) + 1]
    if options.min_p:
        shares = np.where(weights >= options.min_p, weights, 0)[: len(shares)].cumsum()
    drawn = torch.rand((), dtype=torch.float64, device="cpu").item() * shares[-1]
    return int(tokens[np.searchsorted(shares, drawn, side="right")])
