"""Finds the top-k scores of a whole weight, without sorting them or holding them all in memory.

A score is the importance of one entry of the weight. The scores arrive in "chunks" of a few rows.
The k-th highest is found by radix selection on the scores' bits, one 16-bit "digit" at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_DIGIT_BITS = 16
_DIGITS = 1 << _DIGIT_BITS


def keep_highest(score_chunks: Callable[[], Iterator[Tensor]], count: int) -> Iterator[Tensor]:
    """Yield a mask for each chunk, which together keep the `count` highest scores of all chunks.

    Of equal scores, the earlier entry wins. `score_chunks` is called several times, and must give
    the same non-negative float32 or float64 scores each time.
    """
    threshold, ties_left = _radix_select(score_chunks, count)
    for scores in score_chunks():
        bits = _ordered_bits(scores)
        mask = bits > threshold
        if ties_left:
            ties = (bits == threshold).nonzero()[:ties_left, 0]
            mask[ties] = True
            ties_left -= len(ties)
        yield mask.reshape(scores.shape)


def _ordered_bits(scores: Tensor) -> Tensor:
    # Non-negative floats sort in the same order as their bits do when read as integers.
    return scores.flatten().view(torch.int64 if scores.dtype == torch.float64 else torch.int32)


def _radix_select(score_chunks: Callable[[], Iterator[Tensor]], count: int) -> tuple[int, int]:
    """Return the bits of the `count`-th highest score, and how many scores equal to it to keep.

    Each pass over the scores finds the next 16 bits, from a histogram of the scores that match the
    bits found so far.
    """
    top_shift = 8 * next(score_chunks()).element_size() - _DIGIT_BITS
    prefix = 0  # The bits of the result that have been found so far.
    for shift in range(top_shift, -1, -_DIGIT_BITS):
        histogram = torch.zeros(_DIGITS, dtype=torch.int64, device="cpu")
        for scores in score_chunks():
            bits = _ordered_bits(scores)
            if shift < top_shift:
                bits = bits[bits >> (shift + _DIGIT_BITS) == prefix]
            histogram += torch.bincount((bits >> shift) & (_DIGITS - 1), minlength=_DIGITS).cpu()
        # `above[d]` counts the scores whose digit exceeds d. The wanted score has the lowest digit
        # that fewer than `count` scores exceed.
        above = histogram.sum() - histogram.cumsum(0)
        digit = int((above >= max(count, 1)).sum())
        count -= int(above[digit])
        prefix = prefix << _DIGIT_BITS | digit
    return prefix, count
