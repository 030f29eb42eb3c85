"""Progress bars, on terminals and in notebooks but not in logs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


def progress(items: Iterable[Item], doing: str, unit: str = "tensor") -> Iterable[Item]:
    return _bar(iterable=items, desc=doing, unit=unit)  # type: ignore[no-any-return]


def counter(total: int, doing: str, unit: str) -> Any:
    return _bar(total=total, desc=doing, unit=unit, unit_scale=total > 9999)


@contextlib.contextmanager
def stages(doing: str, names: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each stage begins. The clock runs on during a long one."""
    layout = "{desc}{postfix} ({n_fmt} of {total_fmt}) [{elapsed}]"
    bar, ended = _bar(total=len(names), desc=doing, bar_format=layout), threading.Event()

    def begin(name: str) -> None:
        bar.n = names.index(name) + 1
        bar.set_postfix_str(name)

    def tick() -> None:
        while not ended.wait(1):
            bar.refresh()

    (clock := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield begin
    finally:
        ended.set()
        clock.join()
        bar.close()


def _bar(**options: Any) -> Any:
    from tqdm.auto import tqdm  # in a notebook, importing it can warn

    return tqdm(**options, leave=False, disable=None)
