"""`prune_model` and `prepare`."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from asp.graph.capture import ExampleInputs
from asp.kernels.packed_layers import refuse_packed
from asp.layers import state
from asp.layers.mask import Mask
from asp.layers.selection import Entries
from asp.layers.weights import Weight, unwrap
from asp.masks.checks import require_finite
from asp.masks.pattern import MASK_1D, MaskAlgo, Pattern, Unstructured, parse_nm, parse_pattern
from asp.pruning.candidates import Candidate, find_candidates
from asp.pruning.choice import NOT_SELECTED, mark_skipped
from asp.pruning.distribution import Distribution, check_distribution, distribute
from asp.pruning.methods import METHODS, Method
from asp.pruning.summary import Summary, summarize

_REASONS_SHOWN = 5
_ANY_SPARSITY = 0.5


def prune_model(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    algo: MaskAlgo | str = MASK_1D,
    *,
    sparsity: float | None = None,
    distribution: Distribution = "uniform",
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
        distribution: How layers share `sparsity`: "uniform", "erk" (small layers stay denser),
            "global" (by magnitude), or a mapping from names or globs to each one's sparsity.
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
    check_distribution(distribution, sparsity)
    is_mapped = isinstance(distribution, Mapping)
    pattern = parse_pattern(
        n, m, algo, _ANY_SPARSITY if is_mapped and sparsity is None else sparsity
    )
    choose = _parse_method(method)
    if method == "from_zeros" and distribution != "uniform":
        raise ValueError('method="from_zeros" takes each layer as it is, and no distribution.')
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, got {seed!r}.")
    candidates = _select(model, pattern, layers, example_inputs)
    chosen = [candidate for candidate in candidates if candidate.skipped is None]
    patterns: Sequence[Pattern | None] = [pattern] * len(chosen)
    if distribution != "uniform":
        patterns = distribute(model, chosen, distribution, sparsity)
    masks = []
    for candidate, own in zip(chosen, patterns, strict=True):
        with torch.inference_mode(False):
            if own is None:
                candidate.skipped = "the distribution leaves it dense"
            elif (mask := choose(candidate, own, seed)) is not None:
                masks.append((candidate.weight, mask))
    return _commit(model, candidates, masks, with_mask)


def prepare(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    algo: MaskAlgo | str = MASK_1D,
    *,
    layers: Entries | None = None,
    example_inputs: ExampleInputs | None = None,
) -> Summary:
    """Select layers as `prune_model` does but change no weight, for `GMP` or `SRSTE` to prune.

    >>> layer = torch.nn.Linear(8, 4)
    >>> prepare(layer).to_dict()["layers"][0]["density"]
    1.0
    """
    model, target = unwrap(model), parse_nm(n, m, algo)
    candidates, masks = _select(model, target, layers, example_inputs), []
    for candidate in (each for each in candidates if each.skipped is None):
        weight, mask = candidate.weight, state.mask_of(candidate.weight)
        if mask is None or not mask.follow(weight.tensor):
            with torch.inference_mode(False):
                everything = torch.ones_like(weight.tensor, dtype=torch.bool)
            mask = Mask(everything, Unstructured(0.0), candidate.input_dim, weight.name)
        masks.append((weight, dataclasses.replace(mask, target=target)))
    return _commit(model, candidates, masks, with_mask=True)


def _select(
    model: nn.Module, pattern: Pattern, layers: Entries | None, example_inputs: ExampleInputs | None
) -> list[Candidate]:
    refuse_packed(model, "pruned")
    candidates = find_candidates(model, example_inputs)
    mark_skipped(model, candidates, pattern, layers)
    for candidate in candidates:
        if candidate.skipped is None:
            _require_values(candidate.weight)
    return candidates


def _commit(
    model: nn.Module, candidates: list[Candidate], masks: list[tuple[Weight, Mask]], with_mask: bool
) -> Summary:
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
