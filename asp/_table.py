"""Formats rows of text as a table with aligned columns."""

from __future__ import annotations

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with the columns left-aligned.

    A cell that contains control characters is shown as its `repr`. Tensor names come from files,
    and could otherwise send escape sequences to the user's terminal.
    """
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
