"""Decides whether code outside torch may share a weight's memory, and so write to it unnoticed.

asp must notice writes to know when a weight's mask or its compressed copy is out of date.

Here a weight is "exported" if NumPy or a DLPack consumer has its memory. An "alias" is another
tensor with the same storage.

torch does not record a DLPack export. The only trace is a C++ reference from the DLPack capsule to
the tensor. So a weight counts as exported unless every alias and C++ reference has a harmless
explanation: a tensor that only Python holds, as in a `state_dict`, or an autograd graph. Finding
those Python tensors takes a "search" through the garbage collector's objects.
"""

from __future__ import annotations

import collections
import gc
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from asp._compat.tensors import alias_count, base_of, has_aliases, native_references
from asp._native import is_plain_tensor

# The most searches for one storage. A search is slow, because it visits every Python object.
_MAX_SEARCHES = 8


@dataclass
class _Aliases:
    """The Python tensors that shared one storage at the time of the last search."""

    searches: int = 0
    # How many parameters share the storage besides the weight. They are counted and not listed in
    # `tensors`, because `torch.utils.swap_tensors` rejects a parameter that has a weak reference.
    other_parameters: int = 0
    tensors: list[weakref.ref[Tensor]] = field(default_factory=list)


def may_be_exported(weight: Tensor) -> bool:
    """Return False only if it is certain that no code outside torch has the weight's memory."""
    storage = weight.untyped_storage()
    # `numpy()` makes the storage non-resizable for good, and its array holds an alias. So if both
    # signs are present, such an array may still be alive.
    if not storage.resizable() and has_aliases(weight):
        return True
    if not isinstance(weight, nn.Parameter):
        # Callers pass a parameter or the local shard of an FSDP parameter, so this is a shard. Its
        # aliases are FSDP's own views, and asp keeps no compressed copy of it that could go stale.
        return False
    if _is_accounted_for(weight):
        return False
    aliases = _aliases_of(storage)
    if has_aliases(weight) and aliases.searches < _MAX_SEARCHES:
        searches = aliases.searches
        _search()
        aliases.searches = searches + 1  # Count the search even if it missed this storage.
    return not _is_accounted_for(weight)


def reset_search_limit(weight: Tensor) -> None:
    """Allow `_MAX_SEARCHES` new searches for the weight's storage.

    Call this before compiling a model, since training may have used up the earlier searches.
    """
    _aliases_of(weight.untyped_storage()).searches = 0


def _is_accounted_for(weight: Tensor) -> bool:
    """Return whether known Python tensors and autograd explain all uses of the weight's storage."""
    # `unknown` counts the weight's aliases, and `references` the C++ references to the weight
    # itself. Each one that has a harmless explanation is subtracted below.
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
        # Each view holds one C++ reference to its base. So the views of aliases explain that many
        # references to the aliases, and any further reference may come from a DLPack capsule.
        if sum(map(native_references, tensors)) > len(bases) - views_of_weight:
            return False
        unknown -= len(tensors) + aliases.other_parameters
        references -= views_of_weight
    if not weight.requires_grad:
        return unknown == references == 0
    if unknown == 0 and torch.distributed.is_available() and torch.distributed.is_initialized():
        return True  # DistributedDataParallel has C++ references to the parameters that it trains.
    # A view that autograd has saved counts as one alias and one reference. Such a view cannot have
    # been exported, because DLPack rejects tensors that require a gradient. So equal counts are
    # taken to mean that only such views are left.
    return unknown == references


def _search() -> None:
    """Record the aliases of all parameters in one pass, since a `state_dict` aliases them all."""
    by_storage: dict[int, list[Tensor]] = collections.defaultdict(list)
    for tensor in gc.get_objects():
        if type(tensor) in (Tensor, nn.Parameter) and is_plain_tensor(tensor):
            try:
                by_storage[id(tensor.untyped_storage())].append(tensor)
            except (NotImplementedError, RuntimeError):
                continue  # A nested tensor or a `torch.func` tensor has no storage.
    for tensors in by_storage.values():
        parameters = sum(type(tensor) is nn.Parameter for tensor in tensors)
        if parameters and has_aliases(tensors[0]):
            aliases = _aliases_of(tensors[0].untyped_storage())
            aliases.searches += 1
            aliases.other_parameters = parameters - 1
            aliases.tensors = [weakref.ref(alias) for alias in tensors if type(alias) is Tensor]


def _aliases_of(storage: torch.UntypedStorage) -> _Aliases:
    """Return the search results for this storage, which are kept in an attribute on it."""
    return vars(storage).setdefault("asp_aliases", _Aliases())  # type: ignore[no-any-return]
