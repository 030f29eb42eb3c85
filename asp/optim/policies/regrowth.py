"""SET and RigL, which prune the smallest kept entries and unprune ("grow") as many others.

Both are "policies": algorithms that change the masks between the steps of an optimizer that was
passed to `asp.decorate`. A mask's `kept` is a boolean tensor that is True at unpruned entries, and
its `input_dim` is the weight's dimension that the matmul sums over. The "survivors" of a mask
update are the kept entries that it does not drop. "Balancing" splits a weight into equal blocks
along one dimension, and updates each block separately so that all keep equally many entries.
"""

from __future__ import annotations

import abc
import numbers
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from asp._compat.pickles import keep_pickle_path
from asp.masks.create import random_scores
from asp.masks.pattern import NM, Pattern
from asp.masks.ranking import as_scores, refill, top_k_mask
from asp.optim.policies.policy import Layer, Policy
from asp.optim.policies.schedules import ScheduleSpec
from asp.optim.policies.updates import UpdateSpec
from asp.state.mask import Mask


@dataclass(frozen=True, kw_only=True)
class _Regrowth(Policy):
    """What SET and RigL share. They differ only in how they score the entries to grow."""

    update: UpdateSpec
    drop_fraction: ScheduleSpec = 0.3
    balance_in_groups: int | None = None
    balance_out_groups: int | None = None

    def __post_init__(self) -> None:
        # This checks both arguments, and makes `drop_fraction` the source of `amount` in `_choose`.
        self._parse(self.update, "drop_fraction", self.drop_fraction)
        if self.balance_in_groups is not None and self.balance_out_groups is not None:
            raise ValueError(
                "balance_in_groups and balance_out_groups exclude each other. Give one."
            )
        name, groups = self._balance()
        if isinstance(groups, bool) or not isinstance(groups, numbers.Integral) or groups < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {groups!r}.")

    @abc.abstractmethod
    def _growth_scores(self, layer: Layer) -> Tensor | None:
        """Return scores whose largest magnitudes are grown, or None to keep the layer's mask."""

    def _check(self, masks: list[Mask]) -> None:
        if all(mask.is_dense for mask in masks):
            raise ValueError(
                f"{type(self).__name__} moves the zeros of a pruned model, and this one is still "
                "dense. Call asp.prune_model, or use GMP or SRSTE after asp.prepare."
            )
        name, groups = self._balance()
        side = "outputs" if self.balance_in_groups is None else "inputs"
        for mask in masks:
            if (size := mask.kept.shape[self._block_dim(mask)]) % groups:
                raise ValueError(
                    f"{name}={groups} does not divide the {size} {side} of {mask.name!r}. "
                    "Choose a divisor, or leave that layer dense."
                )

    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern] | None:
        """Return the layer's next mask and its pattern, or None to keep the current mask.

        `amount` is the value of `drop_fraction` at this step.
        """
        mask, kept = layer.mask, layer.mask.kept
        is_frozen = not layer.weight.requires_grad
        if mask.is_dense or is_frozen or (growth := self._growth_scores(layer)) is None:
            return None
        # `as_scores` takes absolute values. Among zeros, it ranks the `kept` entries first.
        growth, magnitudes = as_scores(growth, kept), as_scores(layer.weight, kept)
        magnitudes.masked_fill_(~kept, 0)
        # Without balancing, the whole weight is one block.
        blocks, dim = self._balance()[1], self._block_dim(mask)
        # How many entries each block keeps now (`counts`), and after this update (`targets`).
        counts = [int(block.count_nonzero()) for block in kept.chunk(blocks, dim)]
        targets = counts if isinstance(mask.pattern, NM) else _evened(counts)
        survivor_counts = map(min, counts, [int((1 - amount) * target) for target in targets])
        survivors = list(map(top_k_mask, magnitudes.chunk(blocks, dim), survivor_counts))
        if isinstance(mask.pattern, NM):
            # Keep the survivors, and fill each n:m group up again by the growth scores.
            grown = refill(kept, torch.cat(survivors, dim), growth, mask.pattern, mask.input_dim)
            return grown, mask.pattern
        # Each block keeps its survivors, and grows to its target count by the growth scores.
        grown_blocks = list(map(top_k_mask, growth.chunk(blocks, dim), targets, survivors))
        return torch.cat(grown_blocks, dim), mask.pattern

    def _balance(self) -> tuple[str, int]:
        """Return the name of the balancing option in use, and its number of blocks."""
        if self.balance_in_groups is not None:
            return "balance_in_groups", self.balance_in_groups
        groups = self.balance_out_groups
        return "balance_out_groups", 1 if groups is None else groups

    def _block_dim(self, mask: Mask) -> int:
        """Return the dimension that balancing splits: the weight's output or input dimension."""
        # The output dimension is 1 if the input dimension is 0, and otherwise the one before it.
        return abs(mask.input_dim - 1) if self.balance_in_groups is None else mask.input_dim


# `number` identifies the policy in an optimizer's `state_dict`. `keep_pickle_path` makes pickles
# name the class by the module path under which it was released.
@keep_pickle_path
@dataclass(frozen=True, kw_only=True)
class SET(_Regrowth, number=0):
    """Sparse evolutionary training (Mocanu et al., 2018). Like `RigL`, but it grows random entries.

    The random choices depend only on `seed` and the step. They do not use torch's global generator.
    """

    seed: int = 0

    # In distributed training, this makes all ranks use the mask that the first rank drew.
    _draws_at_random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.seed, numbers.Integral):
            raise TypeError(f"seed must be an integer, got {self.seed!r}.")

    def _growth_scores(self, layer: Layer) -> Tensor:
        # `layer.seed` differs for each layer and step, and is combined with the user's `seed`.
        # `random_scores` returns a function from a list of tensors to an iterator over their
        # scores.
        return next(random_scores(self.seed, layer.seed)([layer.weight]))


@keep_pickle_path
@dataclass(frozen=True, kw_only=True)
class RigL(_Regrowth, number=1):
    """Rigging the lottery (Evci et al., 2020), for a pruned model. An n:m mask stays n:m.

    In a layer with k kept entries, an update first keeps only the `int((1 - drop_fraction) * k)`
    largest. It then grows back to k, by unpruning the entries with the largest gradients. An entry
    that was just dropped may come back with its value. Other grown entries start at zero.

    Args:
        update: The steps at which to change the masks: `{"freq": 100, "start": 0, "stop": 1000}`,
            `{"steps": [...]}`, or None for every step.
        drop_fraction: The fraction of the kept entries to drop: a number, a function of the step, a
            list to cycle through, or a schedule such as `{"type": "cosine", ...}`.
        balance_in_groups: Split the input dimension into this many blocks, and keep an equal
            number of entries in each.
        balance_out_groups: Split the output dimension in that way instead.

    >>> RigL(update={"freq": 100, "stop": 1000}).drop_fraction
    0.3
    """

    # This makes the optimizer save each gradient before its step, as `layer.gradient`.
    _grows_by_gradient: ClassVar[bool] = True

    def _growth_scores(self, layer: Layer) -> Tensor | None:
        return layer.gradient


def _evened(counts: list[int]) -> list[int]:
    """Spread the total of `counts` evenly. The largest counts get the remainder."""
    share, remainder = divmod(sum(counts), len(counts))
    fullest = sorted(range(len(counts)), key=lambda index: -counts[index])[:remainder]
    return [share + (index in fullest) for index in range(len(counts))]
