"""`permute_channels`, which reorders a model's channels so that N:M pruning loses less.

An *axis* is a set of tensor dimensions that must be reordered together, such as one layer's outputs
and the next layer's inputs. A *pinned* axis must keep its order, and any other is *free*.
`asp.permutation` finds the axes, searches for orders and applies them. This file decides what to
search, and checks the result.

A *candidate* (`Candidate`) is a weight that might be pruned, and `chosen` lists those that are to
be pruned. A *score* is the importance of one weight entry. It is the entry's magnitude or, with
calibration data, its Wanda score: the magnitude times the norm of the entry's input.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asp import _native
from asp._progress import progress
from asp.calibration.batches import Batch, eval_mode
from asp.calibration.layer_by_layer import CollectionOptions, layer_groups
from asp.calibration.outputs import float_tensors_of
from asp.graph.capture import ExampleInputs, record_forward_pass, split_inputs
from asp.layers.candidates import Candidate
from asp.layers.prunable import select_candidates
from asp.masks.pattern import MASK_1D, NM, parse_nm
from asp.permutation import search
from asp.permutation.axes import Axis
from asp.permutation.dependencies import Dependencies
from asp.permutation.reordering import Reordering
from asp.pruning.calibrated import checked_hessian
from asp.pruning.methods.wanda import scores_of
from asp.state import model_state
from asp.state.transaction import Transaction
from asp.state.weights import unwrap_unsharded

# The search's budget, in scores read: `_WORK_PER_ENTRY` for each weight entry, and at least
# `_MIN_WORK` for the whole model.
_WORK_PER_ENTRY, _MIN_WORK = 1500, 6e9
# Reordering may change an output by `_TOLERANCE_IN_EPS` machine epsilons, relative to its norm.
# That tolerance is clamped between the other two values.
_TOLERANCE_IN_EPS, _MIN_TOLERANCE, _MAX_TOLERANCE = 100, 1e-3, 0.1
# For each `fp32_precision` setting of torch, a dtype with as many mantissa bits.
_SAME_PRECISION = {"tf32": torch.float16, "bf16": torch.bfloat16}


def permute_channels(
    model: nn.Module, example_inputs: ExampleInputs, n: int = 2, m: int = 4
) -> None:
    """Reorder the model's inner channels in place, so that pruning to n:m keeps more magnitude.

    The model's outputs stay the same, and nothing is added at run time. Gradients, and the state of
    existing optimizers, are reordered with their weights. A call that raises changes nothing.

    Args:
        model: Any module.
        example_inputs: A tensor, tuple or mapping to trace the model with and check the result on.
        n: The number of weights to keep in each group.
        m: The size of a group.

    >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    >>> before = model(x := torch.randn(8))
    >>> permute_channels(model, x)
    >>> torch.allclose(model(x), before, atol=1e-6)
    True
    """
    # Look inside wrappers such as DDP. For a sharded model, the error says it cannot be "permuted".
    # MASK_1D is the usual n:m pattern, whose groups run along the input dimension only.
    model, pattern = unwrap_unsharded(model, "permuted"), parse_nm(n, m, MASK_1D)
    # `layers=None` does not limit the choice to named layers.
    _, chosen = select_candidates(model, pattern, layers=None, example_inputs=example_inputs)
    with Transaction(model) as transaction:
        # The empty list is the calibration batches, so the scores are magnitudes.
        permute_for_pruning(model, chosen, pattern, example_inputs, [], transaction)


def permute_for_pruning(
    model: nn.Module,
    chosen: Sequence[Candidate],
    pattern: NM,
    example_inputs: ExampleInputs | None,
    batches: Sequence[Batch],
    transaction: Transaction,
) -> None:
    """Reorder the chosen weights' input channels, and everything that must move with them.

    With calibration `batches`, the order maximises the kept Wanda scores instead of magnitudes, and
    the first batch is traced if `example_inputs` is None. `transaction` is the caller's undo log:
    if its `with` block raises, the old order is restored.
    """
    _native.require("search for a permutation")  # Raises if the C++ extension is missing.
    if pattern.m > search.MAX_GROUP_SIZE:
        raise ValueError(f"permutation takes m up to {search.MAX_GROUP_SIZE}, got m={pattern.m}.")
    uses_first_batch = example_inputs is None and len(batches) > 0
    example = batches[0] if uses_first_batch else Batch(0, *split_inputs(example_inputs))
    squares = _input_squares(model, chosen, batches) if batches else {}
    with eval_mode(model):
        # Trace one forward pass, to find the axis of each dimension of the model's tensors.
        dependencies = Dependencies(model, example)
        for weight, mask in model_state.masked_weights(model):
            # A mask `is_dense` if it prunes nothing. Reordering would break any other's pattern.
            if not mask.is_dense:
                dependencies.axes.pin(dependencies.axes_of(weight.tensor))
        with torch.device("cpu"):
            orders = _best_orders(dependencies, chosen, pattern, squares)
            reordering = Reordering(dependencies, orders)
        if not orders:
            warnings.warn(
                f"no channel of {type(model).__name__} was reordered. Either no order is better, "
                "or its inputs, outputs, masks or ops that asp does not know fix every channel.",
                stacklevel=3,
            )
            return
        before = _outputs(model, example)
        transaction.on_failure(reordering.undo)
        reordering.apply()
        _check_outputs_unchanged(model, before, _outputs(model, example))


def _input_squares(
    model: nn.Module, chosen: Sequence[Candidate], batches: Sequence[Batch]
) -> dict[int, Tensor]:
    """Return the sum of squares of each weight's input channels, keyed by the weight's `id`.

    A weight that the model multiplies in slices, such as a stack of experts, is left out.
    """
    squares, weights = {}, [candidate.weight.tensor for candidate in chosen]
    # `views` are the views of weight `i` that one matmul multiplies by. Accept only whole weights.
    options = CollectionOptions(accepts=lambda i, views: views[0].numel() == weights[i].numel())
    with layer_groups(model, batches, weights, options) as groups:
        # A layer group holds the weights that have the same inputs X, as (index, views) in `parts`.
        # `checked_hessian` gives the diagonal of XᵀX, or None if no token reached these weights.
        for group in groups:
            diagonal = checked_hessian(group, chosen[group.parts[0][0]].weight.name)
            if diagonal is not None and diagonal.any():
                for i, (view, *_) in group.parts:  # A convolution's kernel positions are averaged.
                    squares[id(weights[i])] = diagonal.view(-1, view.shape[-1]).mean(dim=0)
    return squares


def _best_orders(
    graph: Dependencies, chosen: Sequence[Candidate], pattern: NM, squares: Mapping[int, Tensor]
) -> dict[Axis, Tensor]:
    """Return a better order for each axis that is free to move and that a chosen weight reads."""
    # `readers` maps each axis to the weights whose input channels include it. Each weight comes
    # with the input channel at which the axis starts.
    axes, readers = graph.axes, dict[Axis, list[tuple[Candidate, int]]]()
    for candidate in chosen:
        # This loop runs once for the axis of the weight's input dimension, or not at all if the
        # graph does not use the weight.
        for input_axis in graph.axes_of(candidate.weight.tensor)[candidate.input_dim :][:1]:
            # The inputs consist of several axes if they are a concatenation.
            for axis, start in axes.segments(input_axis):
                readers.setdefault(axis, []).append((candidate, start))
                if axes.size(axis) % pattern.m:  # A group of m would span two axes.
                    axes.pin([axis, input_axis])
                elif start % pattern.m:
                    axes.pin([axis])
    # Only leaves get an order: the axes that are not composed of other axes.
    free, orders = sorted(axes.free_leaves() & set(readers)), {}
    for axis in progress(free, "Permuting", "axis"):
        size = axes.size(axis)
        scores = torch.cat([_scores(c, start, size, squares) for c, start in readers[axis]], dim=1)
        work = max(_WORK_PER_ENTRY * scores.numel(), _MIN_WORK / len(free))
        if (order := search.best_order(scores, pattern.n, pattern.m, work)) is not None:
            orders[axis] = order
    return orders


def _scores(candidate: Candidate, start: int, size: int, squares: Mapping[int, Tensor]) -> Tensor:
    """Return the weight's scores for `size` input channels from `start`, one row per channel.

    They are Wanda scores if `squares`, the result of `_input_squares`, covers the weight.
    """
    weight, dim = candidate.weight.tensor, candidate.input_dim
    rows = weight.detach().narrow(dim, start, size).movedim(dim, 0).reshape(size, -1).float().cpu()
    if id(weight) not in squares or not squares[id(weight)].any():
        return rows.abs()
    diagonal = squares[id(weight)].float().cpu()  # It is normalised, so that layers count equally.
    return scores_of(rows.T, (diagonal / diagonal.mean())[start : start + size] + 1e-12).T


def _outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    """Return the model's floating-point outputs for the batch.

    The pass runs on a clone of the model and rewinds the random number generators, so two calls
    differ only if the weights do.
    """
    _, _, output = record_forward_pass(model, *batch.copy_arguments(model))
    return float_tensors_of(output)


def _epsilon(output: Tensor) -> float:
    """Return the output's machine epsilon, or TF32's or bfloat16's if matmuls run in those."""
    backends: Any = torch.backends
    settings = (backends.mkldnn.matmul, backends.mkldnn.conv)
    if not output.is_cpu:
        settings = (backends.cuda.matmul, backends.cudnn.conv)
    dtypes = (_SAME_PRECISION.get(setting.fp32_precision, output.dtype) for setting in settings)
    return max(torch.finfo(dtype).eps for dtype in (output.dtype, *dtypes))


def _check_outputs_unchanged(model: nn.Module, before: list[Tensor], after: list[Tensor]) -> None:
    """Raise if reordering has changed any output by more than rounding explains."""
    for old, new in zip(before, after, strict=True):
        tolerance = min(max(_TOLERANCE_IN_EPS * _epsilon(old), _MIN_TOLERANCE), _MAX_TOLERANCE)
        old, new = (output.cpu().double().nan_to_num(0, 0, 0) for output in (old, new))
        if (error := (new - old).norm() / old.norm().clamp(min=1e-30)) > tolerance:
            raise RuntimeError(
                f"reordering changed an output of {type(model).__name__} by {error:.1%}, so it was "
                "undone. The model reads its weights in a way that its graph does not show."
            )
