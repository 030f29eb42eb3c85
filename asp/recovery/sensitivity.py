"""`sensitivity`."""

from __future__ import annotations

import math

import torch
from torch import nn

from asp._progress import counter
from asp.calibration.batches import Calibration, Padding, blamed, evaluating, read_batches
from asp.calibration.divergence import divergence
from asp.distributed import fsdp
from asp.masks.pattern import MASK_1D, parse_nm
from asp.model.prunable import nothing_to_prune, select
from asp.model.weights import holding, unwrap
from asp.pruning.methods.magnitude import magnitude


def sensitivity(
    model: nn.Module, calibration: Calibration, n: int = 2, m: int = 4
) -> dict[str, float]:
    """The harm of pruning each weight alone to n:m by magnitude, worst first. Changes nothing.

    The harm is the KL divergence of `logits`, or the relative squared error of other outputs. Each
    layer costs one pass over the batches, so give only a few.

    >>> list(sensitivity(nn.Linear(8, 4), [torch.randn(16, 8)]))
    ['weight']
    """
    model, pattern = unwrap(model), parse_nm(n, m, MASK_1D)
    fsdp.refuse_sharded(model, "probed for sensitivity")
    batches, candidates = read_batches(model, calibration), select(model, pattern, None, None)
    chosen = [each for each in candidates if each.skipped is None]
    if not chosen:
        raise ValueError(nothing_to_prune(model, candidates))
    harms = {each.weight.name: 0.0 for each in chosen}
    with (
        evaluating(model),
        torch.no_grad(),
        counter(len(batches) * len(chosen), "Probing", "pass") as bar,
    ):
        for batch in batches:
            args, kwargs = batch.fresh(model)
            padding = Padding(model, args, kwargs)
            with blamed(batch, model):
                target = model(*args, **kwargs)
            for candidate in chosen:
                name, kept = candidate.weight.name, magnitude(candidate, pattern, seed=0).kept
                args, kwargs = batch.fresh(model)
                with holding([(candidate.weight, candidate.weight.tensor.masked_fill(~kept, 0))]):
                    output = model(*args, **kwargs)
                harms[name] += divergence(output, target, padding).item() / len(batches)
                if math.isnan(harms[name]):
                    raise ValueError(
                        f"with {name!r} pruned, the outputs for calibration batch {batch.number} "
                        "hold NaN or inf. Check the batch, and the model's dtype."
                    )
                bar.update()
    return dict(sorted(harms.items(), key=lambda each: -each[1]))
