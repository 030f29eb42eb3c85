"""A cache of packed copies of the parameters that compiled graphs multiply by.

Under `asp.compile`, a model keeps its dense parameters, and the user may modify them at any time.
A packed copy is rebuilt on its next use after such a write, and is freed with its parameter.

A *packed* copy holds a sparse weight in the compact format that a sparse kernel reads. Its *traits*
are its format, dtype and density. A *mask* records which entries of a weight are pruned. A
*backend* offers one device's packing and kernels. A parameter's *version* (`version_of`) is a value
that changes with every write to it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.tensors import write_count
from asp._native import is_plain_tensor
from asp.backends.autotune import fall_back_or_raise
from asp.backends.backend import WeightTraits
from asp.backends.devices import backend_for
from asp.compiler import mask_lookup
from asp.compiler.weights import View
from asp.formats.format import PackedWeight
from asp.formats.table import format_named
from asp.masks.checks import calculate_density
from asp.masks.pattern import NM
from asp.state import model_state
from asp.state.aliases import reset_search_limit
from asp.state.mask import Mask
from asp.state.runs import NOT_SPARSE
from asp.state.versions import version_of, watch

_NO_GPU_KERNEL = "on a GPU, only 2:4 along the input dimension has a sparse kernel"
# No sparse kernel could win on a weight that is denser than this. Such a weight is not packed,
# unless it has a mask.
_MAX_DENSITY = 0.75
_copies = WeakIdKeyDictionary()  # {parameter: {CopySpec: PackedCopy}}


class CopySpec(NamedTuple):
    """Identifies one packed copy of a parameter. Its transpose, for example, is a second copy."""

    view: View  # The shape and strides with which the matmul reads the parameter.
    dtype: torch.dtype
    device: torch.device
    format: str | None = None  # A format's name. With None, the backend picks one for the values.


class PackResult(NamedTuple):
    """The result of packing one version of a parameter's values."""

    read_version: Callable[[Tensor], Hashable]
    version: Hashable  # The result is valid while `read_version(parameter)` returns this.
    traits: WeightTraits | str  # A string is the reason why the weight could not be packed.
    packed: PackedWeight | None = None  # None if it could not be packed, or has been released.


class PackedCopy:
    """The cache entry for one parameter and one `CopySpec`."""

    def __init__(self, spec: CopySpec) -> None:
        self.spec, self.is_needed = spec, False  # `is_needed` is True once a graph uses the copy.
        # The result is one attribute, so that no thread sees a new version with old tensors.
        self._result: PackResult | None = None
        # On a GPU, repacking writes into these tensors, as CUDA graphs have recorded their address.
        self._fixed_buffer: PackedWeight | None = None

    def current(self, parameter: Tensor, needs_tensors: bool = True) -> PackResult:
        """Return the parameter's current values, packed. They are repacked if they have changed.

        Pass `needs_tensors=False` if only the traits are wanted. The packed tensors then stay
        cached only if a graph uses them.
        """
        result = self._result
        # If a CUDA graph trains the weight, each replay changes the weight and has to repack it. So
        # while a graph is being captured, the packing runs even if the copy is up to date.
        needs_capture = self._fixed_buffer and parameter.requires_grad
        if (
            result is not None
            and result.version == result.read_version(parameter)
            and (result.packed or not needs_tensors or isinstance(result.traits, str))
            and not (needs_capture and backend_for(parameter).is_capturing())
        ):
            return result
        del result  # Free the old tensors before the new ones are allocated.
        repacked = self.repack(parameter)
        if not needs_tensors:
            self.release()
        return repacked

    def repack(self, parameter: Tensor) -> PackResult:
        """Pack the parameter again, whether or not it has changed."""
        self._result = None
        with torch.inference_mode(False), torch.no_grad():
            self._result = result = self._pack(parameter)
        return result

    def release(self) -> None:
        """Free the packed tensors, unless a graph uses them. The traits stay cached."""
        if not self.is_needed:
            self._result = self._result and self._result._replace(packed=None)
            self._fixed_buffer = None

    def _pack(self, parameter: Tensor) -> PackResult:
        (view, dtype, _, format), backend = self.spec, backend_for(parameter)
        mask = mask_lookup.mask_of(parameter)
        if mask is None and calculate_density(view.of(parameter)) > _MAX_DENSITY:
            # The reason is the text "the weight is not sparse".
            return PackResult(_cheap_version, _cheap_version(parameter), NOT_SPARSE.reason)
        watch(parameter)  # From here on, `version_of` changes with every write to the parameter.
        version, dense = version_of(parameter), view.of(parameter)
        # If other sparse values were loaded, this makes their zeros the mask. It is False if the
        # pruned entries have filled in (the pattern is "lost"), as after training without the mask.
        has_pattern = mask is not None and mask.sync_if_written(parameter)
        if mask is not None and not has_pattern and calculate_density(dense) > _MAX_DENSITY:
            mask.warn_lost("runs dense")
            return PackResult(version_of, version, NOT_SPARSE.reason)
        is_two_four = mask is not None and has_pattern and _implies_two_four(mask, parameter, view)
        try:
            cast = dense.to(dtype)
            packed = format_named(format).pack(cast) if format else backend.pack(cast, is_two_four)
        except RuntimeError as error:  # cuSPARSELt may refuse a weight, which then runs dense.
            return PackResult(version_of, version, fall_back_or_raise(backend, error).reason)
        if packed is None:
            return PackResult(version_of, version, _NO_GPU_KERNEL)
        if backend.needs_stable_addresses:
            self._fixed_buffer = self._fixed_buffer or packed
            self._fixed_buffer.tensors[0].copy_(packed.tensors[0])
        traits = WeightTraits(packed.format, dtype, backend.density(packed))
        return PackResult(version_of, version, traits, self._fixed_buffer or packed)


def _implies_two_four(mask: Mask, parameter: Tensor, view: View) -> bool:
    """Return whether the mask guarantees that `view` is 2:4 along its input dimension.

    Checking the weight's values instead would make every training step wait for the GPU.
    """
    pattern = mask.pattern
    return (
        isinstance(pattern, NM)
        and (pattern.n, pattern.m) == (2, 4)
        and sorted(view.shape) == sorted(parameter.shape[:2])
        # A 2D mask is 2:4 along both dimensions, and a 1D mask only along its `input_dim`.
        and (pattern.is_2d or view.strides[1] == parameter.stride(mask.input_dim))
    )


def _cheap_version(parameter: Tensor) -> Hashable:
    """Like `version_of`, but it may miss a write, such as one through `.data`.

    That is harmless for a weight that runs dense, because the graph reads such a weight directly.
    """
    is_masked = mask_lookup.mask_of(parameter) is not None
    # `write_count` is autograd's version counter.
    return write_count(parameter), id(parameter.untyped_storage()), is_masked


def track(parameters: Iterable[Tensor]) -> None:
    """Add parameters to the cache. Call this before `copy_of` or a look-up in `mask_lookup`.

    An unknown parameter may have replaced a known one without asp noticing, as
    `load_state_dict(assign=True)` does. So it invalidates all of asp's tables that are keyed by a
    parameter's `id`.
    """
    for parameter in parameters:
        if parameter not in _copies:
            weakref.finalize(parameter, _free, _copies.setdefault(parameter, {}))
            if is_plain_tensor(parameter):  # It is strided, and not a subclass such as DTensor.
                # A NumPy or DLPack array that shares a weight's memory could write to it unnoticed.
                # asp limits its searches to rule that out, and training may have used them up.
                reset_search_limit(parameter)
            model_state.invalidate_caches()


def copy_of(parameter: Tensor, spec: CopySpec) -> PackedCopy:
    """Return the cache entry for a parameter that has been passed to `track`."""
    copies: dict[CopySpec, PackedCopy] = _copies[parameter]
    if any(cached.device != spec.device for cached in copies):  # The model has changed device.
        _free(copies)
    return copies.setdefault(spec, PackedCopy(spec))


def pack_cached(parameter: Tensor, spec: CopySpec) -> PackResult:
    """Return the parameter's current values, packed as `spec` says."""
    return copy_of(parameter, spec).current(parameter)


def _free(copies: dict[CopySpec, PackedCopy]) -> None:
    """Drop all of one parameter's copies.

    Their tensors are released explicitly. Otherwise they would stay alive, because a compiled
    graph's guard refers to the `PackedCopy` objects until its next call.
    """
    while copies:
        copy = copies.popitem()[1]
        copy.is_needed = False
        copy.release()
    model_state.invalidate_caches()
