"""How the quantized N:M formats record which entries of each group of m inputs they store.

Each group has n *slots*. A slot holds a value and that value's index within the group. The indices
of the used slots ascend. An unused slot repeats the previous index and holds the value 0. A group
that keeps nothing is marked by a first index that is greater than its second. The mask can
therefore be read from the indices alone, even where a kept value was rounded to zero.

An index takes only `bits` = log2(m) bits, so several share a byte. A row's indices are cut into
*lines* of LANE (4), and `8 // bits` consecutive lines share 4 bytes. Byte `i` holds index `i` of
each of those lines, starting at its lowest bits. For 2:4, the first byte has indices 0, 4, 8, 12.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from asp.masks.pattern import NM

LANE = 4  # A CPU's 8-bit dot-product instruction sums this many consecutive values in each lane.


class NMIndices:
    """Converts between dense rows and their kept values with bit-packed indices."""

    def __init__(self, pattern: NM) -> None:
        self.n, self.m, self.bits = pattern.n, pattern.m, (pattern.m - 1).bit_length()

    def compress(self, rows: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's values and index bytes.

        `kept` is the boolean mask of `rows`, and is True at the entries to store.
        """
        # Turn each group's mask into an integer, by which its slots are looked up in a table.
        powers = 2.0 ** torch.arange(self.m, dtype=torch.float32, device=rows.device)
        bitmasks = (kept.reshape(-1, self.m) * powers).sum(dim=1).long()
        indices, is_used = (column[bitmasks] for column in _slot_table(self.n, self.m))
        values = rows.reshape(-1, self.m).gather(1, indices.long()) * is_used
        return values.view(len(rows), -1), pack_bits(indices.view(len(rows), -1), self.bits)

    def expand(self, values: Tensor, index_bytes: Tensor) -> Tensor:
        """Return the dense rows. This is the inverse of `compress`."""
        return self._scatter(values.unflatten(-1, (-1, self.n)), self._decode(index_bytes))

    def kept(self, index_bytes: Tensor) -> Tensor:
        """Return the mask that `compress` was given."""
        indices = self._decode(index_bytes)
        # The first slot is used unless the group is empty, and a later slot if its index ascends.
        is_used = (indices[..., 1:2] >= indices[..., :1], indices[..., 1:] > indices[..., :-1])
        return self._scatter(torch.cat(is_used, dim=-1).to(torch.int8), indices).bool()

    def _decode(self, index_bytes: Tensor) -> Tensor:
        """Return the indices as [..., groups, n]."""
        return unpack_bits(index_bytes, self.bits).unflatten(-1, (-1, self.n))

    def _scatter(self, slots: Tensor, indices: Tensor) -> Tensor:
        """Build dense rows, with the value of each slot at that slot's index in its group."""
        groups = slots.new_zeros(*slots.shape[:-1], self.m)
        return groups.scatter_add_(-1, indices.long(), slots).flatten(-2)


def pack_bits(rows: Tensor, bits: int) -> Tensor:
    """Pack uint8 numbers of `bits` bits each into bytes, as the module's docstring describes."""
    lines = rows.unflatten(-1, (-1, 8 // bits, LANE)).unbind(-2)
    shifted = (line << position * bits for position, line in enumerate(lines))
    return functools.reduce(torch.bitwise_or, shifted).flatten(-2)


def unpack_bits(rows: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bits`."""
    lanes = rows.unflatten(-1, (-1, LANE))
    lines = [lanes >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(lines, dim=-2).flatten(-3)


@functools.cache
def _slot_table(n: int, m: int) -> tuple[Tensor, Tensor]:
    """Return two tables with one row for each of the 2**m masks of a group.

    They give each slot's index, and whether each slot is used.
    """
    with torch.device("cpu"):
        bits = torch.arange(1 << m)[:, None] >> torch.arange(m) & 1
        counts, slots = bits.sum(dim=1, keepdim=True), torch.arange(n)
    ascending = bits.argsort(dim=1, descending=True, stable=True)
    indices = ascending.gather(1, slots.minimum(counts - 1).clamp(min=0))
    indices[0, 0] = 1  # This marks the empty group.
    return indices.to(torch.uint8), slots < counts
