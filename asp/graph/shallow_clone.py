"""Makes shallow clones: copies of a model that share its parameters but none of its other state.

asp traces models and runs trial forward passes, for example to export them. It does so on a clone,
so that the user's model never stores a tracer's fake values, and other threads can go on using it.
`copy.deepcopy` would not do: it fails on locks and open files, and it would copy whole tokenizers
and datasets that a model happens to refer to.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor, nn

from asp._compat import modules
from asp.distributed import fsdp
from asp.distributed.sharding import is_sharded

# Objects nested deeper than this, and the items of longer containers, are shared instead of copied.
# They are usually a vocabulary or a dataset, which a forward pass does not write to.
_MAX_DEPTH, _MAX_LENGTH = 8, 4096
# Objects of these libraries' classes may hold resources such as locks, so they are shared too.
_SHARED_LIBRARIES = ("asp", "torch", "logging", "threading", "accelerate")
# transformers collects a model's `hidden_states` output with forward hooks from this module.
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"


def shallow_clone(
    module: nn.Module, keep_hooks: bool = False, parameters: Mapping[int, object] | None = None
) -> nn.Module:
    """Return a copy that shares the parameters, but nothing else that a forward pass may write to.

    Args:
        module: The module to copy, with its submodules.
        keep_hooks: Whether the clone keeps the user's forward hooks. Pre-hooks are always kept,
            because some of them compute the weight, as in `torch.nn.utils.weight_norm`.
        parameters: Replacements for some parameters in the clone, by the parameter's `id`.
    """
    clone = _Cloner(keep_hooks).clone_module(module)
    if parameters:
        for table in map(modules.parameters_in, clone.modules()):
            table.update({name: parameters.get(id(old), old) for name, old in table.items()})
    return clone


def unsharded_clone(model: nn.Module, full_tensor: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return a clone of an FSDP model that runs on one rank, without communication.

    Each sharded parameter `p` is replaced by `full_tensor(p)`.
    """
    shards = filter(is_sharded, model.parameters())
    full = {id(shard): nn.Parameter(full_tensor(shard), shard.requires_grad) for shard in shards}
    return shallow_clone(model, parameters=full)


class _Cloner:
    """Copies each object only once, so that references shared in the model stay shared."""

    def __init__(self, keep_hooks: bool) -> None:
        self._keeps_hooks, self._copies = keep_hooks, dict[int, Any]()  # By the original's id.

    def clone_module(self, module: nn.Module) -> nn.Module:
        if id(module) not in self._copies:
            clone = self._copies[id(module)] = object.__new__(type(module))
            for name, value in list(vars(module).items()):
                # A table of hooks is copied, but the objects that registered the hooks are not.
                is_hook_table = name.startswith("_") and "hooks" in name
                vars(clone)[name] = copy.copy(value) if is_hook_table else self._copy(value)
            if "forward" in vars(clone):
                vars(clone)["forward"] = self._rebind(vars(clone)["forward"])
            # After `module.compile()`, calling the clone would otherwise run the original module.
            modules.drop_compiled_call(clone)
            fsdp.remove_fsdp_from_clone(clone)
            hooks = modules.forward_hooks(clone)
            for key, hook in list(hooks.items()):
                if self._keeps_hooks or getattr(hook, "__module__", "") == _OUTPUT_CAPTURING:
                    hooks[key] = self._copy(hook)
                else:
                    # A user's hook may log or collect outputs, so it must not see the clone's.
                    del hooks[key]
            # Buffers and submodules are copied even if there are more than _MAX_LENGTH of them.
            for table in (modules.buffers_in, modules.children_in):
                table(clone).update({name: self._copy(v) for name, v in table(module).items()})
        return self._copies[id(module)]  # type: ignore[no-any-return]

    def _rebind(self, wrapper: Any, depth: int = 0) -> Any:
        """Copy a function that wraps a bound `forward`, so that its closure calls the clone."""
        if not isinstance(wrapper, types.FunctionType) or depth > _MAX_DEPTH:
            return wrapper

        def rebind_cell(cell: types.CellType) -> types.CellType:
            if cell == types.CellType():  # An empty cell has no contents to read.
                return cell
            contents = cell.cell_contents
            if isinstance(getattr(contents, "__self__", contents), nn.Module):
                return types.CellType(self._copy(contents))
            return types.CellType(self._rebind(contents, depth + 1))

        closure = tuple(map(rebind_cell, wrapper.__closure__ or ()))
        rebound = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure
        )
        rebound.__kwdefaults__ = wrapper.__kwdefaults__
        vars(rebound).update(vars(wrapper))
        return rebound

    def _copy(self, value: Any, depth: int = 0) -> Any:
        """Return the clone's version of an attribute: a copy, or the value itself if shared."""
        if isinstance(value, nn.Module):
            return self.clone_module(value)
        if id(value) in self._copies or depth > _MAX_DEPTH:
            return self._copies.get(id(value), value)
        copy_child = functools.partial(self._copy, depth=depth + 1)
        if isinstance(value, Tensor):
            is_shared = isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value)
            if not is_shared and not value.requires_grad:
                self._copies[id(value)] = value.clone()
        elif isinstance(value, (dict, list, collections.deque, set)):
            container = self._copies[id(value)] = copy.copy(value)
            if len(value) <= _MAX_LENGTH and not isinstance(value, set):
                items = list(value.items() if isinstance(value, dict) else enumerate(value))
                for key, child in items:
                    if (child_copy := copy_child(child)) is not child:
                        container[key] = child_copy  # type: ignore[index]
        elif type(value) is tuple and len(value) <= _MAX_LENGTH:
            return tuple(map(copy_child, value))
        elif isinstance(value, tuple) and hasattr(value, "_make"):  # A namedtuple.
            return value._make(map(copy_child, value))
        elif isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, copy_child(value.__self__))
        elif type(value) is functools.partial:
            function, args = copy_child(value.func), copy_child(value.args)
            return functools.partial(function, *args, **value.keywords)
        elif _is_plain_object(value):
            duplicate = self._copies[id(value)] = cast(Any, type(value)).__new__(type(value))
            for name, child in list(getattr(value, "__dict__", {}).items()):
                vars(duplicate)[name] = copy_child(child)
            for slot in _slots(type(value)):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    slot.__set__(duplicate, copy_child(slot.__get__(value)))
        return self._copies.get(id(value), value)


def _slots(cls: type) -> list[types.MemberDescriptorType]:
    """Return the descriptors of the `__slots__` of a class and its bases."""
    members = (m for base in cls.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _is_plain_object(value: object) -> bool:
    """Return whether all of the object's state is in its attributes, and it holds no resource."""
    cls = type(value)
    return cls is types.SimpleNamespace or (
        cls.__new__ is object.__new__
        and (hasattr(value, "__dict__") or bool(_slots(cls)))
        and not isinstance(value, enum.Enum)
        and not hasattr(cls, "__del__")
        and all(base.__module__.partition(".")[0] not in _SHARED_LIBRARIES for base in cls.__mro__)
    )
