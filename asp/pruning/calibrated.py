"""Prune layer after layer by what the calibration data feeds each."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asp._progress import counter
from asp.calibration import algebra, layer_by_layer
from asp.calibration.batches import Batch
from asp.calibration.uses import Use
from asp.masks.checks import calculate_density, holds
from asp.masks.create import choose_mask
from asp.masks.matrix import to_matrix, write_matrix
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.model.candidates import Candidate
from asp.model.mask import Mask
from asp.pruning.method import Solver
from asp.pruning.methods import admm, wanda
from asp.pruning.methods.magnitude import magnitude
from asp.pruning.scored_masks import by_mask_fn

_DAMPINGS = (0.01, 0.1, 1.0)  # of the Hessian's mean diagonal; the later ones if it is singular
_UNREACHED = "no calibration batch reached it in a linear or convolution"


@dataclass
class _Job:
    candidate: Candidate
    pattern: Pattern
    original: Tensor | None = None  # on the CPU, from its first change until all have succeeded
    kept: Tensor | None = None
    solved: Tensor | None = None  # the entries that have their mask; None once all do

    @property
    def weight(self) -> Tensor:
        return self.candidate.weight.tensor.data


def prune_calibrated(
    model: nn.Module,
    plan: Sequence[tuple[Candidate, Pattern]],
    batches: Sequence[Batch],
    method: Solver,
) -> list[Mask]:
    """Changes the weights, unless it raises. Sets `fallback` on the candidates that needed one."""
    jobs = [_Job(*each) for each in plan]
    try:
        with (
            layer_by_layer.stops(model, batches, [job.weight for job in jobs]) as stops,
            counter(len(jobs), f"Pruning by {method.name}", "layer") as bar,
        ):
            for number, parts in stops:
                bar.update(jobs[number].kept is None)
                with algebra.exact(jobs[number].weight.device):
                    for uses in parts:
                        _solve_part(jobs[number], uses, method)
                        uses.clear()  # they hold the layer's inputs
        masks = [_finish(job) for job in jobs]
        if fallen := [job.candidate for job in jobs if job.candidate.fallback]:
            more = f" So are {len(fallen) - 1} more; see the summary." if len(fallen) > 1 else ""
            warnings.warn(
                f"{fallen[0].weight.name!r} is pruned by magnitude, wholly or in part: "
                f"{fallen[0].fallback}.{more}",
                stacklevel=3,
            )
    except BaseException:
        for job in jobs:
            if job.original is not None:
                job.weight.copy_(job.original)
        raise
    return masks


def input_squares(
    model: nn.Module, candidates: Sequence[Candidate], batches: Sequence[Batch]
) -> dict[int, Tensor]:
    """The mean square of each input channel, by the weight's `id`, where it is used whole."""
    squares, weights = {}, [each.weight.tensor for each in candidates]
    with layer_by_layer.stops(model, batches, weights) as stops:
        for number, (uses, *others) in stops:
            view = uses[0].views[0]
            if not others and view.numel() == weights[number].numel():
                total = _moments(candidates[number], uses, 1, is_full=False)
                if total is not None:
                    squares[id(weights[number])] = total.view(-1, view.shape[-1]).mean(dim=0)
    return squares


def _moments(candidate: Candidate, uses: list[Use], m: int, is_full: bool) -> Tensor | None:
    dtype = torch.promote_types(candidate.weight.tensor.dtype, torch.float32)
    rows = itertools.chain.from_iterable(use.inputs(m) for use in uses)
    moments = algebra.second_moments(rows, dtype, is_full)
    if moments is None:
        return None
    squares = moments.diagonal() if is_full else moments
    if not squares.isfinite().all():
        raise ValueError(
            f"the calibration data gives {candidate.weight.name!r} NaN, inf or overflowing inputs, "
            "so nothing was pruned. Check the batches, and the model's dtype."
        )
    return moments.div_(squares.max()) if squares.any() else moments


def _solve_part(job: _Job, uses: list[Use], method: Solver) -> None:
    weight, pattern, candidate = job.weight, job.pattern, job.candidate
    views = list(_fitting(job, uses[0].views))
    m = pattern.m if isinstance(pattern, NM) else 1
    moments = _moments(candidate, uses, m, is_full=method.changes_weights) if views else None
    if moments is None:
        return
    if not moments.any():
        candidate.fallback = "all its calibration inputs are zero"
        return
    for view in views:
        solution = _solution(job, to_matrix(view, m).to(moments.dtype), moments, method)
        if solution is None:
            candidate.fallback = f"{method.name} found no finite solution, even with more damping"
            continue
        if job.kept is None:
            job.original = weight.to("cpu", copy=True)
            job.kept = torch.ones_like(weight, dtype=torch.bool)
            job.solved = torch.zeros_like(job.kept)
        assert job.solved is not None
        write_matrix(view.data, solution[0])
        write_matrix(_same_view(job.kept, weight, view), solution[1])
        _same_view(job.solved, weight, view).fill_(True)
    if job.solved is not None and job.solved.all():
        job.solved = None


def _fitting(job: _Job, views: Sequence[Tensor]) -> Iterator[Tensor]:
    """The views whose groups and tiles are the weight's own."""
    weight, pattern, dim = job.weight, job.pattern, job.candidate.input_dim
    if torch.empty_like(weight, device="meta").stride() != weight.stride():
        return  # it has gaps, so its mask is laid out differently
    for view in views:
        is_whole = view.numel() == weight.numel()
        m = pattern.m if isinstance(pattern, NM) else 1
        runs_along = view.stride(-1) == weight.stride(dim) or weight.shape[dim] == 1
        has_whole_groups = view.shape[-1] == weight.shape[dim] or view.shape[-1] % m == 0
        splits_tiles = isinstance(pattern, NM) and pattern.is_2d and len(view) % m and not is_whole
        if view.shape[-1] == 1 and not is_whole:
            job.candidate.fallback = "it is depthwise"
        elif not runs_along or not has_whole_groups or splits_tiles:
            job.candidate.fallback = (
                "the model multiplies by parts of it that cut across its groups"
            )
        elif job.kept is None or (
            job.solved is not None and not _same_view(job.solved, weight, view).any()
        ):
            yield view


def _solution(
    job: _Job, matrix: Tensor, moments: Tensor, method: Solver
) -> tuple[Tensor, Tensor] | None:
    for damping in _DAMPINGS:
        try:
            if job.candidate.mask_fn is not None and isinstance(job.pattern, NM):
                squares = moments.diagonal() if method.changes_weights else moments
                kept = by_mask_fn(job.candidate, job.pattern, wanda.scores_of(matrix, squares))
                values = (
                    admm.refit(matrix, moments, kept, damping) if method.changes_weights else matrix
                )
            else:
                values, kept = method.solve(matrix, moments, job.pattern, damping)
        except algebra.Singular:
            continue
        values = values.masked_fill(~kept, 0).to(job.weight.dtype)
        if values.isfinite().all():
            return values, kept
    return None


def _same_view(tensor: Tensor, weight: Tensor, view: Tensor) -> Tensor:
    return tensor.as_strided(
        view.shape, view.stride(), view.storage_offset() - weight.storage_offset()
    )


def _finish(job: _Job) -> Mask:
    candidate, pattern, dim = job.candidate, job.pattern, job.candidate.input_dim
    if job.kept is None or job.solved is not None:
        candidate.fallback = candidate.fallback or _UNREACHED
    if job.kept is None:
        return magnitude(candidate, pattern, seed=0)
    if job.solved is not None and isinstance(pattern, NM):
        job.kept = torch.where(job.solved, job.kept, choose_mask(job.weight, pattern, dim))
    elif job.solved is not None:
        job.kept[~job.solved] = choose_mask(job.weight[~job.solved][None], pattern, 1)[0]
    if isinstance(pattern, Unstructured) and not holds(job.kept, pattern, dim):
        pattern = Unstructured(1 - calculate_density(job.kept))  # each part rounded its own count
    elif not holds(job.kept, pattern, dim):
        raise ValueError(
            f"the model multiplies by parts of {candidate.weight.name!r} that cut across its "
            f"{pattern} groups. Exclude it, or prune it by magnitude."
        )
    return Mask(job.kept, pattern, dim, candidate.weight.name)
