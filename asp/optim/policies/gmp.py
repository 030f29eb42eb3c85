"""Gradual magnitude pruning, which raises the sparsity during training.

It is a *policy*: an object that `asp.decorate` attaches to an optimizer, to change masks at its
steps. `asp.prepare` gives each weight a mask that prunes nothing yet, and records an n:m pattern to
reach as the mask's `target`. A mask's `kept` is a boolean tensor that is True at unpruned entries.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from asp._compat.pickles import keep_pickle_path
from asp.masks.create import choose_mask
from asp.masks.pattern import Pattern, Unstructured
from asp.masks.ranking import as_scores, top_k_mask, with_priority
from asp.optim.policies.policy import Layer, Policy
from asp.optim.policies.schedules import ScheduleSpec
from asp.optim.policies.updates import UpdateSpec
from asp.state.mask import Mask

# Without a `sparsity`, the schedule gives the fraction of the way from dense to the target n:m.
_FULL_RAMP = {"type": "cubic", "final": 1.0}


# `number` identifies the policy in an optimizer's `state_dict`.
@keep_pickle_path
@dataclass(frozen=True, kw_only=True)
class GMP(Policy, number=2):
    """Gradual magnitude pruning (Zhu and Gupta, 2017), for a dense model after `asp.prepare`.

    Args:
        sparsity: The fraction of each layer to prune, as a schedule such as `{"type": "cubic",
            "final": 0.9}`. By default, the sparsity rises on a cubic ramp, and the last update
            reaches the n:m pattern that was passed to `asp.prepare`.
        update: The steps at which to change the masks: `{"freq": 100, "start": 0, "stop": 1000}`,
            `{"steps": [...]}`, or None for every step.

    >>> GMP(update={"freq": 100})
    Traceback (most recent call last):
    ValueError: the ramp of sparsity needs an end: give update a 'stop' or 'steps'.
    """

    sparsity: ScheduleSpec | None = None
    update: UpdateSpec = None

    def __post_init__(self) -> None:
        # This checks the arguments, and makes the sparsity schedule the source of `amount` below.
        self._parse(self.update, "sparsity", _FULL_RAMP if self.sparsity is None else self.sparsity)

    def _check(self, masks: list[Mask]) -> None:
        if self.sparsity is None and not any(mask.target for mask in masks):
            raise ValueError(
                "GMP without a sparsity ramps to the n:m that asp.prepare sets, and this model was "
                "not prepared. Call asp.prepare(model) instead of asp.prune_model."
            )

    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern] | None:
        """Return the layer's next mask and its pattern, or None to keep the current mask.

        `amount` is the schedule's value at this step. It is the sparsity if the user gave
        `sparsity`, and otherwise the fraction of the way from dense to the target.
        """
        mask, entries = layer.mask, layer.weight.numel()
        # Score by magnitude. Entries that are pruned already rank below all kept ones.
        scores = as_scores(layer.weight, mask.kept).masked_fill_(~mask.kept, 0)
        if self.sparsity is not None:
            pattern = Unstructured(amount)
            return top_k_mask(scores, pattern.count_kept(entries)), pattern
        if mask.target is None:  # This weight was pruned outright, and not by `asp.prepare`.
            return None
        # Prune only entries that the final n:m mask would prune, so that the ramp can reach it.
        # `final` is that mask. `with_priority` makes it prefer the entries that are still kept.
        ranking = with_priority(scores, mask.kept, mask.target.m)
        final = choose_mask(ranking, mask.target, mask.input_dim) & mask.kept
        if amount == 1:
            return final, mask.target
        pruned = round(amount * (entries - int(final.count_nonzero())))
        pruned = max(pruned, entries - int(mask.kept.count_nonzero()))  # Never unprune an entry.
        # Keep all of `final`, and the highest-scoring other entries.
        return top_k_mask(scores, entries - pruned, final), Unstructured(pruned / entries)
