"""Tensors that torch.distributed has spread over ranks. Plain ones pass through unchanged.

Nothing here imports torch.distributed, which some builds lack: a DTensor exists only after the
user has imported it. Functions marked collective must be called on every rank.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from asp._compat.distributed import local_part


def is_sharded(tensor: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory and version."""
    return local_part(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Collective."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    gathered = _on_mesh(tensor.detach(), tensor).full_tensor()
    if hasattr(gathered, "wait"):
        gathered = gathered.wait()
    return gathered.contiguous().to(local(tensor).device)  # type: ignore[no-any-return]


def own_part(values: Tensor, like: Any) -> Tensor:
    """`values` laid out over the ranks as `like` is, each rank cutting its part from its own."""
    if is_sharded(values):
        is_alike = is_sharded(like) and _layout(values) == _layout(like)
        return values if is_alike else own_part(whole(values), like)
    return _spread(values, like, source=None) if is_sharded(like) else values


def first_ranks_part(values: Tensor, like: Any) -> Tensor:
    """As `own_part`, but all are cut from the first rank's values. Collective."""
    return _spread(values, like, source=0) if is_sharded(like) else values


def on_any_rank(flags: list[bool], tensors: list[Any]) -> list[bool]:
    """For each tensor, whether its flag is set on a rank that shares it. Collective."""
    flags, places = list(flags), dict[Any, list[int]]()
    for at, tensor in enumerate(tensors):
        if is_sharded(tensor):
            places.setdefault(tensor.device_mesh, []).append(at)
    for mesh, own in places.items():
        votes = torch.tensor([flags[at] for at in own], dtype=torch.int32, device=mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(votes, group=group)
        for at, count in zip(own, votes.tolist(), strict=True):
            flags[at] = count > 0
    return flags


def from_first_rank(value: Any, like: Any) -> Any:
    """The first rank's `value`, among those that share `like`. Collective."""
    box = [value]
    for group in like.device_mesh.get_all_groups():
        torch.distributed.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def copy_to_replicas(tensor: Any) -> None:
    """Ranks that hold the same part, as in hybrid sharding, take the first one's. Collective."""
    for dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        if placement.is_replicate():
            mesh = tensor.device_mesh
            broadcast(local(tensor), mesh.get_group(dim), mesh.device_type)


@torch.no_grad()
def broadcast(tensor: Tensor, group: Any, device: str | None = None) -> Tensor:
    """In place, from the group's first rank. Collective."""
    # Through a copy: changing a weight's version would spoil a backward pass that is still to come.
    received = tensor.detach().to(device, copy=True).contiguous()
    torch.distributed.broadcast(received, group=group, group_src=0)
    received = received.to(tensor.device)
    return tensor if torch.equal(tensor, received) else tensor.copy_(received)


def is_first_rank(like: Any) -> bool:
    return not any(like.device_mesh.get_coordinate())


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.device_mesh, tensor.placements


def _on_mesh(tensor: Any, like: Any) -> Any:
    return tensor.to(like.device_mesh.device_type)  # FSDP may offload shards to the CPU


def _spread(values: Tensor, like: Any, source: int | None) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    mine = _on_mesh(values.detach(), like).clone(memory_format=torch.contiguous_format)
    cut = distribute_tensor(mine, like.device_mesh, like.placements, src_data_rank=source)
    # A copy, or the part would keep the whole alive.
    spread = torch.empty_like(like, dtype=values.dtype, requires_grad=False)
    local(spread).copy_(local(cut))
    return spread
