"""The checkpoint format: a tensor's kept values, and a bitmask with one bit for each entry.

csrc/codec/bitmask.h has a diagram. Without the C++ extension, the same work is done in torch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asp import _native
from asp.formats.format import Format, PackedWeight

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES_WITH_NEGATIVE_ZERO = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ENTRIES_AT_ONCE = 1 << 19


class Bitmask(Format):
    """Holds any shape, dtype and pattern. It is only for storage: no kernel multiplies by it."""

    name, tensor_names = "bitmask", ("values", "bitmask")

    def pack(self, dense: Tensor, bitmask: Tensor | None = None) -> PackedWeight:
        """Store the entries that `bitmask` marks, which are the non-zeros by default."""
        bitmask = of_nonzeros(dense) if bitmask is None else bitmask
        words = _words(dense)
        kept = _checked_count(bitmask, len(words))
        if _native.extension is None:
            values = words[to_mask(bitmask, words.shape)]
        else:
            values = words.new_empty(kept)
            _native.extension.gather_marked(*_codec_arguments(words, bitmask, values))
        return PackedWeight(self.name, (values.view(dense.dtype), bitmask), tuple(dense.shape))

    def unpack(self, weight: PackedWeight) -> Tensor:
        self.check(weight)
        values, bitmask = weight.tensors
        dense = values.new_empty(tuple(weight.shape))
        words, kept = _words(dense), _words(values)
        if _native.extension is None:
            words.zero_().masked_scatter_(to_mask(bitmask, words.shape), kept)
        else:
            _native.extension.scatter_marked(*_codec_arguments(words, bitmask, kept))
        return dense

    def check(self, weight: PackedWeight) -> None:
        values, bitmask = weight.tensors
        if (kept := _checked_count(bitmask, math.prod(weight.shape))) != values.numel():
            raise ValueError(
                f"its bitmask keeps {kept} entries, but {values.numel()} values are stored"
            )


def of_nonzeros(dense: Tensor) -> Tensor:
    """Mark the non-zeros. Bit patterns are compared, because a CPU may flush denormals to zero."""
    is_float = dense.dtype in _DTYPES_WITH_NEGATIVE_ZERO
    significant = 2 ** (8 * dense.element_size() - 1) - 1 if is_float else -1
    words = _words(dense)
    if _native.extension is None:
        return of_mask((words & significant if is_float else words).bool())
    bitmask = words.new_empty(bytes_for(len(words)), dtype=torch.uint8)
    _native.extension.mark_nonzero(*_codec_arguments(words, bitmask), significant)
    return bitmask


def of_mask(kept: Tensor) -> Tensor:
    """Convert a boolean tensor to a flat bitmask. `to_mask` is the inverse."""
    return torch.from_numpy(np.packbits(kept.cpu().numpy(), bitorder="little"))


def to_mask(bitmask: Tensor, shape: Sequence[int]) -> Tensor:
    bits = np.unpackbits(bitmask.numpy(), count=math.prod(shape), bitorder="little")
    return torch.from_numpy(bits.view(bool)).view(tuple(shape))


def without_row_padding(rows: Tensor, columns: int) -> Tensor:
    """Convert another writer's bitmask, in which each row starts on a new byte, to a flat one."""
    if columns % 8 == 0:
        return rows.flatten()
    bits = np.unpackbits(rows.numpy(), axis=-1, count=columns, bitorder="little")
    return of_mask(torch.from_numpy(bits))


def bytes_for(entries: int) -> int:
    return -(-entries // 8)


def count(bitmask: Tensor, entries: int) -> int:
    """Count the set bits among the first `entries`."""
    total = 0
    for start in range(0, entries, _ENTRIES_AT_ONCE):  # Each unpacked bit takes a whole byte.
        mask = to_mask(bitmask[start // 8 :], [min(_ENTRIES_AT_ONCE, entries - start)])
        total += int(np.count_nonzero(mask.numpy()))
    return total


def _checked_count(bitmask: Tensor, entries: int) -> int:
    """Like `count`, but raise unless the bitmask has the dtype and the size for `entries`."""
    is_bytes = bitmask.dtype == torch.uint8 and bitmask.is_cpu and bitmask.is_contiguous()
    if not is_bytes or bitmask.shape != (bytes_for(entries),):
        raise ValueError(
            f"its shape declares {entries} entries, but its bitmask is "
            f"{bitmask.dtype} {list(bitmask.shape)}"
        )
    return count(bitmask, entries)


def _words(tensor: Tensor) -> Tensor:
    """View the entries as flat integers of the same width, so that any dtype can be copied."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, [1]).view(_INTEGER_DTYPES[tensor.element_size()])


def _codec_arguments(words: Tensor, *others: Tensor) -> tuple[int, ...]:
    """Return the arguments with which each function of the C++ codec begins."""
    addresses = (tensor.data_ptr() for tensor in (words, *others))
    return *addresses, len(words), words.element_size(), torch.get_num_threads()
