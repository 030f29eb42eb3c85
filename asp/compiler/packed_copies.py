"""The packed copies of weights that may still change. They are the runtime's only cache.

A copy belongs to its Parameter, goes with it, and is made again whenever that has been written to.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.tensors import write_count
from asp.backends.autotune import fall_back
from asp.backends.backend import Backend, Layout
from asp.backends.devices import backend_for
from asp.compiler import standing
from asp.compiler.weights import View
from asp.formats.table import FORMATS
from asp.formats.weight import SparseWeight
from asp.masks.checks import calculate_density
from asp.masks.pattern import NM
from asp.model import state
from asp.model.runs import NOT_SPARSE
from asp.model.versions import is_watched, version_of, watch

_OTHER_PATTERN = "on a GPU, only 2:4 along the inputs has a kernel"
# With fewer zeros no kernel could win, so only a mask makes such a weight count as sparse.
_DENSEST_UNMASKED = 0.75


class Contents(NamedTuple):
    """What a weight held at one version: a layout, or else the reason why it has none."""

    read_version: Callable[[Tensor], Hashable]
    version: Hashable
    reason: str | None = None
    layout: Layout | None = None
    weight: SparseWeight | None = None  # None too once it is released


class PackedCopy:
    def __init__(
        self, view: View, dtype: torch.dtype, backend: Backend, format: str | None
    ) -> None:
        """Without a `format`, it takes the one that suits the weight at the time."""
        self.view, self._dtype, self._backend, self.format = view, dtype, backend, format
        self.is_needed = False  # by a graph
        self.is_watched = True  # else writes cannot be seen, and every call packs again
        # One attribute, so that another thread never sees a version beside older values.
        self._contents: Contents | None = None
        self._replayed: SparseWeight | None = None

    def current(self, parameter: Tensor) -> Contents:
        contents = self._contents
        if contents is not None and contents.version == contents.read_version(parameter):
            # A CUDA graph that also updates the weight must record its packing.
            is_recorded = (
                self._replayed and parameter.requires_grad and self._backend.is_capturing()
            )
            if (contents.weight or contents.reason) and not is_recorded:
                return contents
        del contents  # so that the new copy can take its memory
        return self.renewed(parameter)

    def renewed(self, parameter: Tensor) -> Contents:
        self._contents = None
        with torch.inference_mode(False), torch.no_grad():
            self._contents = contents = self._examine(parameter)
        return contents

    def layout(self, parameter: Tensor) -> Layout | None:
        """For a weight that runs dense: it keeps no packed tensors for this."""
        contents = self._contents
        if contents is None or contents.version != contents.read_version(parameter):
            contents = self.renewed(parameter)
            self.release()
        return contents.layout

    def release(self) -> None:
        if not self.is_needed:
            self._contents = self._contents and self._contents._replace(weight=None)
            self._replayed = None

    def _examine(self, parameter: Tensor) -> Contents:
        mask = standing.mask_of(parameter)
        if mask is not None:
            watch(parameter)
        if mask is None or not mask.follow_writes(parameter):
            if calculate_density(self.view.of(parameter)) > _DENSEST_UNMASKED:
                if mask is None:
                    return Contents(_rough_version, _rough_version(parameter), NOT_SPARSE.reason)
                mask.warn_lost("runs dense")
                return Contents(version_of, version_of(parameter), NOT_SPARSE.reason)
            mask = None
        watch(parameter)
        self.is_watched = is_watched(parameter)
        version, dense = version_of(parameter), self.view.of(parameter)
        # Looking at a GPU's values would stall every training step.
        is_two_four = (
            mask is not None
            and isinstance(mask.pattern, NM)
            and (mask.pattern.n, mask.pattern.m, dense.numel()) == (2, 4, parameter.numel())
            and sorted(dense.shape) == sorted(parameter.shape[:2])
            and (mask.pattern.is_2d or dense.stride(1) == parameter.stride(mask.input_dim))
        )
        try:
            dense = dense.to(self._dtype)
            weight = (
                FORMATS[self.format].pack(dense)
                if self.format
                else self._backend.pack(dense, is_two_four)
            )
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or not self._backend.needs_checking:
                raise
            return Contents(version_of, version, fall_back(error).reason)
        if weight is None:
            return Contents(version_of, version, _OTHER_PATTERN)
        if self._backend.replays_addresses:
            if self._replayed is not None:
                self._replayed.tensors[0].copy_(weight.tensors[0])
            weight = self._replayed = self._replayed or weight
        layout = Layout(weight.format, self._dtype, self._backend.density(weight))
        return Contents(version_of, version, None, layout, weight)


def _rough_version(parameter: Tensor) -> Hashable:
    """For a dense weight, which runs dense and so is right whatever write this misses."""
    is_masked = standing.mask_of(parameter) is not None
    return write_count(parameter), id(parameter.untyped_storage()), is_masked


_copies = WeakIdKeyDictionary()  # parameter -> (view, dtype, backend, format) -> PackedCopy


def track(parameters: Iterable[Tensor]) -> None:
    """Call it before looking parameters up by `id`: `assign=True` swaps them unannounced."""
    for parameter in parameters:
        if parameter not in _copies:
            weakref.finalize(parameter, _free, _copies.setdefault(parameter, {}))
            state.note_change()


def copy_of(
    parameter: Tensor, view: View, dtype: torch.dtype, format: str | None = None
) -> PackedCopy:
    key, own = (view, dtype, backend_for(parameter), format), _copies[parameter]
    for other in [each for each in own if each[2] != key[2]]:  # the model has moved
        _free({other: own.pop(other)})
    return own.get(key) or own.setdefault(key, PackedCopy(*key))


def _free(copies: dict[Hashable, PackedCopy]) -> None:
    """Graphs refer to the copies until they next run."""
    for copy in copies.values():
        copy.is_needed = False
        copy.release()
    state.note_change()
