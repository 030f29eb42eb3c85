"""Noticing every write to a weight, also to one entry through `.data`.

A watched weight's storage is marked copy-on-write, and torch clears that mark at the next write.
Each time asp finds it cleared, the storage enters a new epoch. Code that reads through
`data_ptr()` clears it too, which errs on the safe side.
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
from asp.distributed.sharding import is_sharded, local
from asp.state.aliases import may_be_exported

REPACKED = (
    "packed anew for every call, as its memory is shared with NumPy, DLPack, a file or another "
    "process, whose writes asp cannot see"
)
_MEMORY_MAP = Path("/proc/self/maps")
_epochs = itertools.count(1)


def version_of(weight: Tensor) -> Hashable:
    """Differs after every write. Where writes cannot be seen, it differs every time.

    On an accelerator, only a weight that was passed to `watch` gets more than autograd's counter.
    """
    if not _native.has_memory(weight):  # a write to a shard may count on the whole or on the part
        return write_count(weight), is_sharded(weight) and version_of(local(weight))
    storage: Any = weight.untyped_storage()
    epoch = getattr(storage, "asp_epoch", None)
    if epoch is None and not weight.is_cpu:
        return write_count(weight), id(storage)
    if epoch is None or not is_marked(weight):
        epoch = storage.asp_epoch = next(_epochs)
        _mark(weight)
    return write_count(weight), epoch, weight.storage_offset()


def watch(weight: Tensor) -> None:
    """Make `version_of` exact for this weight, if its memory allows."""
    leave_file(weight)
    vars(weight.untyped_storage()).setdefault("asp_epoch", next(_epochs))


def is_unwatchable(weight: Tensor) -> bool:
    storage = weight.untyped_storage()
    # Exporting the memory clears the mark, so a marked weight has not been exported.
    return hasattr(storage, "asp_is_foreign") or (not is_marked(weight) and may_be_exported(weight))


def rearm_write_mark(weight: Tensor) -> None:
    """After code that is known only to have read the weight, since `version_of` was last taken."""
    if not is_marked(weight) and getattr(weight.untyped_storage(), "asp_was_marked", False):
        mark(weight)


def leave_file(weight: Tensor) -> None:
    """Copy a weight out of a private mapping of its checkpoint, where transformers leaves it.

    That memory cannot be marked. Nobody else can write to it, so the move changes nothing.
    """
    if not _native.is_plain_cpu(weight):
        return
    storage: Any = weight.untyped_storage()
    if storage.resizable() or hasattr(storage, "asp_stays") or has_aliases(weight):
        return
    if _is_private_mapping(storage.data_ptr()):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().clone()
    else:
        storage.asp_stays = True


def _mark(weight: Tensor) -> None:
    storage: Any = weight.untyped_storage()
    storage.asp_was_marked = False
    if is_unwatchable(weight):
        return
    if mark(weight):
        storage.asp_was_marked = True
    else:
        storage.asp_is_foreign = True  # trying again would cost an exception


def _is_private_mapping(address: int) -> bool:
    lines = _MEMORY_MAP.read_bytes().splitlines() if _MEMORY_MAP.exists() else []
    for span, permissions, _, _, inode, *_ in map(bytes.split, lines):
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
