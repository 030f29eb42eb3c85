"""Decide which candidates get pruned, and give the others their reason."""

from __future__ import annotations

from torch import nn

from asp.layers.exclusions import excluded_parameters
from asp.layers.selection import Entries, Selector, describe
from asp.layers.skips import TIED_TO_EMBEDDING, DefaultSkips, impossible
from asp.masks.pattern import Pattern
from asp.pruning.candidates import Candidate

NOT_SELECTED = "not selected by layers="


def mark_skipped(
    model: nn.Module, candidates: list[Candidate], pattern: Pattern, layers: Entries | None = None
) -> None:
    """Set `skipped` on every candidate that stays as it is."""
    excluded, defaults = excluded_parameters(), DefaultSkips(model)
    selected = None if layers is None else _selected(model, candidates, layers)
    for candidate in candidates:
        weight, input_dim = candidate.weight, candidate.input_dim
        reason = candidate.unprunable or excluded.get(id(weight.tensor))
        if reason is None and selected is not None and id(candidate) not in selected:
            reason = NOT_SELECTED
        if reason is None and not nn.parameter.is_lazy(weight.tensor):
            reason = impossible(weight, input_dim, pattern)
            if reason is None and selected is None:
                reason = defaults.reason(weight, input_dim, pattern)
                reason = reason or (TIED_TO_EMBEDDING if candidate.is_looked_up else None)
        candidate.skipped = reason


def _selected(model: nn.Module, candidates: list[Candidate], layers: Entries) -> set[int]:
    selector, selected = Selector(model), set()
    for entry in selector.parse(layers, "selected layer"):
        covered = {id(each) for each in candidates if selector.covers(entry, each.weight)}
        if not covered:
            raise ValueError(
                f"selected layer {describe(entry)} holds no weight that asp can prune. Pass "
                "example_inputs so that asp can trace it, or use asp.add_supported_layer."
            )
        selected |= covered
    return selected
