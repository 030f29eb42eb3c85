"""`asp.summary`: a table of a model's prunable weights, their sparsity and their kernels.

The figures are measured on the tensors as they are now, and not copied from earlier pruning calls.

A *candidate* is a weight that pruning would consider, whether or not it is then skipped (left
dense). A *finding* is what a pruning call recorded about a candidate. A `Run` is the name of the
kernel that ran a weight, and the reason for that choice. A *packed* layer is one that `asp.pack` or
`asp.quantize` has converted to a compressed format. A *mask* records which entries were pruned. A
weight has *lost its pattern* if its zeros no longer form the mask's pattern, such as 2:4.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from asp._compat.dynamo import recompile_limit_hits
from asp._compat.pickles import keep_pickle_path
from asp._compat.tensors import quantized_dtype
from asp._text import first_few, table
from asp.distributed import fsdp
from asp.distributed.sharding import gather_full, is_sharded
from asp.layers.candidates import Candidate, find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.prunable import mark_skipped
from asp.masks.checks import calculate_density, infer_pattern
from asp.masks.pattern import NM, Pattern
from asp.state import model_state, runs
from asp.state.packed import PackedLayerBase
from asp.state.runs import DENSE, Run
from asp.state.weights import unwrap, weights_of

_LOST_PATTERN = "lost its pattern: call asp.apply_masks(model)"
# Below the table, the summary lists the matrices that asp did not recognize as a layer's weight. It
# leaves out those of these modules. Embeddings are never pruned, and a parametrized or packed
# weight already has a row under its layer's name.
_ACCOUNTED_FOR = (nn.Embedding, nn.utils.parametrize.ParametrizationList, PackedLayerBase)


@keep_pickle_path
@dataclass(frozen=True)
class _Layer:
    """One row of the summary. The fields are also the keys of a row in `Summary.to_dict`."""

    name: str
    shape: list[int]
    pattern: str  # Such as "2:4", "unstructured" or "dense".
    algo: str | None  # How an n:m mask was chosen, such as "mask_1d". None for other patterns.
    density: float | None  # The fraction of non-zeros. None if the weight has no values.
    valid: bool  # False if the weight has a mask, but has lost that mask's pattern.
    masked: bool  # Whether asp holds a mask for the weight.
    changed: float | None  # The fraction of the mask that its last update in training flipped.
    skipped: str | None  # Why the weight is left dense.
    fallback: str | None  # Why it was pruned by magnitude instead of the requested method.
    # How asp recognized the weight: by its layer's type ("registry"), by tracing the model
    # ("graph"), or because it had a mask ("mask").
    found_by: str
    # The kernel that last ran the forward pass, and why. The next four fields say the same for the
    # two matmuls of the backward pass.
    kernel: str | None
    kernel_reason: str | None
    input_grad_kernel: str | None
    input_grad_reason: str | None
    weight_grad_kernel: str | None
    weight_grad_reason: str | None
    # The last two fields have defaults because older pickles lack them.
    dtype: str | None = None
    choice: str | None = None  # Why it got this pattern, if `prune_model` chose one per layer.

    def cells(self) -> list[str]:
        """Return the text of each column of the printed table."""
        notes = [
            None if self.valid or self.skipped else _LOST_PATTERN,
            self.skipped and f"skipped: {self.skipped}",
            self.choice,
            self.fallback and f"pruned by magnitude: {self.fallback}",
            None if self.changed is None else f"{self.changed:.2%} changed at the last update",
            None if self.kernel_reason == self.skipped else self.kernel_reason,
            self.input_grad_kernel and f"input gradient: {self.input_grad_kernel}",
            self.weight_grad_kernel and f"weight gradient: {self.weight_grad_kernel}",
        ]
        return [
            self.name,
            "x".join(map(str, self.shape)),
            # A "2D" pattern is n:m along both the rows and the columns.
            self.pattern + (" 2D" if self.algo and "2d" in self.algo else ""),
            "-" if self.density is None else f"{self.density:.1%}",
            "yes" if self.valid else "NO",
            self.found_by,
            self.kernel or "-",
            "; ".join(filter(None, notes)),
        ]


@keep_pickle_path
class Summary:
    """A report with one row for each prunable weight. Print it, or read it with `to_dict()`."""

    def __init__(self, layers: list[_Layer], others: list[str]) -> None:
        # `others` names the matrices that were not recognised as the weight of any layer.
        self._layers, self._others = layers, others

    def to_dict(self) -> dict[str, Any]:
        """Return `{"layers": [...]}`, with one dict of plain JSON types for each row."""
        return {"layers": [dataclasses.asdict(layer) for layer in self._layers]}

    def totals(self) -> str:
        """Return the line below the table, which says how much of the model is pruned."""
        count = len(self._layers)
        pruned = sum(layer.pattern != "dense" and layer.valid for layer in self._layers)
        text = f"Pruned {pruned} of {count} layers."
        measured = [layer for layer in self._layers if layer.density is not None]
        if entries := sum(math.prod(layer.shape) for layer in measured):
            nonzero = sum(math.prod(layer.shape) * (layer.density or 0) for layer in measured)
            whose = "their weights" if pruned == count else f"the weights in all {count}"
            text += f" {1 - nonzero / entries:.1%} of {whose} are zero."
        return text

    def __repr__(self) -> str:
        header = ["layer", "shape", "pattern", "density", "valid", "found by", "kernel", "note"]
        lines = [*table([header, *(layer.cells() for layer in self._layers)]), self.totals()]
        if self._others:
            names = first_few(self._others, count=4)
            lines.append(f"Not seen in a linear or convolution: {names}. asp does not prune these.")
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """Report each prunable weight's pattern and density, and the kernel that last ran it.

    The model is not changed. Print the result, or call its `to_dict()` or `totals()`.

    >>> summary(nn.Linear(3, 8)).to_dict()["layers"][0]["skipped"]
    'its input dimension (3) is not divisible by 4'
    """
    model = unwrap(model)
    # A pruning call records what it found and decided, so a pruned model need not be traced again.
    was_searched = any(model_state.finding_of(weight) for weight in weights_of(model))
    candidates = find_candidates(model, trace=not was_searched)
    # Work out which weights a default 2:4 pruning would skip. Findings override that below.
    mark_skipped(model, candidates, NM(2, 4))
    excluded = excluded_parameters()
    for candidate in candidates:
        finding = model_state.finding_of(candidate.weight)
        # `unprunable` is set if the weight is packed or is not a parameter, and gives that reason.
        if finding is not None and candidate.unprunable is None:
            candidate.skipped = excluded.get(id(candidate.weight.tensor), finding.skipped)
            candidate.fallback, candidate.choice = finding.fallback, finding.choice
    return summarize(model, candidates)


def summarize(model: nn.Module, candidates: list[Candidate]) -> Summary:
    """Build the summary from candidates that the caller has already found."""
    listed = {id(candidate.weight.tensor) for candidate in candidates}
    others = [
        weight.name
        for weight in weights_of(model)
        if id(weight.tensor) not in listed
        and not nn.parameter.is_lazy(weight.tensor)
        and sum(size > 1 for size in weight.tensor.shape) >= 2
        and not isinstance(weight.slots[0].module, _ACCOUNTED_FOR)
    ]
    is_compiled = runs.has_run_compiled(model)
    return Summary([_describe(candidate, is_compiled) for candidate in candidates], others)


def _describe(candidate: Candidate, is_compiled: bool) -> _Layer:
    """Build one row. `is_compiled` says whether any part of the model has run compiled."""
    tensor, mask = candidate.weight.tensor, model_state.mask_of(candidate.weight)
    # `slots[0].module` is the first module that holds the weight.
    module, run = candidate.weight.slots[0].module, None
    dtype: object = tensor.dtype
    if isinstance(module, PackedLayerBase):
        # This makes `tensor` the boolean mask of the packed weight, to measure the density on.
        tensor, dtype, run = module.contents()
    elif (foreign := quantized_dtype(tensor)) is not None:
        # Another library, such as torchao, has quantized the weight.
        tensor, dtype = tensor.detach().dequantize(), foreign
        run = Run(DENSE, runs.QUANTIZED_ELSEWHERE)
    is_lazy = nn.parameter.is_lazy(tensor)
    has_values = not is_lazy and not tensor.is_meta
    pattern: Pattern | None = None
    valid = True
    if mask is not None and has_values:
        tensor, mask = mask.gathered(tensor)  # Unshard both, if they are sharded.
        # `sync_with` adopts newly loaded sparse values, and is False if the pattern is lost.
        valid = mask.kept.shape == tensor.shape and mask.sync_with(tensor)
        pattern = None if mask.is_dense else mask.pattern
    elif has_values:
        tensor = gather_full(tensor)
        # Without a mask, judge by the zeros. The result is None if the weight looks dense.
        pattern = infer_pattern(tensor, candidate.input_dim)
    # A weight that is packed or masked has not been skipped, whatever the default rules say.
    is_in_use = run is not None or (mask is not None and candidate.unprunable is None)
    if is_sharded(candidate.weight.tensor) and pattern is not None:
        # A sharded weight runs dense, because FSDP gathers it anew for every pass.
        run = Run(DENSE, fsdp.GATHERED)
    parameter = candidate.weight.tensor
    run = run or runs.last_run(parameter)
    if run is None and mask is not None and is_compiled:
        run = _explain_missing_run(module, parameter)
    input_grad = runs.last_run(parameter, runs.INPUT_GRADIENT)
    weight_grad = runs.last_run(parameter, runs.WEIGHT_GRADIENT)
    return _Layer(
        name=candidate.weight.name,
        shape=[] if is_lazy else list(tensor.shape),
        pattern="dense" if pattern is None else str(pattern),
        algo=pattern.algo.value if isinstance(pattern, NM) else None,
        density=calculate_density(tensor) if has_values else None,
        valid=valid,
        masked=mask is not None,
        changed=None if mask is None or mask.changed is None else float(mask.changed),
        skipped=None if is_in_use else candidate.skipped,
        fallback=candidate.fallback,
        choice=candidate.choice,
        found_by=candidate.found_by,
        kernel=run and run.kernel,
        kernel_reason=run and run.reason,
        input_grad_kernel=input_grad and input_grad.kernel,
        input_grad_reason=input_grad and input_grad.reason,
        weight_grad_kernel=weight_grad and weight_grad.kernel,
        weight_grad_reason=weight_grad and weight_grad.reason,
        dtype=str(dtype).removeprefix("torch."),
    )


def _explain_missing_run(module: nn.Module, weight: Tensor) -> Run:
    """Say why no compiled graph has used this masked weight, although its model ran compiled."""
    if isinstance(module, nn.RNNBase):
        return Run(DENSE, "no sparse kernel for recurrent layers, which torch.compile skips")
    if weight.dim() == 3 and not isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
        # Any other 3D weight stacks the matrices of a mixture-of-experts layer.
        return Run(DENSE, runs.STACKED_EXPERTS)
    reason = "not compiled: the layer was not called, or torch.compile skipped the code around it"
    return Run(DENSE, f"{reason}; {runs.LIMIT_REACHED}" if recompile_limit_hits() else reason)
