"""What is known about each weight that reached the compiler: its packed copy, and what ran it.

A graph takes its weights as inputs, and may serve many instances of a class. So a record is found
from the tensor's memory at run time, and goes when that memory is freed.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from asp import _native
from asp.kernels.packing import Layout, Packed, pack
from asp.masks.checks import holds
from asp.model import state
from asp.model.versions import SAMPLED_LINES, readable_bytes, version_of

DENSE = "dense"
# With fewer zeros no kernel could win, so only a mask makes such a weight count as sparse.
_DENSEST_UNMASKED = 0.75
_MOST_SAMPLED_LINES = 1024


class Run(NamedTuple):
    kernel: str
    reason: str


class Record:
    def __init__(self, weight: Tensor) -> None:
        self._owner = weakref.ref(weight)
        self._geometry = (weight.shape, weight.stride(), weight.storage_offset())
        self.address, self.bytes = weight.data_ptr(), readable_bytes(weight)
        self.run: Run | None = None
        self.noted_at = 0
        self.choices: dict[Hashable, Run] = {}
        self._lines = SAMPLED_LINES
        self.layout: Layout | None = None  # when it was last packed
        self.checked_at: int | None = None  # the version that cuda/weights.py last looked at
        self.gradient_runs: dict[str, Run] = {}  # for "input" and "weight"
        self._masked: tuple[int, weakref.ref[Tensor], weakref.ref[state.Mask]] | None = None
        # One attribute, so that another thread never sees a stamp beside older weights.
        self._cached: tuple[Hashable, Packed | None] = (None, None)

    def packed(
        self, weight: Tensor, dtype: torch.dtype, owner: Tensor | None = None
    ) -> Packed | None:
        """The weight's current values as `dtype`, packed; None if it is not sparse.

        `owner` is the parameter that `weight` is a view of: Inductor's views have no version.
        """
        owner = weight if owner is None else owner
        stamp, packed = self._cached
        if stamp == self._stamp(owner, dtype):
            return packed
        self._owner = weakref.ref(owner)
        self.drop_packed()
        del packed  # so that the new copy can take its memory
        packed = pack(weight.detach().to(dtype), _DENSEST_UNMASKED)
        if packed is None and _fits_a_mask(weight):
            packed = pack(weight.detach().to(dtype))
        layout = None if packed is None else packed.layout
        if layout != self.layout:
            self.layout, self.choices = layout, {}
        if packed is not None:
            # The sparser the weight, the more of it must be read to meet a changed entry.
            wanted = SAMPLED_LINES / max(2 * packed.density, 1e-3) ** 2
            self._lines = int(min(max(wanted, SAMPLED_LINES), _MOST_SAMPLED_LINES))
        self._cached = (self._stamp(owner, dtype), packed)
        return packed

    def weight(self) -> Tensor | None:
        owner = self._owner()
        if owner is None or not owner.data_ptr() <= self.address < owner.data_ptr() + owner.nbytes:
            return None
        return owner.detach().as_strided(*self._geometry)

    def masked_owner(self, weight: Tensor) -> tuple[Tensor, state.Mask] | None:
        """As the function of that name, without its search on every step."""
        if self._masked is not None and self._masked[0] == state.generation():
            parameter, mask = self._masked[1](), self._masked[2]()
            if parameter is not None and mask is not None and _holds_start(parameter, weight):
                return parameter, mask
        found = masked_owner(weight)
        if found is not None:
            self._masked = (state.generation(), weakref.ref(found[0]), weakref.ref(found[1]))
        return found

    def drop_packed(self) -> None:
        self._cached = (None, None)
        self.checked_at = None

    def note(self, run: Run) -> None:
        global notes
        if run is not self.run:
            self.run = run
            notes = self.noted_at = next(_clock)

    def _stamp(self, weight: Tensor, dtype: torch.dtype) -> Hashable:
        sample = _native.extension.fingerprint(self.address, self.bytes, self._lines)
        return version_of(weight), sample, dtype


_records: dict[Hashable, Record] = {}
_clock = itertools.count(1)
notes = 0  # moves whenever any record's run changes


def record_of(weight: Tensor) -> Record:
    key = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
    record = _records.get(key)
    if record is None:
        record = _records[key] = Record(weight)
        weakref.finalize(weight.untyped_storage(), _records.pop, key, None)
    return record


def has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def last_run(tensor: Tensor) -> Run | None:
    newest = max(_within(tensor).values(), key=lambda record: record.noted_at, default=None)
    return None if newest is None else newest.run


def gradient_runs(tensor: Tensor) -> dict[str, Run]:
    within = _within(tensor).values()
    return {name: run for record in within for name, run in record.gradient_runs.items()}


def mark_stale(tensor: Tensor) -> None:
    for record in _within(tensor).values():
        record.drop_packed()


def forget(tensor: Tensor) -> None:
    for key in _within(tensor):
        _records.pop(key, None)


def lookalikes(weight: Tensor) -> list[Tensor]:
    """`weight`, then the other live sparse weights of its shape."""
    own = record_of(weight)
    others = (
        record.weight()
        for record in list(_records.values())
        if record is not own and record.layout == own.layout
    )
    return [
        weight,
        *(
            each
            for each in others
            if each is not None and each.shape == weight.shape and each.dtype == weight.dtype
        ),
    ]


def _within(tensor: Tensor) -> dict[Hashable, Record]:
    """The records of `tensor` and of its views."""
    if not has_memory(tensor):
        return {}
    start = tensor.data_ptr()
    end = start + tensor.nbytes
    return {key: record for key, record in list(_records.items()) if start <= record.address < end}


def masked_owner(weight: Tensor) -> tuple[Tensor, state.Mask] | None:
    """The masked parameter that `weight` is, or is a view of."""
    for parameter, mask in state.masked_parameters().values():
        if _holds_start(parameter, weight):
            return parameter, mask
    return None


def kept_in(view: Tensor, parameter: Tensor, mask: state.Mask) -> Tensor:
    """The part of a parameter's mask that lies over `view`."""
    kept = mask.kept_like(parameter)
    if kept.stride() != parameter.stride():  # a parameter with gaps; its mask has none
        kept = kept.new_empty_strided(parameter.shape, parameter.stride()).copy_(kept)
    offset = (view.data_ptr() - parameter.data_ptr()) // view.element_size()
    return kept.as_strided(view.shape, view.stride(), kept.storage_offset() + offset)


def _holds_start(parameter: Tensor, view: Tensor) -> bool:
    return has_memory(parameter) and 0 <= view.data_ptr() - parameter.data_ptr() < parameter.nbytes


def _fits_a_mask(weight: Tensor) -> bool:
    owner = masked_owner(weight)
    return owner is not None and holds(owner[0], owner[1].pattern, owner[1].input_dim)
