"""Progress bars, on terminals and in notebooks but not in logs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def progress(items: Iterable[Item], doing: str, unit: str = "tensor") -> Iterable[Item]:
    from tqdm.auto import tqdm  # in a notebook, importing it can warn

    return tqdm(items, desc=doing, unit=unit, leave=False, disable=None)  # type: ignore[no-any-return]
