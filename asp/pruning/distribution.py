"""Distributes a model's unstructured sparsity among its layers.

A *candidate* (`Candidate`) is a weight that might be pruned, and `chosen` lists those that the
current `asp.prune_model` call is to prune. A weight's *pattern* here is `Unstructured(sparsity)`,
where `sparsity` is the fraction of entries to prune.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from asp.distributed.sharding import gather_full
from asp.layers.candidates import Candidate
from asp.layers.selection import Entry, Selector, describe
from asp.masks.create import magnitudes
from asp.masks.matrix import row_chunks
from asp.masks.pattern import Unstructured, parse_sparsity
from asp.masks.unstructured import keep_highest

# One of `_NAMES`, or a mapping to a sparsity from each `Entry`: a layer name, a glob or a module
# type.
Distribution = str | Mapping[Entry, float]
_NAMES = ["uniform", "erk", "global"]


def check_distribution(distribution: Distribution, sparsity: float | None) -> None:
    """Raise if `distribution` is invalid, or needs a `sparsity` and has none."""
    if isinstance(distribution, Mapping):
        for layer_sparsity in distribution.values():
            if layer_sparsity != 0:
                parse_sparsity(layer_sparsity)  # It raises if the value is invalid.
    elif distribution not in _NAMES:
        raise ValueError(
            f"unknown distribution {distribution!r}. Choose one of {_NAMES}, or pass a mapping "
            "from layers to their sparsity."
        )
    elif distribution != "uniform" and sparsity is None:
        raise ValueError(
            f"distribution={distribution!r} applies to unstructured pruning, so it needs "
            "sparsity=. With n:m, every layer is equally sparse."
        )


def distribute(
    model: nn.Module, chosen: list[Candidate], distribution: Distribution, sparsity: float | None
) -> list[tuple[Candidate, Unstructured]]:
    """Pair each candidate with its pattern, for any distribution except "uniform".

    For "erk" and "global", `sparsity` applies to all chosen weights together. For a mapping, it is
    the default for layers that no key matches. A candidate that a mapping leaves dense is omitted.
    Its `skipped` field is set to that reason, which `asp.summary` shows.
    """
    if isinstance(distribution, Mapping):
        return _by_mapping(model, chosen, distribution, sparsity)
    assert sparsity is not None
    total = Unstructured(sparsity).count_kept(sum(c.weight.tensor.numel() for c in chosen))
    count_kept = _erk_counts if distribution == "erk" else _global_counts
    counts = list(zip(chosen, count_kept(chosen, total) if chosen else [], strict=True))
    if emptied := [candidate.weight.name for candidate, count in counts if not count]:
        warnings.warn(
            f"distribution={distribution!r} prunes all of {emptied[0]!r}, so nothing passes "
            "through that layer. Exclude it, or lower the sparsity.",
            stacklevel=3,
        )
    return [(c, Unstructured(1 - count / c.weight.tensor.numel())) for c, count in counts]


def _erk_counts(chosen: list[Candidate], total: int) -> list[int]:
    """Return how many of `total` weights each layer keeps, by Erdős–Rényi-kernel.

    A layer's share is proportional to the sum of its dimensions (Evci et al., 2020).
    """
    sizes = [candidate.weight.tensor.numel() for candidate in chosen]
    shares = [sum(candidate.weight.tensor.shape) for candidate in chosen]
    counts, shares_left = [0] * len(chosen), sum(shares)
    # The layers that end up densest go first. If a layer's share exceeds its size, the excess
    # passes to the later layers. Rounding errors pass on in the same way.
    for i in sorted(range(len(chosen)), key=lambda i: sizes[i] / shares[i]):
        counts[i] = min(sizes[i], round(total * shares[i] / shares_left))
        total, shares_left = total - counts[i], shares_left - shares[i]
    return counts


def _global_counts(chosen: list[Candidate], total: int) -> list[int]:
    """Return how many of the model's `total` largest magnitudes lie in each layer."""
    current, counts = 0, [0] * len(chosen)  # `current` is the layer of the latest chunk of scores.

    def score_chunks() -> Iterator[Tensor]:
        nonlocal current
        for index, candidate in enumerate(chosen):
            current, weight = index, gather_full(candidate.weight.tensor).detach()
            yield from map(Tensor.float, magnitudes(row_chunks(weight, candidate.input_dim)))

    # `keep_highest` scans all chunks several times to find the threshold. In its last scan it
    # yields each chunk's mask right after reading the chunk, so `current` is that chunk's layer.
    for kept in keep_highest(score_chunks, total):
        counts[current] += int(kept.count_nonzero())
    return counts


def _by_mapping(
    model: nn.Module, chosen: list[Candidate], mapping: Mapping[Entry, float], default: float | None
) -> list[tuple[Candidate, Unstructured]]:
    """Give each candidate the sparsity of the most specific key that matches it, or `default`."""
    selector, sparsities = Selector(model), [default] * len(chosen)
    matches = {
        entry: [i for i, candidate in enumerate(chosen) if selector.covers(entry, candidate.weight)]
        for entry in selector.parse(list(mapping), "the distribution's layer")
    }
    # The keys that match the fewest weights come last, and so override the others.
    for entry in sorted(matches, key=lambda entry: -len(matches[entry])):
        if not matches[entry] and mapping[entry]:
            raise ValueError(
                f"the distribution's layer {describe(entry)} holds no weight that this call "
                "prunes. asp.summary(model) shows why, and layers= overrides the default skips."
            )
        for i in matches[entry]:
            sparsities[i] = mapping[entry]
    for candidate, sparsity in zip(chosen, sparsities, strict=True):
        candidate.skipped = None if sparsity else "the distribution leaves it dense"
    return [(c, Unstructured(float(s))) for c, s in zip(chosen, sparsities, strict=True) if s]
