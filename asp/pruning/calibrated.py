"""Prune layer after layer by what the calibration data feeds each."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from asp._progress import counter
from asp.calibration import algebra, layer_by_layer
from asp.calibration.batches import Batch, memory_advice
from asp.calibration.fisher import OutputFactor, output_factors
from asp.calibration.interception import same_view
from asp.calibration.layer_by_layer import LayerGroup, Reading
from asp.evaluation.holdout import FEWEST_TO_SPARE, set_aside
from asp.layers.candidates import Candidate
from asp.masks.checks import calculate_density, holds
from asp.masks.create import choose_mask
from asp.masks.matrix import to_matrix, write_matrix
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.pruning.method import Solver, entries_in_use
from asp.pruning.methods import admm, wanda
from asp.pruning.methods.magnitude import magnitude
from asp.pruning.scored_masks import by_mask_fn
from asp.state.mask import Mask
from asp.state.offloaded import stored_like
from asp.state.transaction import Transaction, overwrite

Plan = Sequence[tuple[Candidate, Pattern]]
_DAMPINGS = (0.01, 0.1, 1.0)  # of the Hessian's diagonal; the later ones if it is singular
# Times inputs / tokens. Without it, a fit to the dense model learns these tokens' noise.
_SAMPLING_DAMPING, _MOST_SAMPLING_DAMPING = 2, 0.5
_UNREACHED = "no calibration batch reached it in a linear or convolution"
ADVICE = (
    "Use smaller or fewer batches or shorter sequences, or method='wanda', which needs no matrix "
    "of a layer's inputs squared."
)


@dataclass
class Job:
    candidate: Candidate
    pattern: Pattern
    factor: OutputFactor = field(default_factory=OutputFactor)
    original: Tensor | None = None  # on the CPU, from its first change until all have succeeded
    kept: Tensor | None = None
    solved: Tensor | None = None  # the entries that have their mask; None once all do
    multiplies: int = 0  # on the calibration data
    harm: float | None = None  # its share of the divergence, up to a factor; None if not asked
    tokens_short: tuple[int, int] | None = None  # those that it saw, and its width

    @property
    def weight(self) -> Tensor:
        return self.candidate.weight.tensor.data

    @property
    def group_size(self) -> int:
        return self.pattern.m if isinstance(self.pattern, NM) else 1


def prune_calibrated(
    model: nn.Module,
    plan: Plan,
    batches: Sequence[Batch],
    method: Solver,
    change: Transaction,
    stacklevel: int = 4,
) -> list[Mask]:
    """Changes the weights. Sets `fallback` on the candidates that needed one."""
    jobs = [Job(*each) for each in plan]
    if method.fits_dense_model and len(batches) >= FEWEST_TO_SPARE:
        batches = set_aside(batches)[0]
    with memory_advice(ADVICE):
        if method.fits_dense_model and any(job.weight.dim() == 2 for job in jobs):
            factors = output_factors(model, batches, [job.weight for job in jobs])
            jobs = [Job(*each, factor) for each, factor in zip(plan, factors, strict=True)]
        change.on_failure(lambda: undo(jobs))
        masks = solve(model, jobs, batches, method)
        warn_of_shortfalls(jobs, stacklevel)
    return masks


def solve(
    model: nn.Module, jobs: Sequence[Job], batches: Sequence[Batch], method: Solver
) -> list[Mask]:
    """The caller calls `undo` if it raises."""
    reading = Reading(
        group_size=lambda number: jobs[number].group_size,
        takes=lambda number, views: next(_fitting(jobs[number], views), None) is not None,
        is_full=method.changes_weights,
        is_paired=method.fits_dense_model,
        original=lambda number: jobs[number].original,
    )
    weights = [job.weight for job in jobs]
    with (
        layer_by_layer.stops(model, batches, weights, reading) as stops,
        counter(sum(map(torch.numel, weights)), f"Pruning by {method.name}", "weights") as bar,
    ):
        for stop in stops:
            with algebra.exact(weights[stop.parts[0][0]].device):
                _solve_stop(jobs, stop, method)
            bar.update(sum(view.numel() for _, views in stop.parts for view in views))
            del stop
    return [_finish(job) for job in jobs]


def undo(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.original is not None:
            overwrite(job.weight, job.original)


def warn_of_shortfalls(jobs: Sequence[Job], level: int = 4) -> None:
    """`level` is that of `prune_model`'s caller."""
    if fallen := [job.candidate for job in jobs if job.candidate.fallback]:
        more = f" So are {len(fallen) - 1} more; see the summary." if len(fallen) > 1 else ""
        warnings.warn(
            f"{fallen[0].weight.name!r} is pruned by magnitude, wholly or in part: "
            f"{fallen[0].fallback}.{more}",
            stacklevel=level,
        )
    if short := [
        (*job.tokens_short, job.candidate.weight.name) for job in jobs if job.tokens_short
    ]:
        tokens, width, name = min(short, key=lambda each: each[0] / each[1])
        warnings.warn(
            f"calibration gave {name!r} only {tokens} tokens, and its {width} inputs need at least "
            f"{width}. The model may fit these batches alone: give it several times that.",
            stacklevel=level,
        )


def input_squares(
    model: nn.Module, candidates: Sequence[Candidate], batches: Sequence[Batch]
) -> dict[int, Tensor]:
    """The mean square of each input channel, by the weight's `id`, where it is used whole."""
    squares, weights = {}, [each.weight.tensor for each in candidates]
    reading = Reading(takes=lambda number, views: views[0].numel() == weights[number].numel())
    with layer_by_layer.stops(model, batches, weights, reading) as stops:
        for stop in stops:
            total = _checked_squares(candidates[stop.parts[0][0]], stop)
            for number, (view, *_) in stop.parts if total is not None and total.any() else ():
                assert total is not None
                squares[id(weights[number])] = total.view(-1, view.shape[-1]).mean(dim=0)
    return squares


def _checked_squares(candidate: Candidate, stop: LayerGroup) -> Tensor | None:
    if not stop.moments.are_finite():
        raise ValueError(
            f"the calibration data gives {candidate.weight.name!r} NaN, inf or overflowing inputs, "
            "so nothing was pruned. Check the batches, and the model's dtype."
        )
    return stop.moments.squares()


def _solve_stop(jobs: Sequence[Job], stop: LayerGroup, method: Solver) -> None:
    moments, tokens = _checked_squares(jobs[stop.parts[0][0]].candidate, stop), stop.moments.count
    if moments is None:
        return
    parts = [(jobs[at], view) for at, views in stop.parts for view in _fitting(jobs[at], views)]
    drifts = [stop.moments.drift(_matrix(job, view, moments)) for job, view in parts]
    stop.moments.forget_gaps()
    scale = float((moments.diagonal() if moments.dim() == 2 else moments).max())
    moments /= scale or 1
    for (job, view), drift in zip(parts, drifts, strict=True):
        job.multiplies += tokens * view.numel()
        if not scale:
            job.candidate.fallback = "all its calibration inputs are zero"
            continue
        if method.changes_weights and tokens < len(moments) and view.numel() == job.weight.numel():
            job.tokens_short = tokens, len(moments)
        matrix, drift = _matrix(job, view, moments), None if drift is None else drift.div_(scale)
        if (solution := _solution(job, matrix, moments, drift, tokens, method)) is None:
            job.candidate.fallback = (
                f"{method.name} found no finite solution, even with more damping"
            )
            continue
        values, kept, target = solution
        if job.harm is not None:
            job.harm += scale * job.factor.harm(values - target, moments)
        _write(job, view, values, kept)


def _matrix(job: Job, view: Tensor, like: Tensor) -> Tensor:
    return to_matrix(view.data, job.group_size).to(like.dtype)


def _write(job: Job, view: Tensor, values: Tensor, kept: Tensor) -> None:
    weight = job.weight
    if job.kept is None:
        job.original = stored_like(weight, weight.to("cpu", copy=True))
        job.kept = stored_like(weight, torch.ones_like(weight, dtype=torch.bool))
        job.solved = torch.zeros_like(job.kept)
    assert job.solved is not None
    write_matrix(view.data, values)
    write_matrix(same_view(job.kept, weight, view), kept)
    same_view(job.solved, weight, view).fill_(True)
    if job.solved.all():
        job.solved = None


def _fitting(job: Job, views: Sequence[Tensor]) -> Iterator[Tensor]:
    """The views whose groups and tiles are the weight's own."""
    weight, pattern, dim = job.weight, job.pattern, job.candidate.input_dim
    if torch.empty_like(weight, device="meta").stride() != weight.stride():
        return  # it has gaps, so its mask is laid out differently
    for view in views:
        is_whole = view.numel() == weight.numel()
        m = job.group_size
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
            job.solved is not None and not same_view(job.solved, weight, view).any()
        ):
            yield view


def _solution(
    job: Job, matrix: Tensor, moments: Tensor, drift: Tensor | None, tokens: int, method: Solver
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The values, the mask, and the dense weight that the values stand for."""
    in_use, target = entries_in_use(matrix), matrix
    noise = _SAMPLING_DAMPING * len(moments) / tokens if method.fits_dense_model else 0
    for least in _DAMPINGS:
        damping = least + min(noise, _MOST_SAMPLING_DAMPING)  # more would only rank by magnitude
        try:
            if drift is not None and drift.any():
                shift = algebra.damped_diagonal(moments, least + noise)
                target = matrix + algebra.solved(moments, shift, drift)
            if job.candidate.mask_fn is not None and isinstance(job.pattern, NM):
                squares = moments.diagonal() if method.changes_weights else moments
                kept = by_mask_fn(job.candidate, job.pattern, wanda.scores_of(matrix, squares))
                support = kept if in_use is None else kept & in_use
                values = (
                    admm.refit(target, moments, support, damping)
                    if method.changes_weights
                    else matrix
                )
            else:
                more = (in_use, job.factor.shrunk()) if method.fits_dense_model else ()
                values, kept = method.solve(target, moments, job.pattern, damping, *more)
        except algebra.Singular:
            continue
        values = values.masked_fill(~kept, 0).to(job.weight.dtype)
        if values.isfinite().all():
            return values, kept, target
    return None


def _finish(job: Job) -> Mask:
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
