"""Calibrated pruning of a model that `fully_shard` has spread over ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import nn

from asp.calibration.batches import Batch
from asp.distributed import fsdp
from asp.distributed.sharding import first_ranks_part, local, on_any_rank, whole
from asp.graph.shallow_clone import unsharded
from asp.layers.candidates import Candidate
from asp.masks.pattern import Pattern
from asp.pruning.calibrated import prune_calibrated
from asp.pruning.method import Solver
from asp.pruning.scored_masks import mask_for
from asp.state.mask import Mask
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Weight, weights_of


def prune_gathered(
    model: nn.Module,
    plan: Sequence[tuple[Candidate, Pattern]],
    batches: Sequence[Batch],
    method: Solver,
    change: Transaction,
) -> list[Mask]:
    """Each rank prunes a whole copy, and all take their shards from the first one's. Collective."""
    twin = unsharded(model, lambda shard: whole(shard).clone())
    copies: dict[str, Weight] = {weight.name: weight for weight in weights_of(twin)}
    twin_plan = [
        (dataclasses.replace(candidate, weight=copies[candidate.weight.name]), pattern)
        for candidate, pattern in plan
    ]
    masks = None
    try:
        masks = prune_calibrated(twin, twin_plan, batches, method, change, stacklevel=5)
    finally:  # a rank that left alone would leave the others waiting
        (has_failed,) = on_any_rank([masks is None], [fsdp.any_shard(model)])
    if has_failed:
        raise RuntimeError("calibration failed on another rank, so nothing was pruned.")
    for (candidate, _), (solved, _) in zip(plan, twin_plan, strict=True):
        weight, candidate.fallback = candidate.weight.tensor, solved.fallback
        change.keep(local(weight.detach()))
        overwrite(weight, first_ranks_part(solved.weight.tensor, weight))
    return [
        mask_for(candidate, mask.kept, mask.pattern)
        for (candidate, _), mask in zip(plan, masks, strict=True)
    ]
