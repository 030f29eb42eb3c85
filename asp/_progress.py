"""Progress bars. They appear in terminals and notebooks, and never in redirected output."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str, unit: str = "tensor") -> Iterable[Item]:
    """Iterate over `items` with a progress bar. `unit` names one item, as in "5 batch/s"."""
    return _bar(iterable=items, desc=label, unit=unit)  # type: ignore[no-any-return]


@contextlib.contextmanager
def time_left(label: str, work: float) -> Iterator[Callable[[float], None]]:
    """Show the time left for `work`, in any unit. Yields a function to call with each part done."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, about {remaining} left"
    with _bar(total=work, desc=label, bar_format=layout, smoothing=0, miniters=0) as bar:
        yield lambda part: bar.update(min(part, work - bar.n))


@contextlib.contextmanager
def stages(label: str, names: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """Show which of the named stages is running, and the time elapsed.

    Yields a function that the caller calls with each stage's name as that stage begins. A thread
    redraws the line every second, so that the clock keeps running during a long stage.
    """
    layout = "{desc}{postfix} ({n_fmt} of {total_fmt}) [{elapsed}]"
    bar, ended = _bar(total=len(names), desc=label, bar_format=layout), threading.Event()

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
    from tqdm.auto import tqdm  # Imported late, because the import can warn in a notebook.

    # With `disable=None`, tqdm hides the bar unless its output is a terminal.
    return tqdm(**options, leave=False, disable=None)
