"""Copies of a model that a trial run may write to."""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from asp._compat.modules import (
    buffers_in,
    children_in,
    drop_compiled_call,
    forward_hooks,
    parameters_in,
)
from asp.distributed import fsdp
from asp.distributed.sharding import is_sharded

# Past these, it is a vocabulary or a trainer's data, and not what a forward pass keeps.
_DEEPEST, _LONGEST = 8, 4096
_SHARED_LIBRARIES = ("asp", "torch", "logging", "threading", "accelerate")
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"  # its hooks make `hidden_states`


def shallow_clone(module: nn.Module, keeps_hooks: bool = False) -> nn.Module:
    """A copy that shares the parameters, but none of what a forward pass may write to."""
    return _Copier(keeps_hooks).module(module)


def unsharded(model: nn.Module, values_of: Callable[[Tensor], Tensor]) -> nn.Module:
    """A stand-in that runs on one rank, with `values_of` each sharded parameter in its place."""
    plain = {
        id(each): nn.Parameter(values_of(each), each.requires_grad)
        for each in model.parameters()
        if is_sharded(each)
    }
    return with_parameters(shallow_clone(model), plain)


def with_parameters(twin: nn.Module, by_id: dict[int, Any]) -> nn.Module:
    for module in twin.modules():
        for name, parameter in parameters_in(module).items():
            parameters_in(module)[name] = by_id.get(id(parameter), parameter)
    return twin


class _Copier:
    def __init__(self, keeps_hooks: bool) -> None:
        self._keeps_hooks, self._copies = keeps_hooks, dict[int, Any]()

    def module(self, module: nn.Module) -> nn.Module:
        if id(module) not in self._copies:
            twin = self._copies[id(module)] = object.__new__(type(module))
            for name, value in list(vars(module).items()):
                is_hooks = name.startswith("_") and "hooks" in name  # they belong to their owners
                vars(twin)[name] = copy.copy(value) if is_hooks else self._own(value, 0)
            if "forward" in vars(twin):
                vars(twin)["forward"] = self._rebound(vars(twin)["forward"], 0)
            drop_compiled_call(twin)
            fsdp.release(twin)
            # Observers must not see traced values. Pre-hooks stay, as some compute the weight.
            hooks = forward_hooks(twin)
            for key, hook in list(hooks.items()):
                if self._keeps_hooks or getattr(hook, "__module__", "") == _OUTPUT_CAPTURING:
                    hooks[key] = self._own(hook, 0)
                else:
                    del hooks[key]
            for table in (buffers_in, children_in):  # however many they are
                table(twin).update({k: self._own(v, 0) for k, v in table(module).items()})
        return self._copies[id(module)]  # type: ignore[no-any-return]

    def _rebound(self, wrapper: Any, depth: int) -> Any:
        """A decorator that was put around a bound `forward` calls the stand-in's."""
        if not isinstance(wrapper, types.FunctionType) or depth > _DEEPEST:
            return wrapper

        def rebound(cell: types.CellType) -> types.CellType:
            if cell == types.CellType():  # it is empty
                return cell
            held = cell.cell_contents
            if isinstance(getattr(held, "__self__", held), nn.Module):
                return types.CellType(self._own(held, 0))
            return types.CellType(self._rebound(held, depth + 1))

        cells = tuple(map(rebound, wrapper.__closure__ or ()))
        own = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, cells
        )
        own.__kwdefaults__ = wrapper.__kwdefaults__
        vars(own).update(vars(wrapper))
        return own

    def _own(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module):
            return self.module(value)
        if id(value) in self._copies or depth > _DEEPEST:
            return self._copies.get(id(value), value)
        inner = functools.partial(self._own, depth=depth + 1)
        if isinstance(value, Tensor):
            is_shared = isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value)
            if not is_shared and not value.requires_grad:
                self._copies[id(value)] = value.clone()
        elif isinstance(value, (dict, list, collections.deque, set)):
            own = self._copies[id(value)] = copy.copy(value)
            if len(value) <= _LONGEST and not isinstance(value, set):
                for key, each in list(
                    value.items() if isinstance(value, dict) else enumerate(value)
                ):
                    if (new := inner(each)) is not each:
                        own[key] = new  # type: ignore[index]
        elif type(value) is tuple and len(value) <= _LONGEST:
            return tuple(map(inner, value))
        elif isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(inner, value))
        elif isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, inner(value.__self__))
        elif type(value) is functools.partial:
            return functools.partial(inner(value.func), *inner(value.args), **value.keywords)
        elif _is_record(value):
            record = self._copies[id(value)] = cast(Any, type(value)).__new__(type(value))
            for name, each in list(getattr(value, "__dict__", {}).items()):
                vars(record)[name] = inner(each)
            for slot in _slots(type(value)):
                with contextlib.suppress(AttributeError):  # it is empty
                    slot.__set__(record, inner(slot.__get__(value)))
        return self._copies.get(id(value), value)


def _slots(cls: type) -> list[types.MemberDescriptorType]:
    own = (vars(base).values() for base in cls.__mro__ if "__slots__" in vars(base))
    return [each for found in own for each in found if isinstance(each, types.MemberDescriptorType)]


def _is_record(value: object) -> bool:
    """Whether all its state is in its attributes, and it holds no resource."""
    cls = type(value)
    return cls is types.SimpleNamespace or (
        cls.__new__ is object.__new__
        and (hasattr(value, "__dict__") or bool(_slots(cls)))
        and not isinstance(value, enum.Enum)
        and not hasattr(cls, "__del__")
        and all(base.__module__.partition(".")[0] not in _SHARED_LIBRARIES for base in cls.__mro__)
    )
