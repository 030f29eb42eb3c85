"""Formats text for users: tables, and the parts that many messages share."""

from __future__ import annotations

import difflib
from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with the columns left-aligned.

    A cell that contains control characters is shown as its `repr`. Tensor names come from files,
    and could otherwise send escape sequences to the user's terminal.
    """
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def first_few(names: Sequence[str], count: int = 3) -> str:
    """List the first `count` names in quotes and count the rest, as in "'a', 'b' and 5 more"."""
    shown = ", ".join(map(repr, names[:count]))
    return f"{shown} and {len(names) - count} more" if len(names) > count else shown


def did_you_mean(word: str, choices: Sequence[str], count: int = 3, cutoff: float = 0.6) -> str:
    """Return " Did you mean 'a' or 'b'?", with up to `count` choices that are nearest to `word`.

    The leading space lets the caller append the result to a sentence. The result is empty if no
    choice reaches the similarity `cutoff`, which is between 0 and 1.
    """
    nearest = difflib.get_close_matches(word, choices, count, cutoff)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def first_line(error: object) -> str:
    """Return the first line of another library's error message, to quote in one of asp's."""
    return str(error).strip().partition("\n")[0]
