"""Holds out some calibration batches, so that a result can be checked on data it has not seen.

`asp.distill` fine-tunes a pruned model, and checks on a small held-out set that the model got
closer to the dense one. The default calibrated pruning method, "admm", leaves out the same batches.
Otherwise the check would be unfair: a pruned language model is several times closer to the dense
model on the batches that pruning was fitted to, so on those even useful training would look
harmful.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Subset

from asp.calibration.batches import Batch

# Pruning leaves out `distill`'s held-out set only if there are at least this many batches in all.
MIN_BATCHES_TO_SPARE = 16
# `distill` holds out 1/32 of the calibration batches, rounded up, but no more than 32 batches.
_ONE_IN, _MAX_HELD_OUT = 32, 32


def hold_out(batches: Sequence[Batch], count: int = 0) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """Return the batches to fit on, and the held-out set.

    By default, the held-out set is the one that `distill` uses. `prune_model(max_divergence=...)`
    passes `count`, and gets that many batches: the text that shares the fewest tokens with the
    rest, or evenly spread batches of other data. `distill`'s held-out batches are added to those if
    there are at least `MIN_BATCHES_TO_SPARE` batches in all.
    """
    total, held = len(batches), set[int]()
    if count:
        held = _most_novel_text(batches, count) or _spread_indices(total, count)
    if not count or total >= MIN_BATCHES_TO_SPARE:
        held |= _spread_indices(total, min(math.ceil(total / _ONE_IN), _MAX_HELD_OUT))
    rest = [index for index in range(total) if index not in held]
    # Unlike a list, a subset does not load the batches that are stored on disk.
    return Subset(batches, rest), Subset(batches, sorted(held))  # type: ignore[arg-type, return-value]


def batches_needed(count: int) -> int:
    """Return how many batches `hold_out` needs by default, to leave `count` of them to fit on."""
    return count + min(math.ceil(count / (_ONE_IN - 1)), _MAX_HELD_OUT)


def _spread_indices(total: int, count: int) -> set[int]:
    """Return evenly spread indices, as data is often sorted. A larger count gives a superset."""
    bits = total.bit_length()
    # Reversing the bits of 1, 2, 3, 4, ... gives 1/2, 1/4, 3/4, 1/8, ... in fixed point.
    fractions = (int(f"{i:0{bits}b}"[::-1], 2) for i in range(1, 1 << bits))
    return set(list(dict.fromkeys(fraction * total >> bits for fraction in fractions))[:count])


def _most_novel_text(batches: Sequence[Batch], count: int) -> set[int] | None:
    """Return the `count` consecutive indices with the largest share of tokens found nowhere else.

    Batches cut from one document share its words. A model that is fitted to some of those batches
    is twice as close to the dense model on the rest as on a new document. Evenly spread held-out
    batches would therefore understate the error. The result is None if the batches are not text.
    """
    token_counts = [Counter(_token_ids(batch)) for batch in batches]
    if not all(token_counts):
        return None
    overall = _sum_counts(token_counts)

    def novelty(start: int) -> float:
        inside = _sum_counts(token_counts[start : start + count])
        return sum(n for token, n in inside.items() if n == overall[token]) / inside.total()

    start = max(range(0, len(batches) - count + 1, math.ceil(count / 2)), key=novelty)
    return set(range(start, start + count))


def _token_ids(batch: Batch) -> list[int]:
    """Return the batch's token ids, or [] if its main input is not an integer tensor."""
    ids = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
        return ids.flatten().tolist()
    return []


def _sum_counts(counters: Sequence[Counter[int]]) -> Counter[int]:
    total = Counter[int]()
    for counter in counters:
        total.update(counter)  # `sum` would copy the total at every step.
    return total
