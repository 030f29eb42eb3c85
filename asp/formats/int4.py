"""The int4 formats, dense or 2:4. Each integer is the product of a level and a group scale.

A value is stored as a 4-bit *code*, which selects one of 16 *levels*. Every 16 stored values of a
row form a *group*, and share a *group scale* from -127 to 127.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.group_rounding import MAX_GROUP_SCALE, GroupRounding
from asp.formats.nm_indices import LANE, pack_bits, unpack_bits
from asp.formats.quantized import Encoder, Paneled, QuantizedFormat

# The levels lie closer together near zero, as weights do. That gives up to a fifth less squared
# error than evenly spaced levels. Zero is a level, for pruned entries. No level is beyond ±16, so
# that the kernels can sum a group's products in 16 bits. csrc/core/kernels.h has the same list.
LEVELS = (-16, -13, -10, -8, -6, -4, -2, 0, 1, 3, 5, 7, 9, 11, 13, 16)
_GROUP_VALUES = 16


class Int4(QuantizedFormat):
    bits, max_integer = 4, LEVELS[-1] * MAX_GROUP_SCALE
    needs_hessian = True
    chunk_entries = 1 << 21  # The rounding takes a step for each column of each chunk.

    @property
    def _group_inputs(self) -> int:
        """The number of inputs that one group spans."""
        pattern = self.pattern
        return _GROUP_VALUES if pattern is None else _GROUP_VALUES * pattern.m // pattern.n

    def _layout(self, lines: int, indices: dict[str, Paneled]) -> dict[str, Paneled]:
        group_scales = Paneled(torch.int8, lines * LANE // _GROUP_VALUES, row_shape=())
        return {"codes": Paneled(torch.uint8, lines // 2), **indices, "group_scales": group_scales}

    def _encoder(
        self, inputs: int, moments: tuple[Tensor, Tensor] | None, hessian: Tensor | None
    ) -> Encoder:
        rounding = GroupRounding(LEVELS, self._group_inputs, inputs, hessian)

        def encode(values: Tensor, kept: Tensor) -> Sequence[Tensor]:
            levels, group_scales = rounding(values, kept)
            indices: Sequence[Tensor] = ()
            if self._indices is not None:
                levels, *indices = self._indices.compress(levels, kept)
            codes = torch.bucketize(levels, levels.new_tensor(LEVELS), out_int32=True)
            return pack_bits(codes.to(torch.uint8), self.bits), *indices, group_scales

        return encode

    def _integers(self, stored: Sequence[Tensor]) -> Tensor:
        codes, *indices, group_scales = stored
        table = torch.tensor(LEVELS, dtype=torch.int16, device=codes.device)
        levels = table[unpack_bits(codes, self.bits).int()]
        if self._indices is not None:
            levels = self._indices.expand(levels, *indices)
        groups = levels.unflatten(-1, (-1, self._group_inputs))
        return (groups * group_scales[..., None]).flatten(-2)
