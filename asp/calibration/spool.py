"""A list that keeps its first items in memory, and the others in a temporary file."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

Item = TypeVar("Item")
_MOST_BYTES = 256 << 20


class Spool(Sequence[Item]):
    def __init__(self, items: Iterable[Item], size: Callable[[Item], int]) -> None:
        self._held: list[Item] = []
        self._starts: list[int] = []
        self._file: Any = None
        total = 0
        for item in items:
            total += size(item)
            if total <= _MOST_BYTES:
                self._held.append(item)
                continue
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._starts.append(self._file.tell())
            _Pickler(self._file, pickle.HIGHEST_PROTOCOL).dump(item)

    def __len__(self) -> int:
        return len(self._held) + len(self._starts)

    def __getitem__(self, at: Any) -> Any:
        if (at := range(len(self))[at]) < len(self._held):
            return self._held[at]
        self._file.seek(self._starts[at - len(self._held)])
        return pickle.load(self._file)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A slice would bring its whole storage along."""
        if type(value) is not Tensor:
            return NotImplemented
        return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class Selection(Sequence[Item]):
    """Some of another sequence's items, which stay where they are."""

    def __init__(self, items: Sequence[Item], places: Sequence[int]) -> None:
        self._items, self._places = items, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: Any) -> Any:
        return self._items[self._places[at]]
