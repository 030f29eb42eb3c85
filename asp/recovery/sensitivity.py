"""`sensitivity`, which ranks a model's weights by the loss increase from pruning each one.

A *candidate* (`Candidate`) is a weight that might be pruned. `chosen` holds the candidates that
`prune_model` would prune. `magnitude(...).kept` is the boolean mask that keeps a candidate's n
largest entries in each group of m. MASK_1D means that the groups lie along the inputs only.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asp._progress import progress
from asp.calibration.batches import (
    Batch,
    Calibration,
    Padding,
    eval_mode,
    is_batch_first,
    read_batches,
)
from asp.calibration.fisher import GradientHook, backpropagate
from asp.calibration.interception import RunMatmul, WeightLookup
from asp.calibration.matmul_calls import WeightUse
from asp.evaluation.comparison import output_of
from asp.evaluation.divergence import divergence
from asp.graph.nested import tensors_in
from asp.layers.candidates import Candidate
from asp.layers.prunable import nothing_to_prune_message, select_candidates
from asp.masks.pattern import MASK_1D, NM, parse_nm
from asp.pruning.methods.magnitude import magnitude
from asp.state import offloaded
from asp.state.transaction import Transaction
from asp.state.weights import unwrap_unsharded

# An exact measurement takes one forward pass per weight. With more weights than this, all of their
# loss increases are estimated from gradients instead.
_MAX_MEASURED_WEIGHTS = 4
# An estimate is an average over random draws, one for each sample (item of a batch) in each
# backward pass. `_WANTED_DRAWS` of them give a noise of about 10%.
_WANTED_DRAWS, _MAX_PASSES_PER_BATCH = 512, 16


def sensitivity(
    model: nn.Module, calibration: Calibration, n: int = 2, m: int = 4
) -> dict[str, float]:
    """Return the loss increase from pruning each weight alone to n:m by magnitude, worst first.

    The loss is the divergence from the unpruned model: the KL divergence of `logits`, or the
    relative squared error of other outputs. With more than four weights, it is a second-order
    estimate from a few backward passes per batch. The model is not changed.

    >>> list(sensitivity(nn.Linear(8, 4), [torch.randn(16, 8)]))
    ['weight']
    """
    # Look inside wrappers such as DDP. The string completes the error message for a sharded model.
    model, pattern = unwrap_unsharded(model, "probed for sensitivity"), parse_nm(n, m, MASK_1D)
    batches = read_batches(model, calibration)
    with Transaction(model) as transaction:
        # Weights that accelerate has offloaded become real tensors until the rollback below.
        offloaded.memory_map_weights(model, transaction.on_failure)
        candidates, chosen = select_candidates(model, pattern, layers=None, example_inputs=None)
        if not chosen:
            raise ValueError(nothing_to_prune_message(model, candidates))
        increases = {}
        if len(chosen) > _MAX_MEASURED_WEIGHTS:
            increases = _estimate(model, batches, chosen, pattern)
        # A weight with no estimate, such as one in an einsum, is measured on part of the data.
        if rest := [candidate for candidate in chosen if candidate.weight.name not in increases]:
            count = math.ceil(len(batches) * min(1, _MAX_MEASURED_WEIGHTS / len(rest)))
            increases |= _measure(model, [batches[i] for i in range(count)], rest, pattern)
        transaction.roll_back()  # Weights that were offloaded go back to being offloaded.
    for name, increase in increases.items():
        if not math.isfinite(increase):
            raise ValueError(
                f"with {name!r} pruned, the outputs for the calibration batches hold NaN or inf. "
                "Check the batches, and the model's dtype."
            )
    return dict(sorted(increases.items(), key=lambda item: -item[1]))


def _pruned_copy(candidate: Candidate, kept: Tensor) -> Tensor:
    """Return a copy of the weight that is zero wherever the boolean mask `kept` is False."""
    return candidate.weight.tensor.detach().clone().masked_fill_(~kept, 0)


def _measure(
    model: nn.Module, batches: Sequence[Batch], chosen: Sequence[Candidate], pattern: NM
) -> dict[str, float]:
    """Return each weight's exact loss increase, by running the model with only that one pruned."""
    increases = {candidate.weight.name: 0.0 for candidate in chosen}
    with eval_mode(model):
        for batch in progress(batches, "Probing", "batch"):
            # `padding` leaves the batch's padding tokens out of the loss.
            target, padding = output_of(model, batch), Padding(model, batch)
            for candidate in chosen:
                pruned = _pruned_copy(candidate, magnitude(candidate, pattern, seed=0).kept)
                output = output_of(model, batch, [(candidate.weight, pruned)])
                loss = divergence(output, target, padding).item()
                increases[candidate.weight.name] += loss / len(batches)
    return increases


def _estimate(
    model: nn.Module, batches: Sequence[Batch], chosen: Sequence[Candidate], pattern: NM
) -> dict[str, float]:
    """Estimate each weight's loss increase as (g · d)², summed over the samples.

    d is the change that pruning the weight makes to its layer's outputs for one sample. g is the
    gradient at those outputs when `backpropagate` sends a random vector back through the model.
    That vector is scaled so that (g · d)² is the loss increase on average. Weights that got no
    gradient are left out, and the result is empty if the model fails in either direction.
    """
    masks = [magnitude(candidate, pattern, seed=0).kept for candidate in chosen]
    # `lookup` finds which of these weights a matmul's operand is a view of.
    lookup = WeightLookup([candidate.weight.tensor for candidate in chosen])
    increases: dict[int, float] = {}
    dots: dict[int, Tensor] = {}  # Each sample's g · d in this pass, summed over the weight's uses.

    def make_hook(index: int, use: WeightUse, output: Tensor, run: RunMatmul) -> GradientHook:
        """Compute d for one matmul with weight `index`, and return the hook that receives g."""

        def pruned(other: int) -> Tensor | None:
            return _pruned_copy(chosen[index], masks[index]) if other == index else None

        with torch.no_grad():
            # Run the same matmul again, with the pruned copy in place of the weight.
            change = tensors_in(run(lambda operand: lookup.substitute(operand, pruned)))[0] - output

        def add_dots(gradient: Tensor) -> None:
            by_sample = (gradient.float() * change).flatten().tensor_split(samples)
            dots[index] = torch.stack([terms.sum() for terms in by_sample]) + dots.get(index, 0)

        return add_dots

    def add_squares() -> None:
        """Add the squares of one backward pass's dot products to the estimates."""
        for index in list(dots):
            squares = float(dots.pop(index).square().sum())
            increases[index] = increases.get(index, 0) + squares / passes / len(batches)

    generator = torch.Generator().manual_seed(0)
    for batch in progress(batches, "Probing", "batch"):
        # The hooks above read `samples` and `passes`, which are set here for each batch.
        inputs = [tensor for tensor in tensors_in(batch) if tensor.dim() > 1]
        samples = max(1, len(inputs[0])) if inputs and is_batch_first(model) else 1
        passes = min(math.ceil(_WANTED_DRAWS / samples / len(batches)), _MAX_PASSES_PER_BATCH)
        # This makes `passes` backward passes, and calls `add_squares` after each.
        if not backpropagate(model, batch, lookup, make_hook, generator, passes, add_squares):
            return {}
    return {chosen[index].weight.name: increase for index, increase in sorted(increases.items())}
