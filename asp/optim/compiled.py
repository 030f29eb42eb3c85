"""Compiles an optimizer's update and the masking that follows it as one FX graph.

Dynamo breaks the graph around `Optimizer.step`, so masking in a step hook would get a graph of its
own and a second pass over the weights. Here both are in one function, which the user's enclosing
`torch.compile` compiles, and which Inductor can fuse.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Adamax, AdamW, NAdam, Optimizer, RAdam, RMSprop

from asp._compat.dynamo import call_under
from asp.distributed.sharding import is_sharded
from asp.optim.mask_updater import MaskedParameters
from asp.state.versions import version_of

# The optimizers whose `step` can be traced without the wrappers that torch puts around it.
_SUPPORTED = (SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop)
# The hyperparameters that schedulers change. As tensors, they can change without a recompile.
_SCHEDULED = ("lr", "betas")
# These two become tensors only if they are non-zero. `_sgd_update` skips the term of one that is
# not a tensor, as torch's SGD skips it for a zero.
_SCHEDULED_IN_SGD = ("momentum", "weight_decay")


def _update_and_mask(
    update: Callable[..., Any], optimizer: Optimizer, weights: list[Tensor], masks: list[Tensor]
) -> None:
    update(optimizer)
    for weight, mask in zip(weights, masks, strict=True):
        # Multiplying by the mask instead would keep NaN, and would produce -0.0.
        weight.copy_(torch.where(mask, weight, 0.0))


def _sgd_update(optimizer: Optimizer) -> None:
    """Do what `SGD.step` does, with hyperparameters that are tensors.

    torch's own SGD passes them as `alpha=`, which Inductor can neither fuse nor take as an input.
    """
    for group in optimizer.param_groups:
        momentum = group["momentum"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            direction = -weight.grad if group["maximize"] else weight.grad
            if isinstance(group["weight_decay"], Tensor):
                direction = direction + group["weight_decay"] * weight
            if isinstance(momentum, Tensor):
                state = optimizer.state[weight]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = direction.clone()
                else:
                    dampened = (1 - group["dampening"]) * direction
                    state["momentum_buffer"].mul_(momentum).add_(dampened)
                velocity = state["momentum_buffer"]
                direction = direction + momentum * velocity if group["nesterov"] else velocity
            weight.sub_(group["lr"] * direction)


class CompiledUpdate:
    """The compiled step of one optimizer."""

    def __init__(self) -> None:
        # Dynamo limits the recompiles of each code object, so every optimizer gets its own copy.
        self._function = types.FunctionType(_update_and_mask.__code__.replace(), globals())
        # The tensors that stand in for hyperparameters, by (group index, key, index in a tuple).
        self._scalars: dict[tuple[int, str, int], Tensor] = {}

    @staticmethod
    def supports(optimizer: Optimizer) -> bool:
        """Return whether `run` can stand in for this optimizer's `step`.

        It cannot if the optimizer is fused or differentiable, or has a DTensor (sharded) parameter.
        """
        update = inspect.unwrap(type(optimizer).step)
        return any(update is inspect.unwrap(known.step) for known in _SUPPORTED) and not any(
            group.get("fused")
            or group.get("differentiable")
            or any(map(is_sharded, group["params"]))
            for group in optimizer.param_groups
        )

    def run(self, compiler: Any, optimizer: Optimizer, masked: MaskedParameters) -> None:
        """Take one optimizer step, and zero the pruned entries, in one compiled function.

        `compiler` is Dynamo's callback for the `torch.compile` call around the user's `step`.
        `masked` pairs each pruned weight with its `Mask`, which says which entries are kept.
        """
        updated = [(weight, mask) for weight, mask in masked if weight.grad is not None]
        weights = [weight for weight, _ in updated]
        # Boolean tensors with each weight's device and layout. True means that an entry is kept.
        masks = [mask.kept_like(weight) for weight, mask in updated]
        update = _sgd_update if isinstance(optimizer, SGD) else inspect.unwrap(type(optimizer).step)
        with torch.no_grad(), contextlib.ExitStack() as stack:
            self._make_groups_traceable(optimizer, stack)
            # Call the function with the backend and options of that `torch.compile` call.
            call_under(compiler, self._function, update, optimizer, weights, masks)
        torch.autograd.graph.increment_version(weights)
        for weight, mask in updated:
            # Record that the weight matches its mask. `version_of` changes with every write, so the
            # next step checks the weight again only if something else has written to it.
            mask.agreed = version_of(weight)

    def _make_groups_traceable(self, optimizer: Optimizer, stack: contextlib.ExitStack) -> None:
        """Turn scheduled hyperparameters into tensors, and so graph inputs, until `stack` exits."""
        for index, group in enumerate(optimizer.param_groups):
            keys = [key for key in _SCHEDULED if key in group]
            if isinstance(optimizer, SGD):
                keys += [key for key in _SCHEDULED_IN_SGD if group[key] != 0]
            changes = {key: self._as_tensor(group[key], (index, key, 0)) for key in keys}
            # `foreach` is the default on GPUs, and rejects hyperparameters that are tensors.
            changes["foreach"] = False
            stack.callback(group.update, {key: group[key] for key in changes})
            group.update(changes)

    def _as_tensor(self, value: Any, cache_key: tuple[int, str, int]) -> Any:
        """Return a number as the reusable tensor for `cache_key`, or a tuple as such tensors."""
        if isinstance(value, (tuple, list)):
            return tuple(self._as_tensor(item, (*cache_key[:2], i)) for i, item in enumerate(value))
        if isinstance(value, Tensor):
            return value
        if cache_key not in self._scalars:
            # Use float64, like a Python float. In float32, 1 - 0.999 has a relative error of 1e-5.
            self._scalars[cache_key] = torch.zeros((), dtype=torch.float64, device="cpu")
        return self._scalars[cache_key].fill_(float(value))
