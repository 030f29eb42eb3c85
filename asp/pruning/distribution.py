"""Share a model's unstructured sparsity among its layers."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from asp.distributed.sharding import whole
from asp.layers.candidates import Candidate
from asp.layers.selection import Entry, Selector, describe
from asp.masks.matrix import row_chunks
from asp.masks.pattern import Unstructured, parse_sparsity
from asp.masks.scores import magnitudes
from asp.masks.unstructured import keep_highest

Distribution = str | Mapping[Entry, float]
_NAMES = ("uniform", "erk", "global")


def check_distribution(distribution: Distribution, sparsity: float | None) -> None:
    if isinstance(distribution, Mapping):
        for value in distribution.values():
            if value != 0:
                parse_sparsity(value)
    elif distribution not in _NAMES:
        raise ValueError(
            f"unknown distribution {distribution!r}. Choose one of {list(_NAMES)}, or map layers "
            "to their sparsity."
        )
    elif distribution != "uniform" and sparsity is None:
        raise ValueError(
            f"distribution={distribution!r} shares out an unstructured sparsity, so it needs "
            "sparsity=. With n:m every layer is equally sparse."
        )


def distribute(
    model: nn.Module, chosen: list[Candidate], distribution: Distribution, sparsity: float | None
) -> list[Unstructured | None]:
    """Each candidate's pattern; None where a mapping leaves it dense."""
    if isinstance(distribution, Mapping):
        return _by_mapping(model, chosen, distribution, sparsity)
    assert sparsity is not None
    sizes = [each.weight.tensor.numel() for each in chosen]
    total = Unstructured(sparsity).kept_of(sum(sizes))
    counts = (_erk if distribution == "erk" else _global)(chosen, total) if chosen else []
    if emptied := [
        each.weight.name for each, count in zip(chosen, counts, strict=True) if not count
    ]:
        warnings.warn(
            f"distribution={distribution!r} prunes all of {emptied[0]!r}, so nothing passes "
            "through that layer. Exclude it, or lower the sparsity.",
            stacklevel=4,
        )
    return [Unstructured(1 - count / size) for count, size in zip(counts, sizes, strict=True)]


def _erk(chosen: list[Candidate], total: int) -> list[int]:
    """Erdős–Rényi-kernel (Evci et al., 2020): a layer keeps in proportion to its sizes' sum."""
    sizes = [each.weight.tensor.numel() for each in chosen]
    shares = [sum(each.weight.tensor.shape) for each in chosen]
    counts, shares_left = [0] * len(chosen), sum(shares)
    # Those that fill up come first, and each passes what it cannot hold, and its rounding, on.
    for at in sorted(range(len(chosen)), key=lambda at: sizes[at] / shares[at]):
        counts[at] = min(sizes[at], round(total * shares[at] / shares_left))
        total, shares_left = total - counts[at], shares_left - shares[at]
    return counts


def _global(chosen: list[Candidate], total: int) -> list[int]:
    """How many of the model's largest magnitudes lie in each layer."""
    owner = 0  # of the latest chunk

    def scores() -> Iterator[Tensor]:
        nonlocal owner
        for at, each in enumerate(chosen):
            owner, weight = at, whole(each.weight.tensor).detach()
            yield from (chunk.float() for chunk in magnitudes(row_chunks(weight, each.input_dim)))

    counts = [0] * len(chosen)
    for kept in keep_highest(scores, total):
        counts[owner] += int(kept.count_nonzero())
    return counts


def _by_mapping(
    model: nn.Module, chosen: list[Candidate], mapping: Mapping[Entry, float], rest: float | None
) -> list[Unstructured | None]:
    selector = Selector(model)
    covered = {
        entry: {at for at, each in enumerate(chosen) if selector.covers(entry, each.weight)}
        for entry in selector.parse(list(mapping), "the distribution's layer")
    }
    sparsities = [rest] * len(chosen)
    for entry in sorted(covered, key=lambda entry: -len(covered[entry])):  # the narrowest wins
        if not covered[entry] and mapping[entry]:
            raise ValueError(
                f"the distribution's layer {describe(entry)} holds no weight that this call "
                "prunes. See asp.summary(model) for the reason, and layers= to override it."
            )
        for at in covered[entry]:
            sparsities[at] = mapping[entry]
    return [Unstructured(float(each)) if each else None for each in sparsities]
