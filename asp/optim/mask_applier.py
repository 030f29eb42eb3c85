"""Keeps one optimizer's parameters on their masks."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asp._compat.modules import parameters_in
from asp.distributed.sharding import copy_to_replicas, local, on_any_rank
from asp.graph.shallow_clone import shallow_clone
from asp.optim import dcp
from asp.optim.mask_updater import MaskUpdater, Progress
from asp.state import model_state, replicas
from asp.state.mask import Mask
from asp.state.versions import leave_file, version_of


class MaskApplier:
    def __init__(self) -> None:
        self.updater = MaskUpdater()
        self._bound: list[tuple[Tensor, Mask]] = []
        self._bound_for: Hashable = None
        self._refusal: str | None = None  # why the optimizer must not take a step
        self._shared: weakref.WeakSet[Mask] | None = None  # with DDP's other ranks
        self.was_rehearsed = self.was_resumed = False  # by torch.distributed.checkpoint

    def bound(self, optimizer: Optimizer) -> list[tuple[Tensor, Mask]]:
        """The optimizer's masked parameters, whenever they were pruned or added."""
        ids = list(map(id, parameters_of(optimizer)))
        situation = (model_state.generation(), *ids)
        if situation != self._bound_for:
            masked = model_state.masked_parameters()
            self._bound = [masked[each] for each in dict.fromkeys(ids) if each in masked]
            self._bound_for = situation
            self._refusal = _reason_to_refuse(parameters_of(optimizer))
            for weight, _ in self._bound:
                leave_file(weight)
        return self._bound

    def check_weights(self, optimizer: Optimizer) -> None:
        """Before a step: notice weights that were replaced since the last one."""
        if self.was_resumed:
            if dcp.lacks_masks(parameters_of(optimizer), self.bound(optimizer)):
                dcp.refuse_policy(self.updater.policy)
                dcp.adopt_zeros(parameters_of(optimizer))
                self.updater.progress = Progress()
            self.was_resumed = False
        if replicas.has_peers():
            self._share_new_masks(optimizer)
        bound = self.bound(optimizer)
        if self._refusal is not None:
            self._bound_for = None  # look again at the next step, in case the user has fixed it
            raise RuntimeError(self._refusal)
        # Following a sharded weight takes all ranks, whichever of them saw it change.
        written = on_any_rank(
            [version_of(weight) != mask.agreed for weight, mask in bound],
            [each for each, _ in bound],
        )
        lost = [
            (weight, mask)
            for (weight, mask), is_written in zip(bound, written, strict=True)
            if is_written and not mask.follow(weight)
        ]
        if lost:
            others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
            warnings.warn(
                f"{lost[0][1].name!r}{others} changed outside the optimizer and lost the "
                f"{lost[0][1].pattern} pattern, so asp applies the old mask again. After loading "
                "dense weights, call asp.prune_model to choose new masks, or asp.remove_masks to "
                "train dense.",
                stacklevel=2,
            )
        for weight, mask in lost:
            mask.apply(weight)

    def mask_weights(self, optimizer: Optimizer) -> None:
        """After a step. Masking gradients would not do: momentum and Muon move pruned entries."""
        for weight, mask in self.bound(optimizer):
            if weight.grad is not None or version_of(weight) != mask.agreed:
                mask.apply(weight)

    def mask_gradients(self, optimizer: Optimizer) -> None:
        for weight, mask in self.bound(optimizer):
            if weight.grad is not None:
                local(weight.grad).masked_fill_(~local(mask.kept_like(weight)), 0)

    def _share_new_masks(self, optimizer: Optimizer) -> None:
        """At the first step even with none, since the first rank alone may have loaded some."""
        if self._shared is None or any(m not in self._shared for _, m in self.bound(optimizer)):
            for wrapper in replicas.wrappers_of(parameters_of(optimizer)):
                replicas.share(wrapper)
            for weight, mask in self.bound(optimizer):
                for each in (weight, mask.kept_like(weight)):
                    copy_to_replicas(each)
            self._shared = weakref.WeakSet(mask for _, mask in self.bound(optimizer))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def bypassed_masks(parameters: list[Tensor]) -> list[tuple[nn.Module, str, Mask]]:
    """Masks of weights that are now computed from `parameters`, as under a later `weight_norm`."""
    ids = set(map(id, parameters))
    return [
        (module, attribute, mask)
        for module, helper in model_state.live_helpers()
        for attribute, mask in helper.masks.items()
        if attribute not in parameters_in(module)
        and any(id(each) in ids for each in module.parameters() if each.dim() > 1)
    ]


def _reason_to_refuse(parameters: list[Tensor]) -> str | None:
    if call := next(filter(None, map(model_state.replaced_by, parameters)), None):
        return (
            f"{call} has replaced parameters of this optimizer, so a step would not change the "
            "model. Make a new optimizer after asp.unpack(model)."
        )
    for module, attribute, mask in bypassed_masks(parameters):
        if not _stays_masked(module, attribute, mask):
            return (
                f"{mask.name!r} is now computed by a parametrization or a hook, so training would "
                "fill its zeros. Remove the parametrization, or call asp.remove_masks on that "
                "layer to train it dense."
            )
    return None


@torch.no_grad()
def _stays_masked(module: nn.Module, attribute: str, mask: Mask) -> bool:
    """Whether the underlying parameter has the mask, and the computed weight keeps its zeros."""
    if not any(own is mask for _, own in model_state.masked_weights(module)):
        return False
    # On a copy of the module, because spectral_norm updates buffers as it runs.
    return mask.covers(getattr(shallow_clone(module), attribute))
