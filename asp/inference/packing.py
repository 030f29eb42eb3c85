"""How a layer's weight and mask map to the matrix that the kernels hold, and back."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from asp._compat.pickles import pinned
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL
from asp.formats.table import DENSE_INT8, INT8
from asp.masks.checks import holds, infer_pattern
from asp.masks.pattern import (
    MASK_1D,
    MASK_2D_BEST,
    MASK_2D_GREEDY,
    NM,
    Pattern,
    Unstructured,
    parse_nm,
)
from asp.state.mask import Mask

_MASK_VERSION, _MASK_HEADER = 1, 5
_ALGOS = (MASK_1D, MASK_2D_GREEDY, MASK_2D_BEST)  # stored by position


def kernel_view(weight: Tensor, input_dim: int, experts: int = 0) -> Tensor:
    """[outputs, inputs] or [outputs, channels, height, width]. Each expert starts a new panel."""
    if experts:
        stack = _by_expert(weight, input_dim, experts)
        return F.pad(stack, (0, 0, 0, -stack.shape[1] % PANEL)).flatten(0, 1)
    return weight.T if input_dim == 0 else weight.unsqueeze(2) if weight.dim() == 3 else weight


def _by_expert(weight: Tensor, input_dim: int, experts: int) -> Tensor:
    stack = weight.reshape(experts, -1, weight.shape[-1])
    return stack if input_dim == weight.dim() - 1 else stack.mT


@pinned
@dataclass(frozen=True)
class Packing:
    """Pickled models name this class and its fields, so they must stay loadable."""

    shape: tuple[int, ...]  # as the kernels see it: [outputs, inputs] or [outputs, inputs, h, w]
    weight_shape: tuple[int, ...]
    input_dim: int
    pattern: Pattern | None  # of the mask that unpacking restores
    kept_zeros: Tensor | None  # flat places that the mask keeps, and the format does not tell
    experts: int = 0  # of a stack; pickles from before this field lack it

    @classmethod
    def of(
        cls, packed: PackedWeight, dense: Tensor, input_dim: int, mask: Mask | None, experts: int
    ) -> Packing:
        pattern = mask.pattern if mask else None
        packing = cls(packed.shape, tuple(dense.shape), input_dim, pattern, None, experts)
        if mask is None:
            return packing
        told = packing.kept(packed) if packed.format in INT8 else dense
        if mask.kept.count_nonzero() == told.count_nonzero():
            return packing
        return replace(packing, kept_zeros=(mask.kept & (told == 0)).flatten().nonzero()[:, 0])

    @property
    def outputs(self) -> int:
        """Of one expert."""
        return math.prod(self.weight_shape) // (self.experts * self.shape[1])

    def by_expert(self, weight: Tensor) -> Tensor:
        """[experts, outputs, inputs]"""
        return _by_expert(weight, self.input_dim, self.experts)

    def dense(self, packed: PackedWeight) -> Tensor:
        return self._in_own_shape(table.unpack(packed))

    def kept(self, packed: PackedWeight) -> Tensor:
        int8 = INT8.get(packed.format)
        kept = self._in_own_shape(int8.kept(packed) if int8 else table.unpack(packed).bool())
        if self.kept_zeros is not None:
            kept.view(-1)[self.kept_zeros] = True
        return kept

    def mask(self, packed: PackedWeight, name: str) -> Mask | None:
        """The mask of the unpacked weight, if it had one."""
        if (pattern := self.pattern) is None:
            return None
        kept = self.kept(packed)
        if not holds(kept, pattern, self.input_dim):  # other weights have been loaded since
            pattern = infer_pattern(kept, self.input_dim)
        return None if pattern is None else Mask(kept, pattern, self.input_dim, name)

    def stored_mask(self) -> Tensor:
        """What the packed tensors do not tell of the mask. docs/formats.md describes it."""
        pattern = self.pattern
        assert pattern is not None
        if isinstance(pattern, NM):
            fields = [pattern.n, pattern.m, _ALGOS.index(pattern.algo), 0]
        else:
            fields = [0, 0, 0, *struct.unpack("q", struct.pack("d", pattern.sparsity))]
        header = torch.tensor([_MASK_VERSION, *fields], device="cpu")
        return header if self.kept_zeros is None else torch.cat([header, self.kept_zeros])

    def with_stored_mask(self, stored: Tensor) -> Packing:
        """The inverse of `stored_mask`. Raises a ValueError for a damaged tensor."""
        if stored.dtype is not torch.int64 or stored.dim() != 1 or len(stored) < _MASK_HEADER:
            raise ValueError("its mask is damaged.")
        header, zeros = stored[:_MASK_HEADER].cpu(), stored[_MASK_HEADER:].to("cpu", copy=True)
        version, n, m, algo, sparsity_bits = header.tolist()
        if version != _MASK_VERSION:
            raise ValueError(f"its mask has version {version}. Upgrade asp.")
        is_outside = ((zeros < 0) | (zeros >= math.prod(self.weight_shape))).any()
        if is_outside or algo not in range(len(_ALGOS)):
            raise ValueError("its mask is damaged.")
        (sparsity,) = struct.unpack("d", struct.pack("q", sparsity_bits))
        pattern = parse_nm(n, m, _ALGOS[algo]) if m else Unstructured(sparsity)
        return replace(self, pattern=pattern, kept_zeros=zeros if len(zeros) else None)

    def carried_over(self, old: PackedWeight, new: PackedWeight) -> Packing:
        """For a `state_dict` without a mask: the layer's own stays if it covers the new weight."""
        packing = replace(self, kept_zeros=None)
        if self.pattern is None or new.format != DENSE_INT8.name or old.tensors[0].is_meta:
            return packing
        kept, occupied = self.kept(old), packing.kept(new)
        if (occupied & ~kept).any():
            return packing
        return replace(self, kept_zeros=(kept & ~occupied).flatten().nonzero()[:, 0])

    def _in_own_shape(self, weight: Tensor) -> Tensor:
        if self.experts:
            own = weight.new_empty(self.weight_shape)
            self.by_expert(own).copy_(weight.unflatten(0, (self.experts, -1))[:, : self.outputs])
            return own
        return weight.T.contiguous() if self.input_dim == 0 else weight.reshape(self.weight_shape)
