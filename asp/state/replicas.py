"""Gives every replica of a `DistributedDataParallel` (DDP) model the masks of the first rank.

DDP copies the weights once, and after that only averages gradients. Ranks with different masks
would therefore drift apart without any error. A function marked "collective" must be called on
every rank. A `Mask` holds a weight's pruning state, including `kept`, a boolean tensor that is True
at the entries that are not pruned.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asp._compat.modules import children_in
from asp.distributed.sharding import broadcast, is_sharded
from asp.state import model_state
from asp.state.live_objects import live_instances
from asp.state.mask import Mask

# The process group across which each mask has been shared.
_groups: weakref.WeakKeyDictionary[Mask, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def share_first_ranks_result(model: nn.Module) -> None:
    """After a change to `model`, copy the first rank's masks and tensors to all ranks. Collective.

    This does nothing unless the model is, or contains, a DDP wrapper.
    """
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            broadcast_masks_and_weights(module, even_unmasked=True)


def wrappers_of(parameters: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """Return the DDP wrappers that hold `parameters`, in the same order on every rank."""
    wrappers = live_instances(DistributedDataParallel)
    owners = {id(parameter): ddp for ddp in wrappers for parameter in _replicated(ddp)}
    return list(dict.fromkeys(owners[key] for key in map(id, parameters) if key in owners))


def broadcast_masks_and_weights(
    wrapper: DistributedDataParallel, *, even_unmasked: bool = False
) -> None:
    """Copy the first rank's masks, parameters and buffers to every rank. Collective.

    Tensors without a mask are copied too. They can differ between ranks, because pruning may
    reorder channels or fine-tune the model on each rank's own data.

    If the first rank has no masks at all, nothing is copied unless `even_unmasked` is true.
    """
    group, parameters = wrapper.process_group, _replicated(wrapper)
    masks = {key: mask for key, (_, mask) in model_state.masked_parameters().items()}
    # Send all fields of the masks except `kept` in one pickled list, with None for a parameter that
    # has no mask. The loop below then sends the `kept` tensors one by one.
    first_masks = [_without_tensor(masks.get(id(weight)), weight) for weight in parameters]
    dist.broadcast_object_list(first_masks, group=group, group_src=0)

    new_masks: list[tuple[Tensor, Mask]] = []
    for parameter, first_mask in zip(parameters, first_masks, strict=True):
        mask = masks.get(id(parameter))
        if first_mask is None and mask is not None:
            raise RuntimeError(
                f"{mask.name!r} has a mask on this rank but none on the first rank. Prune the same "
                "layers on every rank."
            )
        if first_mask is None:
            continue
        if mask is None:
            first_mask.kept = broadcast(torch.empty_like(parameter, dtype=torch.bool), group)
            new_masks.append((parameter, first_mask))
        else:
            first_mask.kept = broadcast(mask.kept_like(parameter).clone(), group)
            mask.copy_from(first_mask)
        _groups[mask or first_mask] = weakref.ref(group)
    if new_masks:
        model_state.attach_masks(new_masks, wrapper)
    if even_unmasked or any(first_masks):
        for tensor in (*parameters, *_replicated(wrapper, "named_buffers")):
            broadcast(tensor, group)


def first_replicas_choice(mask: Mask, kept: Tensor) -> Tensor:
    """Return the first rank's `kept`, a proposed next boolean tensor for `mask`. Collective.

    If the mask was never shared between ranks, return this rank's `kept`.
    """
    group = _groups[mask]() if mask in _groups else None
    return kept if group is None else broadcast(kept, group)


def _without_tensor(mask: Mask | None, parameter: Tensor) -> Mask | None:
    """Return an up-to-date copy of the mask with an empty `kept`, which is cheap to pickle."""
    if mask is None:
        return None
    mask.sync_with(parameter)  # A loaded checkpoint may have moved the zeros, so follow them.
    # `changed` is the fraction of the mask's entries that its last update in training flipped. It
    # may be a tensor on this rank's device.
    changed = None if mask.changed is None else float(mask.changed)
    return dataclasses.replace(mask, kept=torch.empty(0, device="cpu"), changed=changed)


def _replicated(wrapper: DistributedDataParallel, getter: str = "named_parameters") -> list[Tensor]:
    """Return the parameters (or buffers) that DDP keeps identical on all ranks."""
    # `wrappers_of` finds wrappers through the garbage collector, so it may pass one whose
    # constructor failed before setting its attributes.
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    named = getattr(wrapper.module, getter)() if "module" in children_in(wrapper) else ()
    return [tensor for name, tensor in named if name not in ignored and not is_sharded(tensor)]
