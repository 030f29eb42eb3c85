"""Give the replicas of `DistributedDataParallel` the masks of its first rank.

DDP copies weights once, and then only averages gradients. Ranks that masked differently would
drift apart in silence.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asp._compat.modules import children_in
from asp.distributed.sharding import broadcast, is_sharded
from asp.state import model_state
from asp.state.holders import live_instances
from asp.state.mask import Mask

_groups: weakref.WeakKeyDictionary[Mask, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def has_peers() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [each for each in model.modules() if isinstance(each, DistributedDataParallel)]


def wrappers_of(parameters: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """In the order of `parameters`, which is the same on every rank."""
    if not has_peers():
        return []
    found = live_instances(DistributedDataParallel)
    owners = {id(each): wrapper for wrapper in found for each in _replicated(wrapper)}
    return list(dict.fromkeys(owners[id(each)] for each in parameters if id(each) in owners))


def share(wrapper: DistributedDataParallel, *, even_unmasked: bool = False) -> None:
    """Every rank takes the first one's masks, and its values. Collective.

    All values, since a rank may have permuted or distilled by data of its own.
    """
    group, parameters = wrapper.process_group, _replicated(wrapper)
    masks = {key: mask for key, (_, mask) in model_state.masked_parameters().items()}
    outlines: list[Any] = [_outline(masks.get(id(each)), each) for each in parameters]
    torch.distributed.broadcast_object_list(outlines, group=group, group_src=0)

    new: list[tuple[Tensor, Mask]] = []
    for parameter, outline in zip(parameters, outlines, strict=True):
        own = masks.get(id(parameter))
        if outline is None and own is not None:
            raise RuntimeError(
                f"{own.name!r} has a mask on this rank and none on the first. Prune the same "
                "layers on every rank."
            )
        if outline is None:
            continue
        kept = torch.empty_like(parameter, dtype=torch.bool)
        outline.kept = broadcast(kept if own is None else own.kept_like(parameter).clone(), group)
        if own is None:
            new.append((parameter, outline))
        else:
            own.take_over(outline)
        _groups[own or outline] = weakref.ref(group)
    if new:
        model_state.place_masks(new, wrapper)
    if even_unmasked or any(outlines):
        for tensor in (*parameters, *_replicated(wrapper, "named_buffers")):
            broadcast(tensor, group)


def agreed_on(mask: Mask, kept: Tensor) -> Tensor:
    """The first replica's choice of a mask's next value. Collective."""
    group = _groups[mask]() if mask in _groups else None
    return kept if group is None else broadcast(kept, group)


def _outline(mask: Mask | None, parameter: Tensor) -> Mask | None:
    if mask is None:
        return None
    mask.follow(parameter)
    changed = None if mask.changed is None else float(mask.changed)
    return dataclasses.replace(mask, kept=torch.empty(0, device="cpu"), changed=changed)


def _replicated(wrapper: DistributedDataParallel, kind: str = "named_parameters") -> list[Tensor]:
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    named = getattr(wrapper.module, kind)() if "module" in children_in(wrapper) else ()
    return [each for name, each in named if name not in ignored and not is_sharded(each)]
