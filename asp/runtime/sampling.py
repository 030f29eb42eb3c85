"""Chooses the next token from one row of logits, by the same rules as transformers.

This code runs once for every generated token. It uses NumPy, because on an array this small a NumPy
call takes a tenth of the time of a torch call. The options have the same names and meanings as
those of transformers' `generate`. `options.end_tokens` is `eos_token_id` as a list.
"""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asp.runtime.generation_options import GenerationOptions, as_list


class Lengths(NamedTuple):
    """How far the generation of one sequence has come, in tokens."""

    prompt_length: int  # It includes the padding, as in transformers.
    generated: int
    max_new_tokens: int


def constrain(
    logits: NDArray[np.float32], history: list[int], lengths: Lengths, options: GenerationOptions
) -> None:
    """Apply the penalties, and the options that ban or force tokens, to `logits` in place.

    `history` holds the sequence's prompt and generated tokens, without padding.
    """
    if (penalty := options.repetition_penalty) not in (None, 1):
        repeated = logits[history]
        logits[history] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
    if (options.presence_penalty or options.frequency_penalty) and lengths.generated:
        seen, counts = np.unique(history[-lengths.generated :], return_counts=True)
        logits[seen] -= (options.presence_penalty or 0) + (options.frequency_penalty or 0) * counts
    if forced := _forced_tokens(lengths, options):
        if max(forced) >= len(logits):
            raise ValueError(f"the forced token {max(forced)} is outside the vocabulary.")
        logits.fill(-np.inf)
        logits[forced] = 0
    elif banned := [id for id in _banned_tokens(history, lengths, options) if id < len(logits)]:
        logits[banned] = -np.inf


def seeded_generator(seed: int | None) -> torch.Generator | None:
    """Return a new generator for `next_token`, or None, which stands for torch's global one."""
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must be an integer of at most 64 bits, got {seed!r}.")
    return torch.Generator().manual_seed(int(seed))


def next_token(
    logits: NDArray[np.float32],
    options: GenerationOptions,
    generator: torch.Generator | None = None,
) -> int:
    """Return the most likely token, or with `do_sample` a random draw."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):  # This finds any NaN, as argmax takes NaN for the largest.
        raise RuntimeError(f"cannot choose a token: the model's largest logit is {logits[best]}.")
    if not options.do_sample:
        return best
    uniform = torch.rand((), dtype=torch.float64, device="cpu", generator=generator).item()
    return _sample(logits, best, options, uniform)


def _forced_tokens(lengths: Lengths, options: GenerationOptions) -> list[int]:
    """Return the only tokens that may come next, or an empty list if no token is forced."""
    is_last = lengths.generated + 1 == lengths.max_new_tokens
    if is_last and options.forced_eos_token_id is not None:
        return as_list(options.forced_eos_token_id)
    # transformers forces the beginning-of-sequence token only after a prompt of one token.
    is_second = lengths.prompt_length + lengths.generated == 1
    return as_list(options.forced_bos_token_id) if is_second else []


def _banned_tokens(
    history: list[int], lengths: Lengths, options: GenerationOptions
) -> Iterator[int]:
    """Yield the tokens that must not come next."""
    min_new_tokens = options.min_new_tokens
    if min_new_tokens is None:
        min_new_tokens = (options.min_length or 0) - lengths.prompt_length
    if lengths.generated < min_new_tokens:
        yield from options.end_tokens
    yield from options.suppress_tokens or ()
    # `begin_suppress_tokens` applies to the first token that is not forced.
    forced_count = int(lengths.prompt_length == 1 and options.forced_bos_token_id is not None)
    if lengths.generated == forced_count:
        yield from options.begin_suppress_tokens or ()
    if n := options.no_repeat_ngram_size:
        # Ban each token that has already followed the last n - 1 tokens.
        prefix, ends = history[len(history) - n + 1 :], range(n - 1, len(history))
        yield from (history[end] for end in ends if history[end - n + 1 : end] == prefix)
    for *prefix, last in options.bad_words_ids or ():
        # Each bad word is a list of tokens, whose last token is banned after the others. As in
        # transformers, a word that consists of just an end token is not banned.
        is_lone_end_token = not prefix and last in options.end_tokens
        if not is_lone_end_token and history[len(history) - len(prefix) :] == prefix:
            yield last


def _sample(
    logits: NDArray[np.float32], best: int, options: GenerationOptions, uniform: float
) -> int:
    """Draw a token under top-k, temperature, top-p and min-p.

    `best` has the largest logit, and `uniform` is a random number from 0 to 1.
    """
    top_k, top_p = options.top_k or len(logits), options.top_p
    if top_k < len(logits):
        # `tokens` holds the ids that may still be drawn.
        tokens = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
    else:
        tokens = np.arange(len(logits))
    uses_top_p = top_p is not None and top_p < 1
    if uses_top_p:
        tokens = tokens[np.argsort(-logits[tokens])]
    below_best = logits[tokens].astype(np.float64) - logits[best]
    with np.errstate(over="ignore"):
        # The weights are probabilities, scaled so that the most likely token has weight 1.
        weights = np.exp(below_best / (options.temperature or 1))
    cumulative = weights.cumsum()
    if uses_top_p:
        cumulative = cumulative[: np.searchsorted(cumulative, top_p * cumulative[-1]) + 1]
    if options.min_p:
        cumulative = np.where(weights >= options.min_p, weights, 0)[: len(cumulative)].cumsum()
    return int(tokens[np.searchsorted(cumulative, uniform * cumulative[-1], side="right")])
