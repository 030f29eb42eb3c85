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
from asp._native import has_memory
from asp.backends.autotune import dense_fallback
from asp.backends.backend import WeightTraits
from asp.backends.devices import backend_for
from asp.compiler import mask_lookup
from asp.compiler.weights import View
from asp.formats.format import PackedWeight
from asp.formats.table import format_named
from asp.masks.checks import calculate_density
from asp.masks.pattern import NM
from asp.state import model_state
from asp.state.aliases import renew_searches
from asp.state.mask import Mask
from asp.state.runs import NOT_SPARSE
from asp.state.versions import version_of, watch

_OTHER_PATTERN = "on a GPU, only 2:4 along the inputs has a kernel"
# With fewer zeros no kernel could win, so only a mask makes such a weight count as sparse.
_DENSEST_UNMASKED = 0.75


class Recipe(NamedTuple):
    """Which copy of a parameter."""

    view: View
    dtype: torch.dtype
    device: torch.device
    format: str | None = None  # or else the one that suits the weight at the time


class Contents(NamedTuple):
    """What a weight held at one version."""

    read_version: Callable[[Tensor], Hashable]
    version: Hashable
    layout: WeightTraits | str  # or the reason why it has none
    weight: PackedWeight | None = None  # None too once it is released


class PackedCopy:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.is_needed = recipe, False  # by a graph
        # One attribute, so that another thread never sees a version beside older values.
        self._contents: Contents | None = None
        self._replayed: PackedWeight | None = None  # at the address that CUDA graphs know

    def current(self, parameter: Tensor, keeps_tensors: bool = True) -> Contents:
        contents = self._contents
        if (
            contents is not None
            and contents.version == contents.read_version(parameter)
            and (contents.weight or not keeps_tensors or isinstance(contents.layout, str))
            # A CUDA graph that also updates the weight must record its packing.
            and not (
                self._replayed and parameter.requires_grad and backend_for(parameter).is_capturing()
            )
        ):
            return contents
        del contents  # so that the new copy can take its memory
        renewed = self.renewed(parameter)
        if not keeps_tensors:
            self.release()
        return renewed

    def renewed(self, parameter: Tensor) -> Contents:
        self._contents = None
        with torch.inference_mode(False), torch.no_grad():
            self._contents = contents = self._examine(parameter)
        return contents

    def release(self) -> None:
        if not self.is_needed:
            self._contents = self._contents and self._contents._replace(weight=None)
            self._replayed = None

    def _examine(self, parameter: Tensor) -> Contents:
        (view, dtype, _, format), backend = self.recipe, backend_for(parameter)
        mask = mask_lookup.mask_of(parameter)
        if mask is None and calculate_density(view.of(parameter)) > _DENSEST_UNMASKED:
            return Contents(_rough_version, _rough_version(parameter), NOT_SPARSE.reason)
        watch(parameter)
        version, dense = version_of(parameter), view.of(parameter)
        fits = mask is not None and mask.follow_writes(parameter)
        if mask is not None and not fits and calculate_density(dense) > _DENSEST_UNMASKED:
            mask.warn_lost("runs dense")
            return Contents(version_of, version, NOT_SPARSE.reason)
        is_two_four = mask is not None and fits and _vouches(mask, parameter, view)
        try:
            cast = dense.to(dtype)
            weight = format_named(format).pack(cast) if format else backend.pack(cast, is_two_four)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or not backend.needs_verification:
                raise
            return Contents(version_of, version, dense_fallback(error).reason)
        if weight is None:
            return Contents(version_of, version, _OTHER_PATTERN)
        if backend.needs_stable_addresses:
            self._replayed = self._replayed or weight
            self._replayed.tensors[0].copy_(weight.tensors[0])
        layout = WeightTraits(weight.format, dtype, backend.density(weight))
        return Contents(version_of, version, layout, self._replayed or weight)


def _vouches(mask: Mask, parameter: Tensor, view: View) -> bool:
    """Whether the mask makes this view 2:4. Looking at a GPU's values would stall every step."""
    pattern = mask.pattern
    return (
        isinstance(pattern, NM)
        and (pattern.n, pattern.m) == (2, 4)
        and sorted(view.shape) == sorted(parameter.shape[:2])
        and (pattern.is_2d or view.strides[1] == parameter.stride(mask.input_dim))
    )


def _rough_version(parameter: Tensor) -> Hashable:
    """For a dense weight, which runs dense and so is right whatever write this misses."""
    is_masked = mask_lookup.mask_of(parameter) is not None
    return write_count(parameter), id(parameter.untyped_storage()), is_masked


_copies = WeakIdKeyDictionary()  # parameter -> recipe -> copy


def track(parameters: Iterable[Tensor]) -> None:
    """Call it before looking parameters up by `id`: `assign=True` swaps them unannounced."""
    for parameter in parameters:
        if parameter not in _copies:
            weakref.finalize(parameter, _free, _copies.setdefault(parameter, {}))
            if has_memory(parameter):
                renew_searches(parameter)
            model_state.note_change()


def copy_of(parameter: Tensor, recipe: Recipe) -> PackedCopy:
    own = _copies[parameter]
    if any(each.device != recipe.device for each in own):  # the model has moved
        _free(own)
    return own.setdefault(recipe, PackedCopy(recipe))  # type: ignore[no-any-return]


def _free(copies: dict[Recipe, PackedCopy]) -> None:
    while copies:  # graphs refer to them until they next run
        copy = copies.popitem()[1]
        copy.is_needed = False
        copy.release()
    model_state.note_change()
