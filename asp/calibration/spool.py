"""Stores a stream of batches so that it can be read many times, in bounded memory."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from asp._native import is_plain_tensor
from asp.graph.nested import copy_nested, tensors_in

Item = TypeVar("Item")
_MAX_BYTES_IN_MEMORY = 256 << 20


class Spool(Sequence[Item]):
    """A list that keeps its first items in memory and the rest in a temporary file.

    Every item's tensors are copied, for two reasons. A data loader may refill the same tensors for
    its next batch. And pickling a slice would write the whole tensor that it was cut from.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._in_memory: list[Item] = []
        self._file_offsets: list[int] = []
        total_bytes = 0
        for item in items:
            # Only "plain" tensors count: those that are strided and not of a subclass.
            total_bytes += sum(t.nbytes for t in filter(is_plain_tensor, tensors_in(item)))
            if total_bytes <= _MAX_BYTES_IN_MEMORY:
                self._in_memory.append(copy_nested(item))
                continue
            if not self._file_offsets:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file_offsets.append(self._file.tell())
            pickle.dump(copy_nested(item, torch.device("cpu")), self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._in_memory) + len(self._file_offsets)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]  # This resolves a negative index, or raises IndexError.
        if index < len(self._in_memory):
            return self._in_memory[index]
        self._file.seek(self._file_offsets[index - len(self._in_memory)])
        return pickle.load(self._file)
