"""Maps a layer's weight and mask to the shape that the kernels use, and back.

A *packed* weight is the set of compact tensors that asp's kernels read. A *mask* marks each entry
as kept or pruned, and has a *pattern*, such as 2:4. A sparse format stores only the kept entries,
so the mask can mostly be read back from the packed tensors. The exception is a kept entry whose
value is zero, which `Packing.kept_zeros` lists.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from asp._compat.pickles import keep_pickle_path
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL
from asp.masks.checks import infer_pattern, satisfies_pattern
from asp.masks.pattern import STORED_ALGOS, Pattern, Unstructured, parse_nm, pattern_numbers
from asp.state.mask import Mask

_MASK_VERSION, _MASK_HEADER = 1, 5  # The header is the first 5 numbers of a stored mask.


def kernel_view(weight: Tensor, input_dim: int, experts: int = 0) -> Tensor:
    """View a weight as [outputs, inputs], or as [outputs, channels, height, width].

    `input_dim` is the dimension of `weight` that the matmul sums over. If `experts` is not 0, the
    weight is a stack of that many mixture-of-experts matrices. They are concatenated into one, and
    each is padded to a multiple of PANEL (16) rows, which the kernels process together.
    """
    if experts:
        stack = by_expert(weight, input_dim, experts)
        return F.pad(stack, (0, 0, 0, -stack.shape[1] % PANEL)).flatten(0, 1)
    return weight.T if input_dim == 0 else weight.unsqueeze(2) if weight.dim() == 3 else weight


def by_expert(weight: Tensor, input_dim: int, experts: int) -> Tensor:
    """View a stacked weight as [experts, outputs, inputs]."""
    stack = weight.reshape(experts, -1, weight.shape[-1])
    return stack if input_dim == weight.dim() - 1 else stack.mT


@keep_pickle_path  # Pickles keep naming it by the module path of asp's first release.
@dataclass(frozen=True)
class Packing:
    """What is needed, beside the packed tensors, to restore a layer's dense weight and mask.

    Pickled models name this class and its fields, so they must not be renamed.
    """

    shape: tuple[int, ...]  # The shape of `kernel_view(weight)`.
    weight_shape: tuple[int, ...]  # The shape of the layer's dense weight.
    input_dim: int  # The dimension of the dense weight that the matmul sums over.
    pattern: Pattern | None  # The pattern of the weight's mask; None if it had no mask.
    kept_zeros: Tensor | None  # Flat indices of kept entries stored as pruned; None if none are.
    experts: int = 0  # The number of experts in a stacked MoE weight; 0 for other weights.
    # Why the weight is not in the requested number format, for `asp.summary`. It is not saved in
    # checkpoints.
    note: str = ""

    @classmethod
    def of(
        cls, packed: PackedWeight, dense: Tensor, input_dim: int, mask: Mask | None, experts: int
    ) -> Packing:
        """Describe the weight `dense`, which has this mask and has been packed as `packed`."""
        pattern = mask.pattern if mask else None
        packing = cls(packed.shape, tuple(dense.shape), input_dim, pattern, None, experts)
        if mask is None:
            return packing
        # `recorded` is non-zero where the format stores an entry as kept. An unquantized format
        # keeps exactly the non-zeros, so the dense weight can stand in without unpacking.
        recorded = packing.kept(packed) if packed.format in table.QUANTIZED else dense
        if mask.kept.count_nonzero() == recorded.count_nonzero():
            return packing
        return replace(packing, kept_zeros=_flat_indices(mask.kept & (recorded == 0)))

    @property
    def outputs(self) -> int:
        """The number of output features of one expert."""
        return math.prod(self.weight_shape) // (self.experts * self.shape[1])

    def by_expert(self, weight: Tensor) -> Tensor:
        """View a stacked weight as [experts, outputs, inputs]."""
        return by_expert(weight, self.input_dim, self.experts)

    def dense(self, packed: PackedWeight) -> Tensor:
        """Unpack the weight, in the layer's original shape."""
        return self._in_weight_shape(table.unpack(packed))

    def kept(self, packed: PackedWeight) -> Tensor:
        """Return a boolean tensor in the weight's shape, which is False at the pruned entries."""
        kept = self._in_weight_shape(table.format_named(packed.format).kept(packed))
        if self.kept_zeros is not None:
            kept.view(-1)[self.kept_zeros] = True
        return kept

    def mask(self, packed: PackedWeight, name: str) -> Mask | None:
        """Return the mask that the unpacked weight should get, or None if it had no mask."""
        if (pattern := self.pattern) is None:
            return None
        kept = self.kept(packed)
        # The pattern is out of date if a `state_dict` with other zeros was loaded after packing.
        # `infer_pattern` then finds a new one, or returns None if under 1% of entries are pruned.
        if not satisfies_pattern(kept, pattern, self.input_dim):
            pattern = infer_pattern(kept, self.input_dim)
        return None if pattern is None else Mask(kept, pattern, self.input_dim, name)

    def stored_mask(self) -> Tensor:
        """Encode the pattern and `kept_zeros` as the `weight_mask` entry of a `state_dict`.

        The entry is [version, n, m, algorithm, sparsity, *kept_zeros]. An unstructured pattern has
        m = 0, and stores the bits of its float64 sparsity as an integer.
        """
        assert self.pattern is not None
        # `algo` is an index into STORED_ALGOS, the algorithms that choose an N:M mask.
        n, m, algo, sparsity = pattern_numbers(self.pattern)
        (sparsity_bits,) = struct.unpack("q", struct.pack("d", sparsity))
        header = torch.tensor([_MASK_VERSION, n, m, algo, sparsity_bits], device="cpu")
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
        if is_outside or algo not in range(len(STORED_ALGOS)):
            raise ValueError("its mask is damaged.")
        (sparsity,) = struct.unpack("d", struct.pack("q", sparsity_bits))
        pattern = parse_nm(n, m, STORED_ALGOS[algo]) if m else Unstructured(sparsity)
        return replace(self, pattern=pattern, kept_zeros=zeros if len(zeros) else None)

    def without_stored_mask(self, old: PackedWeight, new: PackedWeight) -> Packing:
        """Return the packing after loading a `state_dict` that has no `weight_mask` entry.

        `old` is the layer's current weight, and `new` is the loaded one. If `new` is in a sparse
        format, its tensors give the mask. A format that stores every entry cannot, so the old mask
        is then retained, provided that `new` is zero at every entry that the old mask prunes.
        """
        packing = replace(self, kept_zeros=None)
        is_sparse = table.format_named(new.format).is_sparse
        if self.pattern is None or is_sparse or old.tensors[0].is_meta:
            return packing
        kept, occupied = self.kept(old), packing.kept(new)
        if (occupied & ~kept).any():
            return packing
        return replace(self, kept_zeros=_flat_indices(kept & ~occupied))

    def _in_weight_shape(self, weight: Tensor) -> Tensor:
        """The inverse of `kernel_view`."""
        if self.experts:
            stack = weight.new_empty(self.weight_shape)
            self.by_expert(stack).copy_(weight.unflatten(0, (self.experts, -1))[:, : self.outputs])
            return stack
        return weight.T.contiguous() if self.input_dim == 0 else weight.reshape(self.weight_shape)


def _flat_indices(selected: Tensor) -> Tensor:
    return selected.flatten().nonzero()[:, 0]
