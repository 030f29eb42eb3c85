"""What each candidate weight holds now, read from the real tensors."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from asp._compat.dynamo import recompile_limit_hits
from asp._compat.pickles import pinned
from asp._compat.tensors import quantized_dtype
from asp._table import table
from asp.distributed import fsdp
from asp.distributed.sharding import is_sharded, whole
from asp.layers.candidates import Candidate, find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.prunable import mark_skipped
from asp.masks.checks import calculate_density, infer_pattern
from asp.masks.pattern import NM, Pattern
from asp.state import model_state, runs
from asp.state.packed import Packed
from asp.state.runs import DENSE, Run
from asp.state.weights import unwrap, weights_of

_LOST = "lost its pattern: call asp.apply_masks(model)"
_OTHERS_SHOWN = 4
_ACCOUNTED_FOR = (nn.Embedding, nn.utils.parametrize.ParametrizationList, Packed)


@pinned
@dataclass(frozen=True)
class _Layer:
    name: str
    shape: list[int]
    pattern: str
    algo: str | None
    density: float | None
    valid: bool
    masked: bool
    changed: float | None
    skipped: str | None
    fallback: str | None
    found_by: str
    kernel: str | None
    kernel_reason: str | None
    input_grad_kernel: str | None
    input_grad_reason: str | None
    weight_grad_kernel: str | None
    weight_grad_reason: str | None
    dtype: str | None = None  # pickles from before these fields lack them
    choice: str | None = None

    def cells(self) -> list[str]:
        notes = [
            None if self.valid or self.skipped else _LOST,
            self.skipped and f"skipped: {self.skipped}",
            self.choice,
            self.fallback and f"by magnitude: {self.fallback}",
            None if self.changed is None else f"{self.changed:.2%} changed at the last update",
            None if self.kernel_reason == self.skipped else self.kernel_reason,
            self.input_grad_kernel and f"input gradient: {self.input_grad_kernel}",
            self.weight_grad_kernel and f"weight gradient: {self.weight_grad_kernel}",
        ]
        return [
            self.name,
            "x".join(map(str, self.shape)),
            self.pattern + (" 2D" if self.algo and "2d" in self.algo else ""),
            "-" if self.density is None else f"{self.density:.1%}",
            "yes" if self.valid else "NO",
            self.found_by,
            self.kernel or "-",
            "; ".join(filter(None, notes)),
        ]


@pinned
class Summary:
    """One row for each candidate weight. Print it, or read it with `to_dict()`."""

    def __init__(self, layers: list[_Layer], others: list[str]) -> None:
        self._layers, self._others = layers, others

    def to_dict(self) -> dict[str, Any]:
        """`{"layers": [...]}`, in plain types that JSON can hold."""
        return {"layers": [dataclasses.asdict(layer) for layer in self._layers]}

    def __repr__(self) -> str:
        header = ["layer", "shape", "pattern", "density", "valid", "found by", "kernel", "note"]
        lines = table([header, *(layer.cells() for layer in self._layers)])

        known = [
            (math.prod(row.shape), row.density) for row in self._layers if row.density is not None
        ]
        density = sum(size * share for size, share in known) / max(
            1, sum(size for size, _ in known)
        )
        sparse = sum(layer.pattern != "dense" and layer.valid for layer in self._layers)
        lines.append(
            f"{sparse} of {len(self._layers)} weights are sparse; together {density:.1%} dense."
        )
        if self._others:
            more = len(self._others) - _OTHERS_SHOWN
            shown = ", ".join(map(repr, self._others[:_OTHERS_SHOWN]))
            shown += f" and {more} more" if more > 0 else ""
            lines.append(f"Not seen in a linear or convolution: {shown}.")
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """Report each candidate weight's pattern, density, validity and kernel. Changes nothing.

    >>> summary(nn.Linear(3, 8)).to_dict()["layers"][0]["skipped"]
    'its input dimension (3) is not divisible by 4'
    """
    model = unwrap(model)
    was_searched = any(model_state.finding_of(weight) for weight in weights_of(model))
    candidates = find_candidates(model, trace=not was_searched)
    mark_skipped(model, candidates, NM(2, 4))
    excluded = excluded_parameters()
    for candidate in candidates:
        finding = model_state.finding_of(candidate.weight)
        if finding is not None and candidate.unprunable is None:
            candidate.skipped = excluded.get(id(candidate.weight.tensor), finding.skipped)
            candidate.fallback, candidate.choice = finding.fallback, finding.choice
    return summarize(model, candidates)


def summarize(model: nn.Module, candidates: list[Candidate]) -> Summary:
    listed = {id(candidate.weight.tensor) for candidate in candidates}
    others = [
        weight.name
        for weight in weights_of(model)
        if id(weight.tensor) not in listed
        and not nn.parameter.is_lazy(weight.tensor)
        and sum(size > 1 for size in weight.tensor.shape) >= 2
        and not isinstance(weight.places[0].module, _ACCOUNTED_FOR)
    ]
    is_compiled = runs.has_run_compiled(model)
    return Summary([_describe(candidate, is_compiled) for candidate in candidates], others)


def _describe(candidate: Candidate, is_compiled: bool) -> _Layer:
    tensor, mask = candidate.weight.tensor, model_state.mask_of(candidate.weight)
    module, run = candidate.weight.places[0].module, None
    dtype: object = tensor.dtype
    if isinstance(module, Packed):
        tensor, dtype, run = module.contents()
    elif (foreign := quantized_dtype(tensor)) is not None:
        tensor, dtype, run = tensor.detach().dequantize(), foreign, Run(DENSE, runs.FOREIGN)
    is_lazy = nn.parameter.is_lazy(tensor)
    has_values = not is_lazy and not tensor.is_meta
    pattern: Pattern | None = None
    valid = True
    if mask is not None and has_values:
        tensor, mask = mask.gathered(tensor)
        valid = mask.kept.shape == tensor.shape and mask.follow(tensor)
        pattern = None if mask.is_dense else mask.pattern
    elif has_values:
        tensor = whole(tensor)
        pattern = infer_pattern(tensor, candidate.input_dim)
    is_in_use = run is not None or (mask is not None and candidate.unprunable is None)
    if is_sharded(candidate.weight.tensor) and pattern is not None:
        run = Run(DENSE, fsdp.GATHERED)
    parameter = candidate.weight.tensor
    run = run or runs.last_run(parameter)
    if run is None and mask is not None and is_compiled:
        run = _unseen_run(module, parameter)
    of_input = runs.last_run(parameter, runs.INPUT_GRADIENT)
    of_weight = runs.last_run(parameter, runs.WEIGHT_GRADIENT)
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
        input_grad_kernel=of_input and of_input.kernel,
        input_grad_reason=of_input and of_input.reason,
        weight_grad_kernel=of_weight and of_weight.kernel,
        weight_grad_reason=of_weight and of_weight.reason,
        dtype=str(dtype).removeprefix("torch."),
    )


def _unseen_run(module: nn.Module, weight: Tensor) -> Run:
    """For a masked weight of a compiled model that no graph has multiplied by."""
    if isinstance(module, nn.RNNBase):
        return Run(DENSE, "no sparse kernel for recurrent layers, which torch.compile skips")
    if weight.dim() == 3 and not isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
        return Run(DENSE, runs.STACKED_EXPERTS)
    reason = "in no compiled graph: it was not called, or torch.compile skipped the code around it"
    return Run(DENSE, f"{reason}; {runs.LIMIT}" if recompile_limit_hits() else reason)
