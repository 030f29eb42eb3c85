"""Progress bars, on terminals and in notebooks but not in logs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")


def progress(items: Iterable[Item], doing: str, unit: str = "tensor") -> Iterable[Item]:
    return _bar(iterable=items, desc=doing, unit=unit)  # type: ignore[no-any-return]


def counter(total: int, doing: str, unit: str) -> Any:
    return _bar(total=total, desc=doing, unit=unit)


def _bar(**options: Any) -> Any:
    from tqdm.auto import tqdm  # in a notebook, importing it can warn

    return tqdm(**options, leave=False, disable=None)
