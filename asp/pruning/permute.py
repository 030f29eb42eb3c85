"""`permute_channels`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asp import _native
from asp._progress import progress
from asp.calibration.batches import Batch, evaluating
from asp.calibration.outputs import floats_of
from asp.distributed import fsdp
from asp.graph.capture import ExampleInputs, recorded, split_inputs
from asp.layers.candidates import Candidate
from asp.layers.prunable import select
from asp.masks.pattern import MASK_1D, NM, parse_nm
from asp.permutation import search
from asp.permutation.axes import Axis
from asp.permutation.dependencies import Dependencies
from asp.permutation.folding import Folding
from asp.pruning.methods.wanda import scores_of
from asp.state import model_state
from asp.state.transaction import Transaction
from asp.state.weights import unwrap

_WORK_PER_ENTRY, _LEAST_WORK = 1500, 6e9
_TOLERANCE = 100  # times the rounding of the outputs' dtype, and at least:
_LEAST_TOLERANCE = 1e-3
_SHORTER = {"tf32": torch.float16, "bf16": torch.bfloat16}  # TF32 has float16's digits


def permute_channels(
    model: nn.Module, example_inputs: ExampleInputs, n: int = 2, m: int = 4
) -> None:
    """Reorder the model's inner channels in place, so that pruning to n:m keeps more magnitude.

    The outputs stay the same, and nothing is added at run time. Gradients and the state of live
    optimizers follow their weights. A call that raises changes nothing.

    Args:
        model: Any module.
        example_inputs: A tensor, tuple or mapping to trace it with, and to check the result on.
        n: The number kept of every `m`.
        m: The size of a group.

    >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    >>> before = model(x := torch.randn(8))
    >>> permute_channels(model, x)
    >>> torch.allclose(model(x), before, atol=1e-6)
    True
    """
    model, pattern = unwrap(model), parse_nm(n, m, MASK_1D)
    fsdp.refuse_sharded(model, "permuted")
    chosen = [each for each in select(model, pattern, None, example_inputs) if each.skipped is None]
    with Transaction(model) as change:
        permute(model, chosen, pattern, Batch(0, *split_inputs(example_inputs)), {}, change)


def permute(
    model: nn.Module,
    chosen: Sequence[Candidate],
    pattern: NM,
    batch: Batch,
    squares: Mapping[int, Tensor],
    change: Transaction,
) -> None:
    """`squares` weighs the inputs of the weights with those ids."""
    _native.require("search for a permutation")
    if pattern.m > search.LARGEST_GROUP:
        raise ValueError(f"permutation takes m up to {search.LARGEST_GROUP}, got m={pattern.m}.")
    with evaluating(model):
        dependencies = Dependencies(model, batch)
        for weight, mask in model_state.masked_weights(model):
            if not mask.is_dense:  # another order would break its pattern
                dependencies.axes.pin(dependencies.axes_of(weight.tensor))
        with torch.device("cpu"):
            orders = _search(dependencies, chosen, pattern, squares)
            folding = Folding(dependencies, orders)
        if not orders:
            warnings.warn(
                f"no channel of {type(model).__name__} was reordered: each is fixed by the model's "
                "inputs, outputs, masks or an op that asp does not know, or no order keeps more.",
                stacklevel=3,
            )
            return
        before = _outputs(model, batch)
        change.on_failure(folding.undo)
        folding.apply()
        _require_same(model, before, _outputs(model, batch))


def _search(
    dependencies: Dependencies,
    chosen: Sequence[Candidate],
    pattern: NM,
    squares: Mapping[int, Tensor],
) -> dict[Axis, Tensor]:
    axes, readers = dependencies.axes, dict[Axis, list[tuple[Candidate, int]]]()
    for candidate in chosen:
        for axis in dependencies.axes_of(candidate.weight.tensor)[candidate.input_dim :][:1]:
            runs = axes.runs(axis)
            for leaf, start in runs:
                if start % pattern.m or axes.size(leaf) % pattern.m:
                    axes.pin([leaf])  # its groups reach into its neighbours
                readers.setdefault(leaf, []).append((candidate, start))
            if any(axes.size(leaf) % pattern.m for leaf, _ in runs):
                axes.pin([axis])
    free = sorted(axes.free() & set(readers))
    orders = {}
    for leaf in progress(free, "Permuting", "axis"):
        parts = [_columns(each, start, axes.size(leaf), squares) for each, start in readers[leaf]]
        columns = torch.cat(parts, dim=1)
        del parts
        work = max(_WORK_PER_ENTRY * columns.numel(), _LEAST_WORK / len(free))
        if (order := search.best_order(columns, pattern.n, pattern.m, work)) is not None:
            orders[leaf] = order
    return orders


def _columns(candidate: Candidate, start: int, size: int, squares: Mapping[int, Tensor]) -> Tensor:
    weight, dim = candidate.weight.tensor, candidate.input_dim
    part = weight.detach().narrow(dim, start, size).movedim(dim, 0).reshape(size, -1).float().cpu()
    if id(weight) not in squares or not squares[id(weight)].any():
        return part.abs()
    own = squares[id(weight)].float().cpu()
    return scores_of(part.T, (own / own.mean())[start : start + size] + 1e-12).T


def _outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    return floats_of(recorded(model, *batch.fresh(model)).output)


def _rounding(output: Tensor) -> float:
    """float32 products may run in fewer bits, as a GPU's convolutions do by default."""
    backends: Any = torch.backends
    kinds = (backends.mkldnn.matmul, backends.mkldnn.conv)
    if not output.is_cpu:
        kinds = (backends.cuda.matmul, backends.cudnn.conv)
    used = (_SHORTER.get(each.fp32_precision, output.dtype) for each in kinds)
    return max(torch.finfo(each).eps for each in (output.dtype, *used))


def _require_same(model: nn.Module, before: list[Tensor], after: list[Tensor]) -> None:
    for old, new in zip(before, after, strict=True):
        tolerance = min(max(_TOLERANCE * _rounding(old), _LEAST_TOLERANCE), 0.1)
        old, new = (each.double().nan_to_num(0, 0, 0) for each in (old.cpu(), new.cpu()))
        if (error := (new - old).norm() / old.norm().clamp(min=1e-30)) > tolerance:
            raise RuntimeError(
                f"reordering changed an output of {type(model).__name__} by {error:.1%}, so it was "
                "undone. The model reads its weights in a way that its graph does not show."
            )
