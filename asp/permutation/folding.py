"""Reorder parameters and buffers in place, with their gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from asp.model.holders import live_instances
from asp.permutation.axes import Axis
from asp.permutation.dependencies import Dependencies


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
        self._done: list[tuple[Tensor, int, Tensor]] = []

    def apply(self) -> None:
        for move in self._moves.values():
            _reorder(*move)
            self._done.append(move)

    def undo(self) -> None:
        while self._done:
            tensor, dim, index = self._done.pop()
            _reorder(tensor, dim, index.argsort())


def _reorder(tensor: Tensor, dim: int, index: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(tensor.index_select(dim, index.to(tensor.device)))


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
