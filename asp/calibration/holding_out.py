"""Set some batches aside, to check a result on data that it has not seen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from asp.calibration.batches import Batch, is_batch_first
from asp.calibration.spool import Selection

_SAMPLE_KEYS = ("input_ids", "input_features", "input_values", "pixel_values")
_SET_ASIDE_SHARE, _MOST_SET_ASIDE = 32, 32  # one batch in so many, and at most
FEWEST_TO_SPARE = 16  # batches, for pruning to do without one


def hold_out(batches: Sequence[Batch], count: int) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """The rest, and so many from all over, as data is often sorted. More always include fewer."""
    bits = len(batches).bit_length()
    # A half, a quarter, three quarters, an eighth and so on.
    shares = (int(f"{at:0{bits}b}"[::-1], 2) for at in range(1, 1 << bits))
    held = set(list(dict.fromkeys(share * len(batches) >> bits for share in shares))[:count])
    rest = [at for at in range(len(batches)) if at not in held]
    return Selection(batches, rest), Selection(batches, sorted(held))


def set_aside(batches: Sequence[Batch]) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """The rest, and those that `distill` checks its result on.

    `admm` leaves them out too. On a batch that it has fitted, a language model is several times
    nearer to its teacher than on any other, and even useful training would seem to do harm.
    """
    return hold_out(batches, min(math.ceil(len(batches) / _SET_ASIDE_SHARE), _MOST_SET_ASIDE))


def with_set_aside(count: int) -> int:
    """How many batches leave at least so many."""
    return count + min(math.ceil(count / (_SET_ASIDE_SHARE - 1)), _MOST_SET_ASIDE)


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
