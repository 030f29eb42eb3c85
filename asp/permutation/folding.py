"""Reorder parameters and buffers in place, with their gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from asp.permutation.axes import Axis
from asp.permutation.dependencies import Dependencies
from asp.state.holders import live_instances
from asp.state.transaction import overwrite


class Folding:
    """Making one changes nothing, and raises for optimizer state that cannot follow."""

    def __init__(self, dependencies: Dependencies, orders: Mapping[Axis, Tensor]) -> None:
        optimizers = live_instances(Optimizer)
        self._moves: dict[tuple[int, int], tuple[Tensor, int, Tensor]] = {}
        for tensor, own in dependencies.tensors():
            for dim, axis in enumerate(own):
                if not dependencies.axes.leaves(axis).isdisjoint(orders):
                    index = dependencies.axes.index(axis, orders)
                    for each in (tensor, tensor.grad, *_states(tensor, optimizers)):
                        if each is not None:
                            self._moves[id(each), dim] = (each, dim, index)
        self._done = 0
        self._under_way: tuple[int, Tensor, Tensor] | None = None  # the count, a tensor, its values

    def apply(self) -> None:
        for tensor, dim, index in self._moves.values():
            self._reorder(tensor, dim, index, +1)
        self._under_way = None

    def undo(self) -> None:
        if self._under_way is not None and self._under_way[0] == self._done:
            overwrite(*self._under_way[1:])
        self._under_way = None
        for tensor, dim, index in reversed(list(self._moves.values())[: self._done]):
            self._reorder(tensor, dim, index.argsort(), -1)

    def _reorder(self, tensor: Tensor, dim: int, index: Tensor, step: int) -> None:
        old = tensor.detach().clone()
        self._under_way = self._done, tensor, old
        overwrite(tensor, old.index_select(dim, index.to(tensor.device)))
        self._done += step


def _states(parameter: Tensor, optimizers: list[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        groups, all_states = vars(optimizer).get("param_groups", ()), vars(optimizer).get("state")
        if not all_states or not any(p is parameter for group in groups for p in group["params"]):
            continue
        is_flat = isinstance(optimizer, torch.optim.LBFGS)
        for name, value in ({"history": []} if is_flat else all_states.get(parameter, {})).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                yield value
            elif isinstance(value, (list, tuple, dict)) or (
                isinstance(value, Tensor) and value.numel() > 1
            ):
                raise ValueError(
                    f"a live {type(optimizer).__name__} holds the state {name!r}, which cannot be "
                    "reordered with the weights. Permute before training, or delete the optimizer."
                )
