"""Modules whose stacked experts are packed. docs/formats.md describes their `state_dict`."""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import nn

from asp._compat.modules import children_in, parameters_in
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.inference.packed_layers import PACKED_KEYS, PackedLayer
from asp.inference.packing import Packing, kernel_view
from asp.inference.read_only import REFUSAL
from asp.inference.stack_views import Matrices, StackView
from asp.state.weights import Place, named_modules

_CHILD = "packed_"  # before the parameter's name
_ENDINGS = ["", *(key.removeprefix("weight") for key in PACKED_KEYS)]


class PackedStack(PackedLayer):
    """One stack, as a child of the module that held it. Pickled models name this class."""

    def place(self, module_name: str) -> Place:
        holder_name, _, own_name = module_name.rpartition(".")
        return Place(self, holder_name, own_name.removeprefix(_CHILD))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(own := dict[str, Any](), "", keep_vars)
        name = self.place(prefix.removesuffix(".")).name
        destination.update({name + key.removeprefix("weight"): each for key, each in own.items()})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]


class _Holder(nn.Module):
    """Mixed into the module's own class, whose code then gets views in place of the parameters."""

    original: type[nn.Module]

    def __getattr__(self, name: str) -> Any:
        if (stack := self._modules.get(_CHILD + name)) is None:
            return super().__getattr__(name)
        matrices = Matrices.of(stack)  # type: ignore[arg-type]
        return matrices if torch.compiler.is_compiling() else StackView.of(matrices)

    def __setattr__(self, name: str, value: Any) -> None:
        if _CHILD + name in self._modules:
            raise RuntimeError(REFUSAL)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        for name, stack in _stacks(self).items():
            key = prefix + name
            own = {f"weight{e}": state_dict.pop(key + e) for e in _ENDINGS if key + e in state_dict}
            if list(own) == ["weight"] and own["weight"].shape == stack.packing.weight_shape:
                own = _packed_state(stack.packing, own["weight"])  # from before stacks were packed
            state_dict.update({f"{prefix}{_CHILD}{name}.{k}": each for k, each in own.items()})
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_holder, (self.original,), self.__getstate__()


def pack_stack(place: Place, packing: Packing, weight: PackedWeight) -> None:
    holder = place.module
    if not isinstance(holder, _Holder):
        holder.__class__ = _holder_class(type(holder))  # type: ignore[arg-type]
    parameters_in(holder)[place.attribute] = None  # it keeps its position, which optimizers go by
    children_in(holder)[_CHILD + place.attribute] = _stack_of(packing, weight).train(
        holder.training
    )


def unpack_stack(root: nn.Module, packed: Place, weight: nn.Parameter) -> Place:
    """Gives the weight's place."""
    place = cast(PackedStack, packed.module).place(packed.module_name)
    holder: Any = dict(named_modules(root))[place.module_name]
    children_in(holder).pop(_CHILD + place.attribute, None)
    parameters_in(holder)[place.attribute] = weight
    if isinstance(holder, _Holder) and not _stacks(holder):
        holder.__class__ = holder.original  # type: ignore[assignment]
    return place._replace(module=holder)


def _stacks(holder: nn.Module) -> dict[str, PackedStack]:
    children = children_in(holder).items()
    return {k.removeprefix(_CHILD): each for k, each in children if isinstance(each, PackedStack)}


def _stack_of(packing: Packing, weight: PackedWeight) -> PackedStack:
    stack = PackedStack()
    stack.packing = packing
    stack.hold(weight)
    return stack


def _packed_state(packing: Packing, dense: torch.Tensor) -> dict[str, Any]:
    packed = table.pack(kernel_view(dense.detach(), packing.input_dim, packing.experts))
    stack, state = _stack_of(packing, table.FLOAT[packed.format].trimmed(packed)), dict[str, Any]()
    PackedLayer._save_to_state_dict(stack, state, "", False)
    return state


@functools.cache
def _holder_class(original: type[nn.Module]) -> Any:
    return type(f"Packed{original.__name__}", (_Holder, original), {"original": original})


def _new_holder(original: type[nn.Module]) -> nn.Module:
    """Pickled models name this function, so it must stay here."""
    return object.__new__(_holder_class(original))  # type: ignore[no-any-return, arg-type]
