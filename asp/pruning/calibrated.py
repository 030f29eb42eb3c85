"""Prunes a model layer by layer, with a solver that reads the Hessian of each layer's inputs.

The Hessian is XᵀX, where the rows of X are the layer's calibration inputs. A *solver* is a pruning
method, such as "admm" or "sparsegpt", that computes a mask and new values from it. A *candidate*
(`Candidate`) is a weight that might be pruned, with fields that record the outcome for
`asp.summary`. A *job* tracks the progress of pruning one candidate.

A weight is solved one *part* at a time. A part is the view of the weight that one matmul multiplies
by: usually the whole weight, but it may be one expert of a parameter that stacks all the experts of
a mixture-of-experts layer. Whatever cannot be solved, for example because no batch reaches it,
falls back to pruning by magnitude. A *layer group* (`LayerGroup`) holds the parts that have the
same inputs and so share a Hessian, such as Q, K and V.

A solver that *fits the dense model* also compensates for the *drift*: the change in a layer's
outputs that pruning the earlier layers has caused.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asp._progress import time_left
from asp.calibration import algebra
from asp.calibration.batches import Batch
from asp.calibration.fisher import FisherFactor, fisher_factors
from asp.calibration.interception import same_view
from asp.calibration.layer_by_layer import CollectionOptions, LayerGroup, layer_groups
from asp.calibration.rebatching import group_by_length
from asp.distributed import fsdp
from asp.distributed.sharding import gather_full, local_shard, on_any_rank, shard_from_first_rank
from asp.evaluation.holdout import MIN_BATCHES_TO_SPARE, hold_out
from asp.evaluation.precision import gains_from_bfloat16
from asp.graph.shallow_clone import unsharded_clone
from asp.layers.candidates import Candidate
from asp.masks.checks import calculate_density, satisfies_pattern
from asp.masks.create import choose_mask
from asp.masks.matrix import to_matrix, write_matrix
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.pruning.method import Solver, nonzeros_if_pruned
from asp.pruning.methods import admm, wanda
from asp.pruning.methods.magnitude import magnitude
from asp.pruning.scored_masks import call_mask_fn, mask_for
from asp.state.mask import Mask
from asp.state.offloaded import stored_like
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import weights_of

# Damping adds these fractions of the Hessian's diagonal to it. They are tried in order, until the
# damped Hessian can be inverted and the solution is finite.
_DAMPINGS = (0.01, 0.1, 1.0)
# A solver that fits the dense model gets extra damping of `_SAMPLING_DAMPING` × input features /
# tokens, so that it does not learn the noise of a small sample. The extra damping is capped,
# because with more of it the solver would in effect rank by magnitude alone.
_SAMPLING_DAMPING, _MAX_SAMPLING_DAMPING = 2, 0.5
FISHER_WORK = 0.17  # The Fisher factors' usual time, relative to that of solving all the weights.


class PruningTask(NamedTuple):
    """What one call of `prune_model` with calibration data has to do."""

    model: nn.Module
    plan: Sequence[tuple[Candidate, Pattern]]  # The weights to prune, each with its pattern.
    batches: Sequence[Batch]
    solver: Solver
    transaction: Transaction  # Rolls the model back if the call fails.
    use_bfloat16: bool = False  # Whether to run the model under bfloat16 autocast.
    # Moves the progress bar. Solving all the weights of the plan once is one unit of work.
    advance: Callable[[float], None] = lambda work: None


@dataclass
class Job:
    """The progress of pruning one weight."""

    candidate: Candidate
    pattern: Pattern
    # How much the model's output depends on each of this layer's outputs.
    fisher: FisherFactor = field(default_factory=FisherFactor)
    original: Tensor | None = None  # A CPU copy of the weight, made before its first change.
    kept: Tensor | None = None  # The mask. It is None until the first part is solved.
    solved: Tensor | None = None  # True at the solved entries. It is None once all are solved.
    multiplies: int = 0  # The weight's multiply-adds on all the calibration data.
    # An estimate of how far pruning this weight moves the model's outputs from the dense model's,
    # up to a factor that all weights share. The solver adds each part's estimate to it. Leave it at
    # None to skip that work.
    loss_increase: float | None = None
    # (calibration tokens, input features), set only if there are fewer tokens than features.
    too_few_tokens: tuple[int, int] | None = None

    @property
    def weight(self) -> Tensor:
        return self.candidate.weight.tensor.data

    @property
    def group_size(self) -> int:
        return self.pattern.m if isinstance(self.pattern, NM) else 1


def prune_calibrated(task: PruningTask) -> list[Mask]:
    """Update the weights in `task.plan` in place, and return their masks.

    If a weight is pruned by magnitude instead, its candidate's `fallback` is set to the reason.

    If the model is sharded by FSDP, every rank must call this. Each rank gathers and prunes a full
    copy of the model, and then all ranks take their shards from the first rank's copy.
    """
    if (shard := fsdp.any_shard(task.model)) is None:
        return _prune_unsharded(task)
    clone = unsharded_clone(task.model, lambda tensor: gather_full(tensor).clone())
    copies = {weight.name: weight for weight in weights_of(clone)}
    plan = [(replace(c, weight=copies[c.weight.name]), p) for c, p in task.plan]
    masks = []
    try:
        masks = _prune_unsharded(task._replace(model=clone, plan=plan))
    finally:  # A rank that fails must still take part, or the others would wait forever.
        (has_failed,) = on_any_rank([not masks], [shard])
    if has_failed:
        raise RuntimeError("calibration failed on another rank, so nothing was pruned.")
    sharded_masks = []
    for (candidate, _), (pruned, _), mask in zip(task.plan, plan, masks, strict=True):
        weight, candidate.fallback = candidate.weight.tensor, pruned.fallback
        task.transaction.save_values(local_shard(weight.detach()))
        overwrite(weight, shard_from_first_rank(pruned.weight.tensor, weight))
        sharded_masks.append(mask_for(candidate, mask.kept, mask.pattern))
    return sharded_masks


def _prune_unsharded(task: PruningTask) -> list[Mask]:
    fits_dense_model = task.solver.fits_dense_model
    if fits_dense_model and len(task.batches) >= MIN_BATCHES_TO_SPARE:
        # `asp.distill` may later train the pruned model on the same batches, and it holds a few of
        # them out to check its result. Leave those out here too, so that they stay unseen.
        task = task._replace(batches=hold_out(task.batches)[0])
    jobs = [Job(*entry) for entry in task.plan]
    needs_fisher = fits_dense_model and any(job.weight.dim() == 2 for job in jobs)
    work = 1 + FISHER_WORK if needs_fisher else 1
    with time_left(f"Pruning by {task.solver.name}", work) as advance:
        task = prepared_for_speed(task._replace(advance=advance))
        if needs_fisher:
            factors = fisher_factors_of(task)
            jobs = [Job(*entry, factor) for entry, factor in zip(task.plan, factors, strict=True)]
        masks = solve(task, jobs)
    warn_of_problems(jobs, stacklevel=5)
    return masks


def fisher_factors_of(task: PruningTask) -> list[FisherFactor]:
    """Return the Fisher factor of each weight in the plan."""
    weights = [candidate.weight.tensor.data for candidate, _ in task.plan]

    def advance(share: float) -> None:
        task.advance(FISHER_WORK * share)

    return fisher_factors(task.model, task.batches, weights, task.use_bfloat16, advance)


def prepared_for_speed(task: PruningTask) -> PruningTask:
    """Return the task with less padding in its batches, and with bfloat16 where that is safe."""
    batches = group_by_length(task.model, task.batches)
    weights = [candidate.weight.tensor for candidate, _ in task.plan]
    use_bfloat16 = gains_from_bfloat16(task.model, weights, batches[0])
    return task._replace(batches=batches, use_bfloat16=use_bfloat16)


def solve(task: PruningTask, jobs: Sequence[Job]) -> list[Mask]:
    """Prune each job's weight in place, and return the masks.

    The old values are saved in `task.transaction`, which restores them if it rolls back.
    """
    # These say how to collect the Hessians. Each `index` is a position in `jobs`.
    options = CollectionOptions(
        group_size=lambda index: jobs[index].group_size,
        accepts=lambda index, views: next(_solvable_views(jobs[index], views), None) is not None,
        # A solver that leaves the kept values unchanged needs only the Hessian's diagonal.
        full_hessian=task.solver.changes_weights,
        drift=task.solver.fits_dense_model,
        original_weight=lambda index: jobs[index].original,
        use_bfloat16=task.use_bfloat16,
    )
    weights = [job.weight for job in jobs]
    total = sum(candidate.weight.tensor.numel() for candidate, _ in task.plan)
    with layer_groups(task.model, task.batches, weights, options) as groups:
        for group in groups:
            # `group.parts` is a list of (the job's index, views of its weight).
            with algebra.full_precision(weights[group.parts[0][0]].device):
                _solve_group(task, jobs, group)
            task.advance(sum(view.numel() for _, views in group.parts for view in views) / total)
            del group  # Free its Hessian before the next one is collected.
    return [_final_mask(job) for job in jobs]


def warn_of_problems(jobs: Sequence[Job], stacklevel: int) -> None:
    """Warn of weights that fell back to magnitude, and of the worst shortage of tokens."""
    if fallbacks := [job.candidate for job in jobs if job.candidate.fallback]:
        name, reason, count = fallbacks[0].weight.name, fallbacks[0].fallback, len(fallbacks) - 1
        others = f" So are {count} more; see the summary." if count else ""
        message = f"{name!r} is pruned by magnitude, wholly or in part: {reason}.{others}"
        warnings.warn(message, stacklevel=stacklevel)
    if shortages := {j.candidate.weight.name: j.too_few_tokens for j in jobs if j.too_few_tokens}:
        name, (tokens, inputs) = min(shortages.items(), key=lambda item: item[1][0] / item[1][1])
        warnings.warn(
            f"calibration gave {name!r} only {tokens} tokens, and its {inputs} inputs need at "
            f"least {inputs}. The model may overfit these batches. Use several times that many.",
            stacklevel=stacklevel,
        )


def checked_hessian(group: LayerGroup, weight_name: str, action: str = "pruned") -> Tensor | None:
    """Return the group's Hessian, or None if it got no tokens. Raise if it is not finite."""
    if not group.hessian.is_finite():
        raise ValueError(
            f"the calibration data gives {weight_name!r} NaN, inf or overflowing inputs, so "
            f"nothing was {action}. Check the batches, and the model's dtype."
        )
    return group.hessian.value()


def _solve_group(task: PruningTask, jobs: Sequence[Job], group: LayerGroup) -> None:
    """Prune each part of a layer group, in place."""
    hessian = checked_hessian(group, jobs[group.parts[0][0]].candidate.weight.name)
    if hessian is None:
        return
    solver, tokens, inputs = task.solver, group.hessian.tokens, len(hessian)
    parts = [(jobs[i], v) for i, views in group.parts for v in _solvable_views(jobs[i], views)]
    # Each is EᵀX, where E is the drift of the part's outputs, or None if E is unknown.
    drifts = [group.hessian.drift(_as_matrix(job, view, hessian.dtype)) for job, view in parts]
    group.hessian.free_drift_sums()
    # Normalise the largest diagonal entry to 1. A 1D `hessian` holds only the diagonal.
    scale = float((hessian.diagonal() if hessian.dim() == 2 else hessian).max())
    hessian /= scale or 1
    for (job, view), drift in zip(parts, drifts, strict=True):
        job.multiplies += tokens * view.numel()
        if not scale:
            job.candidate.fallback = "all its calibration inputs are zero"
            continue
        if solver.changes_weights and tokens < inputs and view.numel() == job.weight.numel():
            job.too_few_tokens = tokens, inputs
        drift = None if drift is None else drift.div_(scale)
        if (solution := _solve_part(job, view, hessian, drift, tokens, solver)) is None:
            job.candidate.fallback = f"{solver.name} found no finite solution at any damping"
            continue
        values, kept, target = solution
        if job.loss_increase is not None:
            job.loss_increase += scale * job.fisher.loss_increase(values - target, hessian)
        _write_part(job, view, values, kept, task.transaction)


def _as_matrix(job: Job, view: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a part as [outputs, inputs], with its inputs zero-padded to whole N:M groups."""
    return to_matrix(view.data, job.group_size).to(dtype)


def _solvable_views(job: Job, views: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the views that are still unsolved, and that can be pruned on their own.

    A view can be pruned on its own if its groups of m inputs line up with those of the whole
    weight. So must the m×m tiles of a 2D pattern, which is N:M along both rows and columns. If they
    do not, the reason is set in the candidate's `fallback`.
    """
    weight, pattern, dim, m = job.weight, job.pattern, job.candidate.input_dim, job.group_size
    if torch.empty_like(weight, device="meta").stride() != weight.stride():
        # The weight has gaps in memory. Its mask has none, so a view's offset and strides would
        # select the wrong entries of the mask.
        return
    for view in views:
        is_whole = view.numel() == weight.numel()
        has_same_inputs = view.stride(-1) == weight.stride(dim) or weight.shape[dim] == 1
        has_whole_groups = view.shape[-1] == weight.shape[dim] or view.shape[-1] % m == 0
        splits_tiles = isinstance(pattern, NM) and pattern.is_2d and len(view) % m and not is_whole
        if view.shape[-1] == 1 and not is_whole:
            job.candidate.fallback = "it is depthwise"
        elif not has_same_inputs or not has_whole_groups or splits_tiles:
            job.candidate.fallback = "the model uses slices of it that cut across its groups"
        elif job.kept is None or (
            job.solved is not None and not same_view(job.solved, weight, view).any()
        ):
            yield view


def _solve_part(
    job: Job, view: Tensor, hessian: Tensor, drift: Tensor | None, tokens: int, solver: Solver
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the part's new values, its mask, and the dense target that the values approximate.

    The result is None if no amount of damping gives finite values.
    """
    target = values = matrix = _as_matrix(job, view, hessian.dtype)
    # Zeros from an earlier pruning must stay zero. This is None if under 1% of the part is zero.
    allowed = nonzeros_if_pruned(matrix)
    sampling = _SAMPLING_DAMPING * len(hessian) / tokens if solver.fits_dense_model else 0
    for base in _DAMPINGS:
        damping = base + min(sampling, _MAX_SAMPLING_DAMPING)
        try:
            if drift is not None and drift.any():  # Compensate for the earlier layers' errors.
                target = matrix + algebra.times_damped_inverse(drift, hessian, base + sampling)
            if job.candidate.mask_fn is not None and isinstance(job.pattern, NM):
                # The user's function chooses the mask, and only the kept values are solved for.
                diagonal = hessian.diagonal() if solver.changes_weights else hessian
                kept = call_mask_fn(job.candidate, job.pattern, wanda.scores_of(matrix, diagonal))
                if solver.changes_weights:
                    support = kept if allowed is None else kept & allowed
                    values = admm.refit(target, hessian, support, damping)
            elif solver.fits_dense_model:
                # These are the diagonal blocks of a matrix that weights the errors of the layer's
                # outputs by their effect on the model's output.
                blocks = job.fisher.regularized_blocks()
                values, kept = solver.solve(target, hessian, job.pattern, damping, allowed, blocks)
            else:
                values, kept = solver.solve(target, hessian, job.pattern, damping)
        except algebra.LinAlgError:
            continue
        values = values.masked_fill(~kept, 0).to(job.weight.dtype)
        if values.isfinite().all():
            return values, kept, target
    return None


def _write_part(job: Job, view: Tensor, values: Tensor, kept: Tensor, undo: Transaction) -> None:
    """Write a solved part into the weight and into the job's mask. `undo` saves the weight."""
    weight = job.weight
    if job.kept is None:
        job.original = undo.save_values(weight)
        # If the weight is memory-mapped from a file, `stored_like` puts the mask in a file too.
        job.kept = stored_like(weight, torch.ones_like(weight, dtype=torch.bool))
        job.solved = torch.zeros_like(job.kept)
    assert job.solved is not None
    # `same_view(other, weight, view)` selects from `other` the entries that `view` has of `weight`.
    write_matrix(view.data, values)
    write_matrix(same_view(job.kept, weight, view), kept)
    same_view(job.solved, weight, view).fill_(True)
    if job.solved.all():
        job.solved = None


def _final_mask(job: Job) -> Mask:
    """Return the weight's mask. Any entries that were not solved are pruned by magnitude."""
    candidate, pattern, dim = job.candidate, job.pattern, job.candidate.input_dim
    if (job.kept is None or job.solved is not None) and not candidate.fallback:
        candidate.fallback = "no calibration batch reached it in a linear or convolution"
    if job.kept is None:
        return magnitude(candidate, pattern, seed=0)
    if job.solved is not None and isinstance(pattern, NM):
        job.kept = torch.where(job.solved, job.kept, choose_mask(job.weight, pattern, dim))
    elif job.solved is not None:
        job.kept[~job.solved] = choose_mask(job.weight[~job.solved][None], pattern, 1)[0]
    if isinstance(pattern, Unstructured) and not satisfies_pattern(job.kept, pattern, dim):
        pattern = Unstructured(1 - calculate_density(job.kept))  # Each part rounded its own count.
    elif not satisfies_pattern(job.kept, pattern, dim):
        raise ValueError(
            f"the model uses slices of {candidate.weight.name!r} that cut across its {pattern} "
            "groups. Exclude it, or prune it by magnitude."
        )
    return Mask(job.kept, pattern, dim, candidate.weight.name)
