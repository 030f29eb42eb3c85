"""`prune_model`."""

from __future__ import annotations

import numbers

import torch
from torch import nn

from asp.graph.capture import ExampleInputs
from asp.kernels.packed_layers import refuse_packed
from asp.layers import state
from asp.layers.selection import Entries
from asp.layers.weights import Weight, unwrap
from asp.masks.checks import require_finite
from asp.masks.pattern import MASK_1D, MaskAlgo, parse_pattern
from asp.pruning.candidates import Candidate, find_candidates
from asp.pruning.choice import NOT_SELECTED, mark_skipped
from asp.pruning.methods import METHODS, Method
from asp.pruning.summary import Summary, summarize

_REASONS_SHOWN = 5


def prune_model(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    algo: MaskAlgo | str = MASK_1D,
    *,
    sparsity: float | None = None,
    method: str | None = None,
    layers: Entries | None = None,
    example_inputs: ExampleInputs | None = None,
    with_mask: bool = True,
    seed: int = 0,
) -> Summary:
    """Prune `model` in place, keeping `n` of every `m` weights along each layer's inputs.

    A call that raises leaves the model as it was.

    Args:
        model: Any module. Its classes, `Parameter` objects and `state_dict` keys stay the same.
        n: The number kept of every `m`.
        m: The size of a group.
        algo: A `MaskAlgo`, or its name in lower case.
        sparsity: Prune this fraction of each layer without structure, instead of n:m.
        method: "magnitude" (the default), "random", or "from_zeros" to adopt the zeros of a
            checkpoint that was pruned elsewhere.
        layers: Prune only these, written as for `set_excluded_layers`. It overrides the default
            skips but not exclusions, and other layers keep their masks.
        example_inputs: A tensor, tuple or mapping to capture the model's graph with, which finds
            weights in layers that asp does not know.
        with_mask: False only zeroes the weights, so that training fills them again.
        seed: For "random".

    Returns:
        The model's `summary`.

    >>> layer = torch.nn.Linear(8, 4)
    >>> prune_model(layer).to_dict()["layers"][0]["density"]
    0.5
    """
    model = unwrap(model)
    pattern, choose = parse_pattern(n, m, algo, sparsity), _parse_method(method)
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, got {seed!r}.")
    refuse_packed(model, "pruned")
    candidates = find_candidates(model, example_inputs)
    mark_skipped(model, candidates, pattern, layers)
    chosen = [candidate for candidate in candidates if candidate.skipped is None]
    for candidate in chosen:
        _require_values(candidate.weight)
    with torch.inference_mode(False):
        masks = [(each.weight, mask) for each in chosen if (mask := choose(each, pattern, seed))]
    if not masks:
        raise ValueError(_nothing_to_prune(model, candidates))

    for weight, mask in masks:
        mask.apply(weight.tensor)
        state.set_mask(weight, mask if with_mask else None)
    for candidate in candidates:
        earlier = state.finding_of(candidate.weight)
        if candidate.skipped == NOT_SELECTED and earlier is not None:
            candidate.skipped = earlier.skipped
        if (with_mask or earlier is not None) and candidate.unprunable is None:
            finding = state.Finding(candidate.input_dim, candidate.found_by, candidate.skipped)
            state.set_finding(candidate.weight, finding)
    return summarize(model, candidates)


def _parse_method(method: str | None) -> Method:
    name = "magnitude" if method is None else method
    if not isinstance(name, str) or name not in METHODS:
        raise ValueError(
            f"unknown method {method!r}. Choose one of {', '.join(map(repr, METHODS))}."
        )
    return METHODS[name]


def _require_values(weight: Weight) -> None:
    if nn.parameter.is_lazy(weight.tensor):
        raise ValueError(
            f"{weight.name!r} is an uninitialised lazy parameter. "
            "Run one forward pass before pruning."
        )
    if weight.tensor.is_meta:
        raise ValueError(
            f"{weight.name!r} is on the meta device and has no values. "
            "Load the model's weights before pruning."
        )
    require_finite(weight.tensor, repr(weight.name))


def _nothing_to_prune(model: nn.Module, candidates: list[Candidate]) -> str:
    opening = f"nothing to prune in {type(model).__name__}"
    if not candidates:
        return (
            f"{opening}: it has no linear or convolution weight that asp knows. Pass "
            "example_inputs so that asp can trace it, or use asp.add_supported_layer."
        )
    telling_first = sorted(candidates, key=lambda candidate: candidate.skipped == NOT_SELECTED)
    reasons = [f"  {each.weight.name}: {each.skipped}" for each in telling_first[:_REASONS_SHOWN]]
    if len(candidates) > _REASONS_SHOWN:
        reasons.append(f"  and {len(candidates) - _REASONS_SHOWN} more")
    remedy = "Choose layers with layers=, another pattern or method, or asp.reset_excluded_layers."
    return "\n".join([f"{opening}: every layer is skipped.", *reasons, remedy])
