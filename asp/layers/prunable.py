"""Decides which candidate weights get pruned, and records why each of the others stays dense.

A "candidate" is a weight that the model uses in a matmul or a convolution. A candidate is "skipped"
(left dense) if the user excluded it or did not select it, or if it cannot have the pattern. Unless
the user selects layers, asp also applies its "default skips", such as output heads, and skips
"negligible" layers: heads with very few outputs, and frozen weights that hold a fixed formula.
"""

from __future__ import annotations

from torch import nn

from asp.graph.capture import ExampleInputs
from asp.layers.candidates import Candidate, find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.negligible import skip_negligible
from asp.layers.selection import Entries, Selector
from asp.layers.skips import TIED_TO_EMBEDDING, DefaultSkips, impossible_reason
from asp.masks.checks import require_finite, require_values
from asp.masks.pattern import Pattern
from asp.state.packed import refuse_packed

NOT_SELECTED = "not selected by layers="
_REASONS_SHOWN = 5  # How many skipped layers `nothing_to_prune_message` lists.
_HOW_TO_FIND_MORE = "Pass example_inputs so that asp can trace it, or use asp.add_supported_layer"


def mark_skipped(
    model: nn.Module,
    candidates: list[Candidate],
    pattern: Pattern,
    layers: Entries | None = None,
    include_negligible: bool = False,
) -> None:
    """Set each candidate's `skipped` to the reason why it stays dense, or to None.

    Args:
        model: The model that the candidates belong to.
        candidates: The result of `find_candidates`.
        pattern: The pattern to prune to.
        layers: The user's `layers=`. Only these are pruned, and no default skips apply to them.
        include_negligible: If true, tiny heads and fixed formulas are not skipped.
    """
    excluded, defaults = excluded_parameters(), DefaultSkips(model)
    weights = [candidate.weight for candidate in candidates]
    # This completes the error "selected layer ... holds no {expected}".
    expected = f"weight that asp can prune. {_HOW_TO_FIND_MORE}"
    selected = None if layers is None else Selector(model).select(layers, weights, expected)
    for candidate in candidates:
        weight, input_dim = candidate.weight, candidate.input_dim
        # `unprunable` is the reason if a weight can never be pruned, as when it is not a parameter.
        reason = candidate.unprunable or excluded.get(id(weight.tensor))
        if reason is None and selected is not None and weight not in selected:
            reason = NOT_SELECTED
        if reason is None and not nn.parameter.is_lazy(weight.tensor):
            # A weight cannot have the pattern if it is empty, is not a float, or (for n:m) has at
            # most n inputs.
            reason = impossible_reason(weight, input_dim, pattern)
            if reason is None and selected is None:
                reason = defaults.reason(weight, input_dim, pattern)
                reason = reason or (TIED_TO_EMBEDDING if candidate.is_embedding_table else None)
        candidate.skipped = reason
    if selected is None and not include_negligible:
        skip_negligible([candidate for candidate in candidates if candidate.skipped is None])


def select_candidates(
    model: nn.Module,
    pattern: Pattern,
    layers: Entries | None,
    example_inputs: ExampleInputs | None,
    include_negligible: bool = False,
) -> tuple[list[Candidate], list[Candidate]]:
    """Return all of the model's candidates, and those of them that are to be pruned.

    Raises a ValueError if a weight to prune is lazy, on the meta device or not finite. See
    `mark_skipped` for the arguments.
    """
    # This raises if `asp.pack` or `asp.quantize` has replaced any of the model's weights.
    refuse_packed(model, "pruned")
    candidates = find_candidates(model, example_inputs)
    mark_skipped(model, candidates, pattern, layers, include_negligible)
    chosen = [candidate for candidate in candidates if candidate.skipped is None]
    for weight in (candidate.weight for candidate in chosen):
        require_values(weight.tensor, repr(weight.name))
        require_finite(weight.tensor, repr(weight.name))
    return candidates, chosen


def nothing_to_prune_message(model: nn.Module, candidates: list[Candidate]) -> str:
    """Return the error message for a model in which no weight is left to prune."""
    opening = f"nothing to prune in {type(model).__name__}"
    if not candidates:
        problem = "it has no linear or convolution weight that asp knows"
        return f"{opening}: {problem}. {_HOW_TO_FIND_MORE}."
    # The layers that the user selected come first, because their reasons are the surprising ones.
    ordered = sorted(candidates, key=lambda candidate: candidate.skipped == NOT_SELECTED)
    reasons = [f"  {shown.weight.name}: {shown.skipped}" for shown in ordered[:_REASONS_SHOWN]]
    if len(candidates) > _REASONS_SHOWN:
        reasons.append(f"  and {len(candidates) - _REASONS_SHOWN} more")
    advice = "Choose layers with layers=, another pattern or method, or asp.reset_excluded_layers."
    return "\n".join([f"{opening}: every layer is skipped.", *reasons, advice])
