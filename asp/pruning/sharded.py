"""Calibrated pruning of a model that `fully_shard` has spread over several ranks."""

from __future__ import annotations

import dataclasses

from asp.distributed import fsdp
from asp.distributed.sharding import gather_full, local_shard, on_any_rank, shard_from_first_rank
from asp.graph.shallow_clone import unsharded_clone
from asp.pruning.calibrated import PruningTask, prune_calibrated
from asp.pruning.scored_masks import mask_for
from asp.state.mask import Mask
from asp.state.transaction import overwrite
from asp.state.weights import weights_of


def prune_sharded(task: PruningTask) -> list[Mask]:
    """Do what `prune_calibrated` does, for a sharded model. Every rank must call this.

    Each rank gathers and prunes a full copy. Then all take their shards from the first rank's copy.
    """
    clone = unsharded_clone(task.model, lambda shard: gather_full(shard).clone())
    copies = {weight.name: weight for weight in weights_of(clone)}
    plan = [(dataclasses.replace(c, weight=copies[c.weight.name]), p) for c, p in task.plan]
    masks = []
    try:
        masks = prune_calibrated(task._replace(model=clone, plan=plan), stacklevel=5)
    finally:  # A rank that fails must still take part, or the others would wait forever.
        (has_failed,) = on_any_rank([not masks], [fsdp.any_shard(task.model)])
    if has_failed:
        raise RuntimeError("calibration failed on another rank, so nothing was pruned.")
    sharded_masks = []
    for (candidate, _), (pruned, _), mask in zip(task.plan, plan, masks, strict=True):
        weight, candidate.fallback = candidate.weight.tensor, pruned.fallback
        task.transaction.save_values(local_shard(weight.detach()))
        overwrite(weight, shard_from_first_rank(pruned.weight.tensor, weight))
        sharded_masks.append(mask_for(candidate, mask.kept, mask.pattern))
    return sharded_masks
