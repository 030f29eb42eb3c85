"""Functions that work on both DTensors, called *sharded* here, and all other (*plain*) tensors.

Importing this module does not import DTensor, which some builds of torch lack. A DTensor can exist
only after the user has imported it. A function marked "collective" must be called on every rank.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from asp._compat.distributed import local_part


def is_sharded(tensor: object) -> bool:
    """Return whether `tensor` is a DTensor, even one that is only replicated."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard, without copying it. A plain tensor is returned as it is."""
    return local_part(tensor) if is_sharded(tensor) else tensor


def gather_full(tensor: Any) -> Tensor:
    """Gather all shards into one plain tensor. A plain tensor is returned as it is. Collective."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    gathered = _to_mesh_device(tensor.detach(), tensor).full_tensor()
    if hasattr(gathered, "wait"):
        gathered = gathered.wait()
    return gathered.contiguous().to(local_shard(tensor).device)  # type: ignore[no-any-return]


def shard_like(values: Tensor, like: Any) -> Tensor:
    """Return `values` sharded in the same way as `like`, or unsharded if `like` is plain.

    Each rank takes its shard from its own `values`. Collective if `values` must be resharded.
    """
    if is_sharded(values):
        has_same_layout = is_sharded(like) and _layout(values) == _layout(like)
        return values if has_same_layout else shard_like(gather_full(values), like)
    return _distribute(values, like, source=None) if is_sharded(like) else values


def shard_from_first_rank(values: Tensor, like: Any) -> Tensor:
    """Shard the first rank's `values` in the same way as `like`. Collective."""
    return _distribute(values, like, source=0) if is_sharded(like) else values


def on_any_rank(flags: list[bool], tensors: list[Any]) -> list[bool]:
    """Return whether each `flags[i]` is true on any rank that shares `tensors[i]`. Collective.

    The flag of a plain tensor is returned unchanged.
    """
    flags, indices_by_mesh = list(flags), dict[Any, list[int]]()
    for index, tensor in enumerate(tensors):
        if is_sharded(tensor):
            indices_by_mesh.setdefault(tensor.device_mesh, []).append(index)
    for mesh, indices in indices_by_mesh.items():
        own_flags = [flags[index] for index in indices]
        counts = torch.tensor(own_flags, dtype=torch.int32, device=mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(counts, group=group)
        for index, count in zip(indices, counts.tolist(), strict=True):
            flags[index] = count > 0
    return flags


def from_first_rank(value: Any, like: Any) -> Any:
    """Return the `value` of the first rank in the device mesh of the DTensor `like`. Collective."""
    box = [value]
    for group in like.device_mesh.get_all_groups():
        torch.distributed.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def copy_to_replicas(tensor: Any) -> None:
    """Copy each shard from the first rank that holds it to the others that do. Collective.

    Several ranks hold the same shard in hybrid sharding (HSDP). A plain tensor is left alone.
    """
    for dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        if placement.is_replicate():
            mesh = tensor.device_mesh
            broadcast(local_shard(tensor), mesh.get_group(dim), mesh.device_type)


@torch.no_grad()
def broadcast(tensor: Tensor, group: Any, device: str | None = None) -> Tensor:
    """Overwrite `tensor` with that of the group's first rank, and return it. Collective."""
    # Receive into a copy, and write only if the values differ. A write raises the tensor's version
    # counter, which would make a pending backward pass fail.
    received = tensor.detach().to(device, copy=True).contiguous()
    torch.distributed.broadcast(received, group=group, group_src=0)
    received = received.to(tensor.device)
    return tensor if torch.equal(tensor, received) else tensor.copy_(received)


def is_first_rank(like: Any) -> bool:
    """Return whether this is the first rank in the device mesh of the DTensor `like`."""
    return not any(like.device_mesh.get_coordinate())


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.device_mesh, tensor.placements


def _to_mesh_device(tensor: Any, like: Any) -> Any:
    return tensor.to(like.device_mesh.device_type)  # FSDP may have offloaded it to the CPU.


def _distribute(values: Tensor, like: Any, source: int | None) -> Tensor:
    """Shard the `values` of rank `source`. If that is None, each rank uses its own values."""
    from torch.distributed.tensor import distribute_tensor

    full = _to_mesh_device(values.detach(), like).clone(memory_format=torch.contiguous_format)
    view = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=source)
    # Copy the shard out, because a view would keep the full tensor in memory.
    sharded = torch.empty_like(like, dtype=values.dtype, requires_grad=False)
    local_shard(sharded).copy_(local_shard(view))
    return sharded
