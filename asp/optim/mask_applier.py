"""Keeps one optimizer's parameters on their masks."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Hashable

from torch import Tensor
from torch.optim import Optimizer

from asp.distributed.sharding import copy_to_replicas, local, on_any_rank
from asp.model import replicas, state
from asp.model.mask import Mask
from asp.model.versions import leave_file, version_of
from asp.optim import dcp
from asp.optim.mask_updater import MaskUpdater, Progress


class MaskApplier:
    def __init__(self) -> None:
        self.updater = MaskUpdater()
        self._bound: list[tuple[Tensor, Mask]] = []
        self._bound_for: Hashable = None
        self._replacement: str | None = None  # the call that took one of them out of its model
        self._shared: weakref.WeakSet[Mask] | None = None  # with DDP's other ranks
        self.was_rehearsed = self.was_resumed = False  # by torch.distributed.checkpoint

    def bound(self, optimizer: Optimizer) -> list[tuple[Tensor, Mask]]:
        """The optimizer's masked parameters, whenever they were pruned or added."""
        ids = list(map(id, parameters_of(optimizer)))
        situation = (state.generation(), *ids)
        if situation != self._bound_for:
            masked = state.masked_parameters()
            self._bound = [masked[each] for each in dict.fromkeys(ids) if each in masked]
            self._bound_for = situation
            self._replacement = next(
                filter(None, map(state.replaced_by, parameters_of(optimizer))), None
            )
            for weight, _ in self._bound:
                leave_file(weight)
            for module, mask in state.bypassed_masks():
                if not set(ids).isdisjoint(map(id, module.parameters())):
                    warnings.warn(
                        f"{mask.name!r} is now computed by a parametrization or a hook, so its "
                        "mask cannot be kept. Remove that, then call asp.apply_masks(model).",
                        stacklevel=2,
                    )
        return self._bound

    def check_weights(self, optimizer: Optimizer) -> None:
        """Before a step: notice weights that were replaced since the last one."""
        if self.was_resumed:
            self.was_resumed = False
            if dcp.lacks_masks(parameters_of(optimizer), self.bound(optimizer)):
                dcp.adopt_zeros(parameters_of(optimizer))
                self.updater.progress = Progress()
        if replicas.has_peers():
            self._share_new_masks(optimizer)
        bound = self.bound(optimizer)
        if self._replacement is not None:
            raise RuntimeError(
                f"{self._replacement} has replaced parameters of this optimizer, so a step would "
                "not change the model. Make a new optimizer after asp.unpack(model)."
            )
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
