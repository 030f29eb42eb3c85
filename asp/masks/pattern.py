"""The sparsity patterns that a mask can have, and the parsing of the arguments that choose one.

A *mask* marks the entries of a weight that pruning keeps. Pickled models refer to these classes by
their module path and field names, so neither may change.
"""

from __future__ import annotations

import enum
import numbers
from dataclasses import dataclass


class MaskAlgo(enum.Enum):
    """How an n:m mask is chosen. A 2D mask is also n:m when the weight is transposed.

    The "best" entries are those with the highest importance score, such as their magnitude.
    """

    MASK_1D = "mask_1d"  # Keeps the n best of every m entries in a row.
    # Keeps entries from best to worst while their row and column of the m×m tile have room.
    MASK_2D_GREEDY = "mask_2d_greedy"
    MASK_2D_BEST = "mask_2d_best"  # Takes the 2D mask with the highest total score in each tile.


MASK_1D = MaskAlgo.MASK_1D
MASK_2D_GREEDY = MaskAlgo.MASK_2D_GREEDY
MASK_2D_BEST = MaskAlgo.MASK_2D_BEST
# A `state_dict` stores an algorithm as its index here, so this order never changes.
STORED_ALGOS = (MASK_1D, MASK_2D_GREEDY, MASK_2D_BEST)


@dataclass(frozen=True)
class NM:
    """At most `n` of every `m` consecutive entries along the input dimension are kept."""

    n: int
    m: int
    algo: MaskAlgo = MASK_1D

    @property
    def is_2d(self) -> bool:
        return self.algo is not MASK_1D

    def __str__(self) -> str:
        return f"{self.n}:{self.m}"


@dataclass(frozen=True)
class Unstructured:
    """The fraction `sparsity` of the entries is pruned, at any positions."""

    sparsity: float

    def count_kept(self, entries: int) -> int:
        """Return how many entries to keep in a weight that has `entries` in total."""
        return entries - round(self.sparsity * entries)

    def __str__(self) -> str:
        return "unstructured"


Pattern = NM | Unstructured


def pattern_numbers(pattern: Pattern) -> tuple[int, int, int, float]:
    """Return (n, m, the algorithm's index in `STORED_ALGOS`, sparsity), for a `state_dict`.

    A number that does not apply to this kind of pattern is 0.
    """
    if isinstance(pattern, NM):
        return pattern.n, pattern.m, STORED_ALGOS.index(pattern.algo), 0.0
    return 0, 0, 0, pattern.sparsity


def parse_nm(n: int, m: int, algo: MaskAlgo | str) -> NM:
    """Check the user's arguments, and return the pattern. `algo` may be a `MaskAlgo`'s name."""
    for name, value in (("n", n), ("m", m)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {name}={value!r}. Try n=2, m=4.")
    if not 1 <= n < m:
        raise ValueError(
            f"n={n}, m={m} is not a sparsity pattern: n is the number kept of every m, "
            "so choose 1 <= n < m, such as n=2, m=4."
        )
    try:
        algo = MaskAlgo(algo.lower() if isinstance(algo, str) else algo)
    except ValueError:
        choices = ", ".join(repr(member.value) for member in MaskAlgo)
        raise ValueError(f"unknown mask algorithm {algo!r}. Choose one of {choices}.") from None
    return NM(int(n), int(m), algo)


def parse_sparsity(sparsity: float) -> Unstructured:
    """Check the user's fraction of entries to prune, and return it as a pattern."""
    if isinstance(sparsity, bool) or not isinstance(sparsity, numbers.Real):
        raise TypeError(f"sparsity must be a number such as 0.6, got {sparsity!r}.")
    if not 0 < float(sparsity) < 1:
        raise ValueError(
            f"sparsity={sparsity!r} is out of range: give the fraction to prune, "
            "above 0 and below 1, such as 0.6."
        )
    return Unstructured(float(sparsity))


def parse_pattern(n: int, m: int, algo: MaskAlgo | str, sparsity: float | None) -> Pattern:
    """Return an unstructured pattern if `sparsity` is given, and otherwise n:m."""
    structured = parse_nm(n, m, algo)
    if sparsity is None:
        return structured
    # 2:4 is the default of the public functions, so any other pattern was requested explicitly.
    if structured != NM(2, 4):
        raise ValueError(
            f"sparsity= prunes without structure, so it conflicts with n={n}, m={m}, "
            f"algo={structured.algo.name}. Give one or the other."
        )
    return parse_sparsity(sparsity)
