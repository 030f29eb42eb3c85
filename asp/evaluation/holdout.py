"""Set some batches aside, to check a result on data that it has not seen."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from asp.calibration.batches import Batch, is_batch_first
from asp.calibration.spool import Selection

_SAMPLE_KEYS = ("input_ids", "input_features", "input_values", "pixel_values")
_SET_ASIDE_SHARE, _MOST_SET_ASIDE = 32, 32  # one batch in so many, and at most
FEWEST_TO_SPARE = 16  # batches, for pruning to do without one


def hold_out(batches: Sequence[Batch], count: int) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """The rest, and about so many that stand for new data. They include those of `set_aside`.

    Windows of one document share its words, and a model that is fitted to some is twice as near to
    its teacher on the others as on a new document. So of text, it takes the run of batches whose
    tokens the rest lacks most.
    """
    counts = [collections.Counter(_token_ids(batch)) for batch in batches]
    held = _spread(len(batches), count)
    if all(counts):
        total = _summed(counts)

        def novelty(start: int) -> float:
            own = _summed(counts[start : start + count])
            return sum(times for token, times in own.items() if times == total[token]) / own.total()

        first = max(range(0, len(batches) - count + 1, math.ceil(count / 2)), key=novelty)
        held = set(range(first, first + count))
    if len(batches) >= FEWEST_TO_SPARE:
        held |= _spread(len(batches), _count_set_aside(len(batches)))
    return _parted(batches, held)


def set_aside(batches: Sequence[Batch]) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """The rest, and those that `distill` checks its result on.

    `admm` leaves them out too. On a batch that it has fitted, a language model is several times
    nearer to its teacher than on any other, and even useful training would seem to do harm.
    """
    return _parted(batches, _spread(len(batches), _count_set_aside(len(batches))))


def with_set_aside(count: int) -> int:
    """How many batches leave at least so many."""
    return count + min(math.ceil(count / (_SET_ASIDE_SHARE - 1)), _MOST_SET_ASIDE)


def _count_set_aside(count: int) -> int:
    return min(math.ceil(count / _SET_ASIDE_SHARE), _MOST_SET_ASIDE)


def _spread(total: int, count: int) -> set[int]:
    """Places from all over, as data is often sorted. More always include fewer."""
    bits = total.bit_length()
    # A half, a quarter, three quarters, an eighth and so on.
    shares = (int(f"{at:0{bits}b}"[::-1], 2) for at in range(1, 1 << bits))
    return set(list(dict.fromkeys(share * total >> bits for share in shares))[:count])


def _parted(batches: Sequence[Batch], held: set[int]) -> tuple[Sequence[Batch], Sequence[Batch]]:
    rest = [at for at in range(len(batches)) if at not in held]
    return Selection(batches, rest), Selection(batches, sorted(held))


def _token_ids(batch: Batch) -> list[int]:
    ids = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
        return ids.flatten().tolist()
    return []


def _summed(counts: Sequence[collections.Counter[int]]) -> collections.Counter[int]:
    total: collections.Counter[int] = collections.Counter()
    for each in counts:
        total.update(each)
    return total


def split(model: nn.Module, batches: Sequence[Batch], wanted: int) -> Sequence[Batch]:
    """Into about so many, if there are fewer. Only plain samples are split."""
    parts = math.ceil(wanted / len(batches))
    if parts == 1 or not is_batch_first(model):
        return batches
    return [piece for batch in batches for piece in _pieces(batch, parts)]


def _pieces(batch: Batch, parts: int) -> Iterator[Batch]:
    tensors = {
        key: each for key, each in batch.kwargs.items() if not isinstance(each, (bool, type(None)))
    }
    sizes = {
        len(each) if isinstance(each, Tensor) and each.dim() > 1 else 0
        for each in (*batch.args, *tensors.values())
    }
    is_text = (
        len(batch.args) == 1
        and not tensors
        and 0 not in sizes
        and not batch.args[0].is_floating_point()
    )
    is_named = not batch.args and any(key in tensors for key in _SAMPLE_KEYS)
    if len(sizes) != 1 or 0 in sizes or not (is_named or is_text):
        yield batch
        return
    (size,) = sizes
    step = math.ceil(size / parts)
    for start in range(0, size, step):
        own = slice(start, start + step)
        kwargs = {**batch.kwargs, **{key: each[own] for key, each in tensors.items()}}
        yield Batch(batch.number, tuple(each[own] for each in batch.args), kwargs)
