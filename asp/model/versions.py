"""A cheap way to notice that a weight was written to.

Writes through `.data`, and fused optimizers, leave a tensor's version as it was. So on the CPU a
sample of its memory counts too. On an accelerator, reading one would stall every step.
"""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from asp import _native
from asp.distributed.sharding import is_sharded, local

SAMPLED_LINES = 16
_SAMPLED_ENTRIES = 251  # prime, so that the sample does not keep to a few columns

Stamp = tuple[int, int, Hashable]


def version_of(tensor: Tensor) -> int:
    try:
        return tensor._version  # type: ignore[return-value]
    except RuntimeError:  # made under inference_mode
        return -1


def readable_bytes(tensor: Tensor) -> int:
    """The tensor's size, or less if it repeats elements or its storage was released."""
    start = tensor.storage_offset() * tensor.element_size()
    return int(max(0, min(tensor.nbytes, tensor.untyped_storage().nbytes() - start)))


def stamp_of(weight: Tensor) -> Stamp:
    """Differs after any ordinary write."""
    if is_sharded(weight):  # a write may count on the whole or on the part
        version, address, part = stamp_of(local(weight))
        return version + version_of(weight), address, part
    address = weight.data_ptr()
    sample: Hashable
    if not _native.is_plain_cpu(weight):
        sample = None
    elif _native.extension is not None:
        sample = _native.extension.fingerprint(address, readable_bytes(weight), SAMPLED_LINES)
    else:
        entries = weight.detach().reshape(-1)
        sample = tuple(entries[:: len(entries) // _SAMPLED_ENTRIES | 1].tolist())
    return version_of(weight), address, sample
