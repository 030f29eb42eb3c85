"""SET and RigL: drop the smallest weights, and grow as many elsewhere."""

from __future__ import annotations

import abc
import numbers
import zlib
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from asp._compat.pickles import pinned
from asp.masks.pattern import NM, Pattern
from asp.masks.ranking import as_scores, highest, refill
from asp.optim.policies.policy import Layer, Policy
from asp.optim.policies.schedules import ScheduleSpec
from asp.optim.policies.updates import UpdateSpec
from asp.state.mask import Mask


@dataclass(frozen=True, kw_only=True)
class _Regrowth(Policy):
    update: UpdateSpec
    drop_fraction: ScheduleSpec = 0.3
    balance_in_groups: int | None = None
    balance_out_groups: int | None = None

    def __post_init__(self) -> None:
        self._parse(self.update, "drop_fraction", self.drop_fraction)
        if self.balance_in_groups is not None and self.balance_out_groups is not None:
            raise ValueError(
                "balance_in_groups and balance_out_groups exclude each other. Give one."
            )
        name, groups = self._balance()
        if isinstance(groups, bool) or not isinstance(groups, numbers.Integral) or groups < 1:
            raise ValueError(f"{name} must be a whole number from 1, got {groups!r}.")

    @abc.abstractmethod
    def _growth(self, layer: Layer) -> Tensor | None:
        """Scores for the entries to grow; None to leave the layer."""

    def _check(self, masks: list[Mask]) -> None:
        if all(mask.is_dense for mask in masks):
            raise ValueError(
                f"{type(self).__name__} moves the zeros of a pruned model, and this one is still "
                "dense. Call asp.prune_model, or use GMP or SRSTE after asp.prepare."
            )
        name, groups = self._balance()
        for mask in masks:
            if (size := mask.kept.shape[self._block_dim(mask)]) % groups:
                raise ValueError(
                    f"{name}={groups} does not divide the {size} {name.split('_')[1]}puts of "
                    f"{mask.name!r}. Choose a divisor, or leave that layer dense."
                )

    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern] | None:
        mask, kept = layer.mask, layer.mask.kept
        growth = None if mask.is_dense or not layer.weight.requires_grad else self._growth(layer)
        if growth is None:
            return None
        growth, magnitudes = as_scores(growth, kept), as_scores(layer.weight, kept)
        magnitudes.masked_fill_(~kept, 0)
        groups, dim = self._balance()[1], self._block_dim(mask)
        held = [int(block.count_nonzero()) for block in kept.chunk(groups, dim)]
        targets = held if isinstance(mask.pattern, NM) else _evened(held)
        survivors = [
            highest(block, min(count, int((1 - amount) * target)))
            for block, count, target in zip(
                magnitudes.chunk(groups, dim), held, targets, strict=True
            )
        ]
        if isinstance(mask.pattern, NM):
            grown = refill(kept, torch.cat(survivors, dim), growth, mask.pattern, mask.input_dim)
        else:
            grown = torch.cat(
                list(map(highest, growth.chunk(groups, dim), targets, survivors)), dim
            )
        return grown, mask.pattern

    def _balance(self) -> tuple[str, int]:
        if self.balance_in_groups is not None:
            return "balance_in_groups", self.balance_in_groups
        groups = self.balance_out_groups
        return "balance_out_groups", 1 if groups is None else groups

    def _block_dim(self, mask: Mask) -> int:
        return abs(mask.input_dim - 1) if self.balance_in_groups is None else mask.input_dim


@pinned
@dataclass(frozen=True, kw_only=True)
class SET(_Regrowth, number=0):
    """Sparse evolutionary training (Mocanu et al., 2018): as `RigL`, but it grows at random.

    `seed` and the step fix the draws, which leave torch's own generator alone.
    """

    seed: int = 0

    _draws_at_random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.seed, numbers.Integral):
            raise TypeError(f"seed must be an integer, got {self.seed!r}.")

    def _growth(self, layer: Layer) -> Tensor:
        # Drawn on the CPU, so that a seed means the same mask on every device.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed}/{layer.seed}".encode()))
        draws = torch.rand(
            layer.weight.shape, generator=generator, dtype=torch.float32, device="cpu"
        )
        return draws.to(layer.weight.device)


@pinned
@dataclass(frozen=True, kw_only=True)
class RigL(_Regrowth, number=1):
    """Rigging the lottery (Evci et al., 2020), for a pruned model. An n:m mask stays n:m.

    An update keeps the largest `int((1 - drop_fraction) * kept)` weights of each layer, and grows
    back to `kept` by the largest gradient. A weight just dropped may return; others start at zero.

    Args:
        update: When: `{"freq", "start", "stop"}`, `{"steps": [...]}`, or None for every step.
        drop_fraction: A number, a function of the step, a list or a schedule's dict.
        balance_in_groups: Split the inputs into so many blocks, which each keep an equal share.
        balance_out_groups: The same for the outputs.

    >>> RigL(update={"freq": 100, "stop": 1000}).drop_fraction
    0.3
    """

    _grows_by_gradient: ClassVar[bool] = True

    def _growth(self, layer: Layer) -> Tensor | None:
        return layer.gradient


def _evened(counts: list[int]) -> list[int]:
    """Equal shares of the total. The fullest take the remainder."""
    share, remainder = divmod(sum(counts), len(counts))
    fullest = sorted(range(len(counts)), key=lambda at: -counts[at])[:remainder]
    return [share + (at in fullest) for at in range(len(counts))]
