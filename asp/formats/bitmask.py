"""How checkpoints store a sparse tensor: its kept (not pruned) values, and one bit for each entry.

Bit `i % 8` of byte `i // 8` of the bitmask is set if entry `i` of the flattened tensor is kept.
csrc/codec/bitmask.h has a diagram. `_native.extension` is asp's C++ extension. If it is not built,
it is None, and the same work is done in torch.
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
_ENTRIES_PER_CHUNK = 1 << 19


class Bitmask(Format):
    """Holds any shape, dtype and pattern. It is only for storage: no kernel multiplies by it."""

    name, tensor_names = "bitmask", ("values", "bitmask")

    def pack(self, dense: Tensor, bitmask: Tensor | None = None) -> PackedWeight:
        """Store the entries that `bitmask` marks, which are the non-zeros by default."""
        bitmask = of_nonzeros(dense) if bitmask is None else bitmask
        words = _as_integers(dense)
        kept_count = _checked_count(bitmask, len(words))
        if _native.extension is None:
            values = words[to_mask(bitmask, words.shape)]
        else:
            values = words.new_empty(kept_count)
            _native.extension.gather_marked(*_codec_arguments(words, bitmask, values))
        return PackedWeight(self.name, (values.view(dense.dtype), bitmask), tuple(dense.shape))

    def unpack(self, weight: PackedWeight) -> Tensor:
        self.check(weight)
        values, bitmask = weight.tensors
        dense = values.new_empty(tuple(weight.shape))
        words, kept_values = _as_integers(dense), _as_integers(values)
        if _native.extension is None:
            words.zero_().masked_scatter_(to_mask(bitmask, words.shape), kept_values)
        else:
            _native.extension.scatter_marked(*_codec_arguments(words, bitmask, kept_values))
        return dense

    def check(self, weight: PackedWeight) -> None:
        values, bitmask = weight.tensors
        if (kept := _checked_count(bitmask, math.prod(weight.shape))) != values.numel():
            raise ValueError(
                f"its bitmask keeps {kept} entries, but {values.numel()} values are stored"
            )


def of_nonzeros(dense: Tensor) -> Tensor:
    """Return the bitmask of the non-zeros of `dense`.

    Entries are tested as integers, because a CPU may treat a denormal float as zero.
    """
    is_float = dense.dtype in _DTYPES_WITH_NEGATIVE_ZERO
    # A float's sign bit is left out, so that -0.0 counts as zero. -1 stands for all bits.
    compared_bits = 2 ** (8 * dense.element_size() - 1) - 1 if is_float else -1
    words = _as_integers(dense)
    if _native.extension is None:
        return of_mask((words & compared_bits if is_float else words).bool())
    bitmask = words.new_empty(bytes_for(len(words)), dtype=torch.uint8)
    _native.extension.mark_nonzero(*_codec_arguments(words, bitmask), compared_bits)
    return bitmask


def of_mask(kept: Tensor) -> Tensor:
    """Convert a boolean tensor to a flat bitmask. `to_mask` is the inverse."""
    return torch.from_numpy(np.packbits(kept.cpu().numpy(), bitorder="little"))


def to_mask(bitmask: Tensor, shape: Sequence[int]) -> Tensor:
    """Convert a flat bitmask to a boolean tensor of this shape."""
    bits = np.unpackbits(bitmask.numpy(), count=math.prod(shape), bitorder="little")
    return torch.from_numpy(bits.view(bool)).view(tuple(shape))


def without_row_padding(rows: Tensor, columns: int) -> Tensor:
    """Flatten a bitmask in which each row starts on a new byte, as other libraries store it."""
    if columns % 8 == 0:
        return rows.flatten()
    bits = np.unpackbits(rows.numpy(), axis=-1, count=columns, bitorder="little")
    return of_mask(torch.from_numpy(bits))


def bytes_for(entries: int) -> int:
    """Return the size in bytes of a bitmask for this many entries."""
    return -(-entries // 8)


def count(bitmask: Tensor, entries: int) -> int:
    """Count the set bits among the first `entries`."""
    total = 0
    for start in range(0, entries, _ENTRIES_PER_CHUNK):  # Each unpacked bit takes a whole byte.
        mask = to_mask(bitmask[start // 8 :], [min(_ENTRIES_PER_CHUNK, entries - start)])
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


def _as_integers(tensor: Tensor) -> Tensor:
    """View the entries as flat integers of the same width (*words*), to copy any dtype alike."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, [1]).view(_INTEGER_DTYPES[tensor.element_size()])


def _codec_arguments(words: Tensor, *others: Tensor) -> tuple[int, ...]:
    """Return the arguments with which each of the C++ extension's bitmask functions begins."""
    addresses = (tensor.data_ptr() for tensor in (words, *others))
    return *addresses, len(words), words.element_size(), torch.get_num_threads()
