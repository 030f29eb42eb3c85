"""Detects every write to a weight, including writes through `.data` that autograd does not count.

asp needs this to know when a weight's mask, or a compressed ("packed") copy of the weight for the
sparse kernels, is out of date.

The trick is to mark the weight's storage as copy-on-write, without keeping a copy. torch clears
this "write mark" at the next write. Whenever asp finds the mark cleared, it gives the storage a new
"epoch" number and marks it again. Reading through `data_ptr()` clears the mark too, which causes
needless work but never hides a write.

This file keeps its state in attributes of the storage object:
    asp_epoch: The current epoch.
    asp_was_marked: Whether the last attempt to set the mark succeeded.
    asp_is_foreign: Present if torch does not own the memory, so that it can never be marked.
    asp_not_file_backed: Present once `copy_out_of_mapped_file` has found nothing to copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asp import _native
from asp._compat.tensors import has_aliases, is_marked, mark, write_count
from asp.distributed.sharding import is_sharded, local_shard
from asp.state.aliases import may_be_exported

# A clause that `asp.summary` prints about a weight in a compiled model, if `is_unwatchable(weight)`
# is true. Its packed copy could be out of date at any time, so it is never reused.
REPACKED = (
    "packed anew for every call, as its memory is shared with NumPy, DLPack, a file or another "
    "process, whose writes asp cannot see"
)
_MEMORY_MAP = Path("/proc/self/maps")
_epochs = itertools.count(1)


def version_of(weight: Tensor) -> Hashable:
    """Return a value that changes after every write to the weight.

    If writes cannot be detected, every call returns a new value. On an accelerator the value is
    based on autograd's counter alone, unless the weight was passed to `watch`.
    """
    if not _native.is_plain_tensor(weight):
        # This is a sparse tensor or a subclass such as DTensor, whose storage may not hold its
        # values. So use `write_count`, autograd's version counter. A write to a DTensor may raise
        # the counter of the DTensor or that of its local shard.
        return write_count(weight), is_sharded(weight) and version_of(local_shard(weight))
    storage: Any = weight.untyped_storage()
    epoch = getattr(storage, "asp_epoch", None)
    if epoch is None and not weight.is_cpu:
        return write_count(weight), id(storage)
    if epoch is None or not is_marked(weight):
        epoch = storage.asp_epoch = next(_epochs)
        _mark(weight)
    return write_count(weight), epoch, weight.storage_offset()


def watch(weight: Tensor) -> None:
    """Make `version_of` detect all writes to the weight on any device, if its memory allows."""
    copy_out_of_mapped_file(weight)
    vars(weight.untyped_storage()).setdefault("asp_epoch", next(_epochs))


def is_unwatchable(weight: Tensor) -> bool:
    """Return whether the weight can be written to without asp noticing, as through NumPy."""
    storage = weight.untyped_storage()
    # `may_be_exported` is a slow check of whether NumPy or DLPack may hold the memory. Handing it
    # to them clears the mark, so a weight that is still marked needs no such check.
    return hasattr(storage, "asp_is_foreign") or (not is_marked(weight) and may_be_exported(weight))


def rearm_write_mark(weight: Tensor) -> None:
    """Set the write mark again without starting a new epoch.

    Use this after code that reads the weight through `data_ptr()`, so that the read does not count
    as a write. The caller must be sure that nothing wrote to the weight since the last
    `version_of`.
    """
    if not is_marked(weight) and getattr(weight.untyped_storage(), "asp_was_marked", False):
        mark(weight)


def copy_out_of_mapped_file(weight: Tensor) -> None:
    """Copy the weight into ordinary memory if it is a private memory mapping of a file.

    transformers leaves loaded weights in such mappings, which cannot take the write mark. Nobody
    else can write to a private mapping, so the copy is not observable.
    """
    if not _native.is_plain_cpu(weight):  # It is off the CPU, sparse, or a tensor subclass.
        return
    storage: Any = weight.untyped_storage()
    # A resizable storage is ordinary memory already. If another tensor shares the storage, a copy
    # would end that sharing.
    if storage.resizable() or hasattr(storage, "asp_not_file_backed") or has_aliases(weight):
        return
    if _is_private_mapping(storage.data_ptr()):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().clone()
    else:
        storage.asp_not_file_backed = True


def _mark(weight: Tensor) -> None:
    """Set the write mark if the weight's memory allows, and record the outcome on the storage."""
    storage: Any = weight.untyped_storage()
    storage.asp_was_marked = False
    if is_unwatchable(weight):
        return
    if mark(weight):
        storage.asp_was_marked = True
    else:
        storage.asp_is_foreign = True  # Do not try again, as each failure raises a slow exception.


def _is_private_mapping(address: int) -> bool:
    """Return whether `address` lies in a copy-on-write mapping of a file. Only Linux can tell."""
    lines = _MEMORY_MAP.read_bytes().splitlines() if _MEMORY_MAP.exists() else []
    for span, permissions, _, _, inode, *_ in map(bytes.split, lines):
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
