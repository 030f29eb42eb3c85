"""The optimizer's update and the masks as one FX graph.

Dynamo breaks the graph around `Optimizer.step`, so a hook would land in a graph of its own. Here
the bare update and the masks are one function, which the enclosing `torch.compile` compiles.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim

from asp._compat.dynamo import call_under
from asp.distributed.sharding import is_sharded
from asp.state.mask import Mask
from asp.state.versions import version_of

_UNWRAPPED = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)
_SCHEDULED = ("lr", "betas")
_SCHEDULED_IN_SGD = ("momentum", "weight_decay")  # a zero stays a number, and turns its term off


def _update_and_mask(
    update: Callable[..., Any],
    optimizer: optim.Optimizer,
    weights: list[Tensor],
    masks: list[Tensor],
) -> None:
    update(optimizer)
    for weight, mask in zip(weights, masks, strict=True):
        # A select: multiplying would keep NaN and make -0.0.
        weight.copy_(torch.where(mask, weight, 0.0))


def _sgd_update(optimizer: optim.Optimizer) -> None:
    """torch's SGD passes its rates as `alpha=`, which Inductor cannot fuse or take as inputs."""
    for group in optimizer.param_groups:
        momentum = group["momentum"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            change = -weight.grad if group["maximize"] else weight.grad
            if isinstance(group["weight_decay"], Tensor):
                change = change + group["weight_decay"] * weight
            if isinstance(momentum, Tensor):
                state = optimizer.state[weight]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = change.clone()
                else:
                    state["momentum_buffer"].mul_(momentum).add_((1 - group["dampening"]) * change)
                velocity = state["momentum_buffer"]
                change = change + momentum * velocity if group["nesterov"] else velocity
            weight.sub_(group["lr"] * change)


class CompiledUpdate:
    def __init__(self) -> None:
        # Dynamo caches by code object, and stops compiling one that has served too many callers.
        self._function = types.FunctionType(_update_and_mask.__code__.replace(), globals())
        self._scalars: dict[tuple[int, str, int], Tensor] = {}

    @staticmethod
    def supports(optimizer: optim.Optimizer) -> bool:
        update = inspect.unwrap(type(optimizer).step)
        return any(update is inspect.unwrap(known.step) for known in _UNWRAPPED) and not any(
            group.get("fused")
            or group.get("differentiable")
            or any(map(is_sharded, group["params"]))
            for group in optimizer.param_groups
        )

    def run(
        self, compiler: Any, optimizer: optim.Optimizer, bound: list[tuple[Tensor, Mask]]
    ) -> None:
        updated = [(weight, mask) for weight, mask in bound if weight.grad is not None]
        weights = [weight for weight, _ in updated]
        masks = [mask.kept_like(weight) for weight, mask in updated]
        is_sgd = isinstance(optimizer, optim.SGD)
        update = _sgd_update if is_sgd else inspect.unwrap(type(optimizer).step)
        with torch.no_grad(), self._traceable_groups(optimizer):
            call_under(compiler, self._function, update, optimizer, weights, masks)
        torch.autograd.graph.increment_version(weights)
        for weight, mask in updated:
            mask.agreed = version_of(weight)

    @contextlib.contextmanager
    def _traceable_groups(self, optimizer: optim.Optimizer) -> Iterator[None]:
        """Scheduled numbers become tensors, so that they are graph inputs and not constants."""
        originals = []
        try:
            for index, group in enumerate(optimizer.param_groups):
                keys = [key for key in _SCHEDULED if key in group]
                if isinstance(optimizer, optim.SGD):
                    keys += [key for key in _SCHEDULED_IN_SGD if group[key] != 0]
                changes = {key: self._as_tensor(group[key], (index, key, 0)) for key in keys}
                changes["foreach"] = False  # a GPU's default, which rejects these tensors
                originals.append((group, {key: group[key] for key in changes}))
                group.update(changes)
            yield
        finally:
            for group, original in originals:
                group.update(original)

    def _as_tensor(self, value: Any, slot: tuple[int, str, int]) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(self._as_tensor(each, (*slot[:2], at)) for at, each in enumerate(value))
        if isinstance(value, Tensor):
            return value
        if slot not in self._scalars:
            # As exact as the Python float: float32 would put 1 - 0.999 off by 1e-5 of itself.
            self._scalars[slot] = torch.zeros((), dtype=torch.float64, device="cpu")
        return self._scalars[slot].fill_(float(value))
