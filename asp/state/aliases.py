"""Whether code outside torch may hold a weight's memory, and so write to it unseen.

A DLPack capsule keeps a C++ reference to the tensor that it was made from, and leaves no other
trace. So a weight counts as exported unless each reference to its storage is accounted for: by a
tensor that only Python holds, as in a `state_dict`, or by an autograd graph.
"""

from __future__ import annotations

import collections
import gc
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.tensors import alias_count, base_of, has_aliases, native_references
from asp._native import has_memory

_MOST_SEARCHES = 8  # for one storage, because a search visits every Python object


@dataclass
class _Aliases:
    """The Python tensors that used one storage at the last search."""

    searches: int = 0
    other_parameters: int = 0  # only counted: `swap_tensors` refuses weakly referenced tensors
    tensors: list[weakref.ref[Tensor]] = field(default_factory=list)


def may_be_exported(weight: Tensor) -> bool:
    storage = weight.untyped_storage()
    # `numpy()` pins a storage's size, and its array holds a tensor from Python.
    if not storage.resizable() and has_aliases(weight):
        return True
    if not isinstance(weight, nn.Parameter):
        return False  # a shard, which FSDP has views of and which never gets a packed copy
    if _is_accounted_for(weight):
        return False
    aliases = _aliases_of(storage)
    if has_aliases(weight) and aliases.searches < _MOST_SEARCHES:
        searches = aliases.searches
        _search()
        aliases.searches = searches + 1
    return not _is_accounted_for(weight)


def renew_searches(weight: Tensor) -> None:
    """For a weight that is about to be compiled, as training may have used its searches up."""
    _aliases_of(weight.untyped_storage()).searches = 0


def _is_accounted_for(weight: Tensor) -> bool:
    unknown, references = alias_count(weight), native_references(weight)
    if unknown:
        aliases = _aliases_of(weight.untyped_storage())
        tensors = [
            tensor
            for tensor in (reference() for reference in aliases.tensors)
            if tensor is not None and tensor.untyped_storage() is weight.untyped_storage()
        ]
        bases = [base for base in map(base_of, tensors) if base is not None]
        views_of_weight = sum(base is weight for base in bases)
        if sum(map(native_references, tensors)) > len(bases) - views_of_weight:
            return False
        unknown -= len(tensors) + aliases.other_parameters
        references -= views_of_weight
    if not weight.requires_grad:
        return unknown == references == 0
    if unknown == 0 and torch.distributed.is_available() and torch.distributed.is_initialized():
        return True  # DistributedDataParallel refers to each parameter that it trains
    # A graph saves a view of the weight, which refers to the weight. `from_dlpack` refuses views
    # that require a gradient.
    return unknown == references


def _search() -> None:
    """For every parameter at once, since a `state_dict` has an alias of each."""
    by_storage: dict[int, list[Tensor]] = collections.defaultdict(list)
    for tensor in gc.get_objects():
        if type(tensor) in (Tensor, nn.Parameter) and has_memory(tensor):
            try:
                by_storage[id(tensor.untyped_storage())].append(tensor)
            except (NotImplementedError, RuntimeError):
                continue  # a nested or `torch.func` tensor has no storage
    for tensors in by_storage.values():
        parameters = sum(type(tensor) is nn.Parameter for tensor in tensors)
        if parameters and has_aliases(tensors[0]):
            aliases = _aliases_of(tensors[0].untyped_storage())
            aliases.searches += 1
            aliases.other_parameters = parameters - 1
            aliases.tensors = [weakref.ref(each) for each in tensors if type(each) is Tensor]


def _aliases_of(storage: Any) -> _Aliases:
    return vars(storage).setdefault("asp_aliases", _Aliases())  # type: ignore[no-any-return]
