"""The weights that distillation trains, and their optimizer.

The *student* is the pruned model, whose *masks* mark the entries that pruning kept. Training
changes float32 copies of its weights. Afterwards, the real weights move some *fraction* of the way
to those copies: 0 keeps the starting values, and 1 takes the trained ones.

In a job of several ranks, DDP averages the copies' gradients. A weight that FSDP has *sharded* is
different in two ways. Each rank copies only its own shard. And FSDP computes only with the real
parameters, so the copy is written into the parameter before each pass.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asp.distributed import fsdp
from asp.distributed.processes import from_every_process, has_peers
from asp.distributed.sharding import broadcast, gather_full, is_sharded, local_shard
from asp.state import model_state
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Weight, substituted_weights, weights_of

_FLOAT16_LOSS_SCALE = 256.0


class _Copies(nn.Module):
    """Holds the copies as the parameters of a module, which is what DDP needs."""

    def __init__(self, copies: list[nn.Parameter]) -> None:
        super().__init__()
        self.copies = nn.ParameterList(copies)

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


class Student:
    """The model's trainable weights. All methods are collective.

    Attributes:
        parameters: The model's own parameters that are trained, by name.
        start, trained: For each of those, this rank's values before training, and now.
        kept: For each of them that is pruned, this rank's part of its boolean mask.
    """

    def __init__(self, model: nn.Module, transaction: Transaction) -> None:
        self.model, self._weights = model, weights_of(model)
        self.masks = {weight.name: mask for weight, mask in model_state.masked_weights(model)}
        if len(set(from_every_process(tuple(self.masks)))) > 1:
            raise ValueError(
                "the ranks have pruned different layers. Prune the same on every rank."
            )
        tensors = {weight.name: weight.tensor for weight in self._weights}
        for name, mask in self.masks.items():
            mask.require_pattern(tensors[name], "distilling")  # It raises if the zeros are gone.
        # If the user froze all the masked weights, as for inference, `requires_grad` is ignored.
        is_frozen = not any(tensors[name].requires_grad for name in self.masks)
        # Embeddings and heads are left out: pruning did not change them, and they overfit.
        self.parameters = {
            name: tensor
            for name, tensor in tensors.items()
            if name in self.masks or (tensor.dim() == 1 and tensor.is_floating_point())
            if tensor.requires_grad or is_frozen
        }
        self.start: dict[str, Tensor] = {}
        self.kept: dict[str, Tensor] = {}
        self.trained: dict[str, nn.Parameter] = {}
        for name, parameter in self.parameters.items():
            self._add(name, parameter, transaction)
        self._sharded = {name: p for name, p in self.parameters.items() if is_sharded(p)}
        self._copies: nn.Module = _Copies(
            [x for n, x in self.trained.items() if n not in self._sharded]
        )
        if has_peers() and len(self._sharded) < len(self.trained):
            # A batch may leave weights unused, such as some experts of a mixture-of-experts layer.
            self._copies = DistributedDataParallel(self._copies, find_unused_parameters=True)
        self._sizes = self._typical_sizes()
        can_fuse = all(tensor.device.type in ("cpu", "cuda") for tensor in self.trained.values())
        groups = [{"params": [tensor]} for tensor in self.trained.values()]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=can_fuse)
        has_float16 = any(tensor.dtype is torch.float16 for tensor in tensors.values())
        self.loss_scale = _FLOAT16_LOSS_SCALE if has_float16 else 1.0

    def _add(self, name: str, parameter: Tensor, transaction: Transaction) -> None:
        start = local_shard(parameter.detach())
        kept = local_shard(self.masks[name].kept_like(parameter)) if name in self.masks else None
        if is_sharded(parameter):
            start = transaction.save_values(start)
        elif has_peers():  # The ranks may have pruned on different data. All start as rank 0.
            start = broadcast(start.clone(), group=None)
            kept = None if kept is None else broadcast(kept.clone(), group=None)
        self.start[name] = start
        if kept is not None:
            self.kept[name] = kept
        dtype = torch.promote_types(start.dtype, torch.float32)
        self.trained[name] = nn.Parameter(start.to(local_shard(parameter).device, dtype, copy=True))

    def _typical_sizes(self) -> list[float]:
        """Return each pruned weight's root mean square, and their median for biases and norms."""
        sizes = {}
        for name in self.kept:
            parameter = self.parameters[name]
            values = gather_full(parameter) if is_sharded(parameter) else self.start[name]
            sizes[name] = values.float().square().mean().sqrt().item()
        median = sorted(sizes.values())[(len(sizes) - 1) // 2]
        return [sizes.get(name, median) for name in self.trained]

    def set_learning_rate(self, rate: float, is_relative: bool) -> None:
        """Set the rate of all tensors. A relative rate is a fraction of each one's typical size."""
        for group, size in zip(self.optimizer.param_groups, self._sizes, strict=True):
            group["lr"] = rate * size if is_relative else rate

    @contextlib.contextmanager
    def at(self, fraction: float) -> Iterator[None]:
        """Make the model run with values `fraction` of the way to the trained ones."""
        swaps = []
        for weight in self._weights:
            if weight.name in self._sharded:
                overwrite(local_shard(weight.tensor), self._interpolate(weight.name, fraction))
            elif not is_sharded(weight.tensor):
                values = weight.tensor.detach()
                if weight.name in self.trained:
                    values = self._interpolate(weight.name, fraction)
                swaps.append((weight, values.to(weight.tensor.dtype)))
        try:
            with substituted_weights(swaps):
                yield
        finally:
            fsdp.reshard(self.model)  # Or FSDP would keep using its gathered copies.

    def _interpolate(self, name: str, fraction: float) -> Tensor:
        trained = self.trained[name]
        return trained if fraction == 1 else self.start[name].to(trained).lerp(trained, fraction)

    def step(self, compute_loss: Callable[[], Tensor], check: Callable[[float], None]) -> float:
        """Take one optimizer step, and return the mean of the ranks' losses.

        `check` gets that mean before the backward pass. If float16 gradients overflow, the loss
        scale is lowered instead of taking the step.
        """
        # The backward pass is inside `at`, as activation checkpointing runs the layers again.
        with self.at(1), self._collecting_sharded_gradients():
            loss = self._copies(compute_loss)
            losses = from_every_process(loss.item())
            check(mean := sum(losses) / len(losses))
            # Adam is invariant to the scale of its gradients, so they need no unscaling.
            inputs = None if self._sharded else list(self.trained.values())
            (loss * self.loss_scale).backward(inputs=inputs)
        gradients = {name: t.grad for name, t in self.trained.items() if t.grad is not None}
        for name in gradients.keys() & self.kept.keys():
            gradients[name].mul_(self.kept[name].view(torch.uint8))  # Adam then keeps the zeros.
        if all(from_every_process(bool(nn.utils.get_total_norm(gradients.values()).isfinite()))):
            self.optimizer.step()
        elif self.loss_scale > 1:
            self.loss_scale /= 4
        else:
            name = max(gradients, key=lambda key: gradients[key].norm().nan_to_num(math.inf).item())
            raise ValueError(f"{name!r} has a NaN or inf gradient. The model is left as it was.")
        self.optimizer.zero_grad()
        return mean

    @contextlib.contextmanager
    def _collecting_sharded_gradients(self) -> Iterator[None]:
        """Hand FSDP's gradients to the copies, and leave the real parameters as they were."""
        shards = [weight.tensor for weight in self._weights if is_sharded(weight.tensor)]
        before = [(shard.grad, shard.requires_grad) for shard in shards]
        try:
            for shard in shards:
                shard.grad = None
            for shard in self._sharded.values():
                shard.requires_grad_()
            yield
            for name, shard in self._sharded.items():
                if shard.grad is not None:
                    self.trained[name].grad = local_shard(shard.grad).to(self.trained[name])
        finally:
            for shard, (gradient, requires_grad) in zip(shards, before, strict=True):
                shard.requires_grad_(requires_grad).grad = gradient

    def write_back(self, fraction: float, transaction: Transaction) -> None:
        """Move the model's own weights `fraction` of the way to the trained ones, and commit."""
        with torch.no_grad():
            for name, trained in self.trained.items():
                trained.copy_(self._interpolate(name, fraction))
        for weight in self._weights:
            if weight.name in self.kept:
                self._adopt_mask(weight)
        transaction.finish(self._overwrite_weights)  # If interrupted, it is run again.

    def _adopt_mask(self, weight: Weight) -> None:
        """Replace the weight's mask, if training used that of rank 0 or of a checkpoint."""
        mask, kept = self.masks[weight.name], self.kept[weight.name]
        if not torch.equal(local_shard(mask.kept), kept):
            mask = self.masks[weight.name] = dataclasses.replace(
                mask, kept=mask.kept.clone(), agreed=None
            )
            local_shard(mask.kept).copy_(kept)
            model_state.set_mask(weight, mask)

    def _overwrite_weights(self) -> None:
        # A second run must give the same result, so this must not read the model's weights.
        for name, trained in self.trained.items():
            overwrite(local_shard(self.parameters[name]), trained)
            if name in self.kept:
                self.masks[name].zero_pruned(self.parameters[name])
