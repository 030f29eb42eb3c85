"""`sensitivity`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asp._progress import progress
from asp.calibration import fisher
from asp.calibration.batches import (
    Batch,
    Calibration,
    Padding,
    evaluating,
    is_batch_first,
    read_batches,
)
from asp.calibration.interception import Multiply, WeightIndex
from asp.calibration.matmul_calls import Use
from asp.distributed import fsdp
from asp.evaluation.comparison import output_of
from asp.evaluation.divergence import divergence
from asp.graph.nested import tensors_in
from asp.layers.candidates import Candidate
from asp.layers.prunable import nothing_to_prune, select
from asp.masks.pattern import MASK_1D, NM, parse_nm
from asp.pruning.methods.magnitude import magnitude
from asp.state import offloaded
from asp.state.transaction import Transaction
from asp.state.weights import holding, unwrap

_MOST_MEASURED = 4  # layers
_DRAWS, _MOST_DIRECTIONS = 512, 16  # samples times directions, for noise of about a tenth


def sensitivity(
    model: nn.Module, calibration: Calibration, n: int = 2, m: int = 4
) -> dict[str, float]:
    """The harm of pruning each weight alone to n:m by magnitude, worst first. Changes nothing.

    The harm is the KL divergence of `logits`, or the relative squared error of other outputs. With
    more than four weights it is an estimate, to second order, from a few backward passes a batch.

    >>> list(sensitivity(nn.Linear(8, 4), [torch.randn(16, 8)]))
    ['weight']
    """
    model, pattern = unwrap(model), parse_nm(n, m, MASK_1D)
    fsdp.refuse_sharded(model, "probed for sensitivity")
    batches = read_batches(model, calibration)
    with Transaction(model) as change:
        offloaded.map_weights(model, change.on_failure)
        harms = _harms(model, batches, pattern)
        change.undo()
    for name, harm in harms.items():
        if not math.isfinite(harm):
            raise ValueError(
                f"with {name!r} pruned, the outputs for the calibration batches hold NaN or inf. "
                "Check the batches, and the model's dtype."
            )
    return dict(sorted(harms.items(), key=lambda each: -each[1]))


def _harms(model: nn.Module, batches: Sequence[Batch], pattern: NM) -> dict[str, float]:
    candidates = select(model, pattern, None, None)
    chosen = [each for each in candidates if each.skipped is None]
    if not chosen:
        raise ValueError(nothing_to_prune(model, candidates))
    harms = _estimated(model, batches, chosen, pattern) if len(chosen) > _MOST_MEASURED else {}
    # What has no estimate, such as a weight in an einsum, gets a share of the data.
    if left := [each for each in chosen if each.weight.name not in harms]:
        count = math.ceil(len(batches) * min(1, _MOST_MEASURED / len(left)))
        harms |= _measured(model, [batches[at] for at in range(count)], left, pattern)
    return harms


def _pruned(candidate: Candidate, kept: Tensor) -> Tensor:
    weight = candidate.weight.tensor.detach()
    return weight.clone().masked_fill_(~kept, 0)


def _measured(
    model: nn.Module, batches: Sequence[Batch], chosen: Sequence[Candidate], pattern: NM
) -> dict[str, float]:
    harms = {each.weight.name: 0.0 for each in chosen}
    with evaluating(model):
        for batch in progress(batches, "Probing", "batch"):
            target, padding = output_of(model, batch), Padding(model, batch.args, batch.kwargs)
            for candidate in chosen:
                values = _pruned(candidate, magnitude(candidate, pattern, seed=0).kept)
                with holding([(candidate.weight, values)]):
                    harm = divergence(output_of(model, batch), target, padding).item()
                harms[candidate.weight.name] += harm / len(batches)
    return harms


def _estimated(
    model: nn.Module, batches: Sequence[Batch], chosen: Sequence[Candidate], pattern: NM
) -> dict[str, float]:
    """The square of each sample's gradient times the change in a layer's outputs."""
    masks = [magnitude(each, pattern, seed=0).kept for each in chosen]
    index = WeightIndex([each.weight.tensor for each in chosen])
    harms: dict[int, float] = {}
    slopes: dict[int, Any] = {}  # by sample, summed over the weight's uses

    def visit(number: int, use: Use, y: Tensor, multiply: Multiply) -> Callable[[Tensor], None]:
        def values_of(at: int) -> Tensor | None:
            return _pruned(chosen[at], masks[at]) if at == number else None

        with torch.no_grad():
            change = tensors_in(multiply(lambda each: index.replaced(each, values_of)))[0] - y

        def add(gradient: Tensor) -> None:
            products = (gradient.float() * change).flatten()
            parts = products.tensor_split(samples)
            slopes[number] = torch.stack([each.sum() for each in parts]) + slopes.get(number, 0)

        return add

    def add_squares() -> None:
        while slopes:
            number, own = slopes.popitem()
            share = float(own.square().sum()) / directions / len(batches)
            harms[number] = harms.get(number, 0) + share

    draws = torch.Generator().manual_seed(0)
    for batch in progress(batches, "Probing", "batch"):
        inputs = [each for each in tensors_in((batch.args, batch.kwargs)) if each.dim() > 1]
        samples = max(1, len(inputs[0])) if inputs and is_batch_first(model) else 1
        directions = min(math.ceil(_DRAWS / samples / len(batches)), _MOST_DIRECTIONS)
        if not fisher.backward(model, batch, index, visit, draws, directions, add_squares):
            return {}
    return {chosen[number].weight.name: harm for number, harm in sorted(harms.items())}
