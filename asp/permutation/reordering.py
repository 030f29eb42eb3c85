"""Applies new channel orders to a model's parameters, buffers, gradients and optimizer state.

The orders are chosen so that n:m pruning keeps more magnitude. The tensors are reordered in place,
so the permutation is folded into them and costs nothing later.

An *axis* is a set of channels that share one order, such as one layer's outputs and the next
layer's inputs. `Dependencies` gives the axis of each dimension of each of the model's tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from asp.permutation.axes import Axis
from asp.permutation.dependencies import Dependencies
from asp.state.live_objects import live_instances
from asp.state.transaction import overwrite


class Reordering:
    """The steps that reorder a model's tensors. They can be undone without a copy of the model.

    `orders` maps some axes to their new orders, as index tensors. The constructor changes nothing,
    and raises if some optimizer state cannot be reordered.
    """

    def __init__(self, dependencies: Dependencies, orders: Mapping[Axis, Tensor]) -> None:
        optimizers = live_instances(Optimizer)  # Every optimizer that exists in this process.
        # Each step is (tensor, dimension, indices). Its key is (the tensor's id, dimension), so
        # that no dimension is reordered twice.
        self._steps: dict[tuple[int, int], tuple[Tensor, int, Tensor]] = {}
        for tensor, axes in dependencies.tensors.values():
            for dim, axis in enumerate(axes):
                # An axis may be made of smaller ones, its leaves, such as heads × head size. It
                # changes if any of its leaves has a new order.
                if not dependencies.axes.leaves(axis).isdisjoint(orders):
                    indices = dependencies.axes.indices(axis, orders)
                    for target in (tensor, tensor.grad, *_optimizer_state(tensor, optimizers)):
                        if target is not None:
                            self._steps[id(target), dim] = (target, dim, indices)
        self._steps_done = 0
        # From the start of the latest step: `_steps_done`, the step's tensor, and its old values.
        self._backup: tuple[int, Tensor, Tensor] | None = None

    def apply(self) -> None:
        for tensor, dim, indices in self._steps.values():
            self._reorder(tensor, dim, indices, direction=+1)
        self._backup = None

    def undo(self) -> None:
        """Restore the old order, also if `apply` or an earlier `undo` was interrupted."""
        # If `_steps_done` is the same as in the backup, the latest step was interrupted. Its tensor
        # may be half written, so restore it first.
        if self._backup is not None and self._backup[0] == self._steps_done:
            overwrite(*self._backup[1:])
        self._backup = None
        for tensor, dim, indices in reversed(list(self._steps.values())[: self._steps_done]):
            self._reorder(tensor, dim, indices.argsort(), direction=-1)

    def _reorder(self, tensor: Tensor, dim: int, indices: Tensor, direction: int) -> None:
        """Reorder one dimension in place. `direction` is +1 to do a step, and -1 to undo one."""
        old = tensor.detach().clone()
        self._backup = self._steps_done, tensor, old
        overwrite(tensor, old.index_select(dim, indices.to(tensor.device)))
        self._steps_done += direction


def _optimizer_state(parameter: Tensor, optimizers: list[Optimizer]) -> Iterator[Tensor]:
    """Yield the state tensors with the parameter's shape. Raise for other non-scalar state."""
    for optimizer in optimizers:
        # An optimizer whose constructor has failed lacks these attributes.
        groups, states = vars(optimizer).get("param_groups", ()), vars(optimizer).get("state")
        if not states or not any(p is parameter for group in groups for p in group["params"]):
            continue
        # LBFGS stores one flattened history for all parameters, under the first of them.
        is_lbfgs = isinstance(optimizer, torch.optim.LBFGS)
        for name, value in ({"history": []} if is_lbfgs else states.get(parameter, {})).items():
            is_array = isinstance(value, Tensor) and value.numel() > 1
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                yield value
            elif is_array or isinstance(value, (list, tuple, dict)):
                raise ValueError(
                    f"a live {type(optimizer).__name__} holds the state {name!r}, which cannot be "
                    "reordered with the weights. Permute before training, or delete the optimizer."
                )
