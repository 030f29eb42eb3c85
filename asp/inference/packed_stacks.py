"""Mixture-of-experts modules whose stacked expert weights are packed.

A *stack* is one parameter that holds the weights of all experts. Packing replaces it with a child
module of its *holder*, the module that had the parameter. docs/formats.md describes the resulting
`state_dict`.

A *packed* weight is stored as a few compact tensors that asp's kernels read. Its `Packing` holds
what else is needed to restore the dense weight, such as its shape. A `WeightSlot` says where a
weight is held: (module, module name, attribute name).
"""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from asp._compat.modules import children_in, parameters_in
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.inference.packed_layers import PackedLayer, make_packed
from asp.inference.packed_state import PACKED_KEYS
from asp.inference.packing import Packing, kernel_view
from asp.inference.read_only import READ_ONLY_MESSAGE
from asp.inference.stack_views import ExpertMatrices, StackView
from asp.state.weights import WeightSlot, named_modules

_CHILD = "packed_"  # The child module's name is this prefix followed by the parameter's name.
# What follows a packed stack's name in each of its `state_dict` keys, such as "_layout".
_KEY_SUFFIXES = ["", *(key.removeprefix("weight") for key in PACKED_KEYS)]


class PackedStack(PackedLayer):
    """The child module that holds one packed stack. Pickled models name this class."""

    def slot(self, module_name: str) -> WeightSlot:
        """Return the stack's names from before packing, given the name of this child module."""
        holder_name, _, own_name = module_name.rpartition(".")
        return WeightSlot(self, holder_name, own_name.removeprefix(_CHILD))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save the entries under the stack's original name, and not under this module's."""
        super()._save_to_state_dict(entries := dict[str, Any](), "", keep_vars)
        name = self.slot(prefix.removesuffix(".")).name
        destination.update(
            {name + key.removeprefix("weight"): value for key, value in entries.items()}
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle normally. `PackedLayer` overrides this only for classes that are made at run time.
        return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]


class _PackedExperts(nn.Module):
    """A mixin for the holder's class.

    Reading a packed stack's attribute gives an `ExpertMatrices`: a stand-in that behaves like the
    dense tensor, and that sends matmuls to asp's kernels.
    """

    original: type[nn.Module]  # The holder's class before packing.

    def __getattr__(self, name: str) -> Any:
        if (stack := self._modules.get(_CHILD + name)) is None:
            return super().__getattr__(name)
        matrices = ExpertMatrices.of(stack)  # type: ignore[arg-type]
        # `StackView` wraps the stand-in in a tensor subclass. Dynamo traces it without the wrapper.
        return matrices if torch.compiler.is_compiling() else StackView.of(matrices)

    def __setattr__(self, name: str, value: Any) -> None:
        if _CHILD + name in self._modules:
            raise RuntimeError(READ_ONLY_MESSAGE)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Rename each stack's keys to those that its child module expects, and then load."""
        for name, stack in _stacks(self).items():
            key = prefix + name
            suffixes = [suffix for suffix in _KEY_SUFFIXES if key + suffix in state_dict]
            entries = {f"weight{suffix}": state_dict.pop(key + suffix) for suffix in suffixes}
            # asp's first release did not pack stacks, so a `state_dict` that it saved from a packed
            # model holds the stack dense.
            if suffixes == [""] and entries["weight"].shape == stack.packing.weight_shape:
                entries = _packed_state(stack.packing, entries["weight"])
            state_dict.update({f"{prefix}{_CHILD}{name}.{k}": v for k, v in entries.items()})
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_holder, (self.original,), self.__getstate__()


def pack_stack(slot: WeightSlot, packing: Packing, weight: PackedWeight) -> None:
    """Replace the stack in `slot` by a child module that holds the packed `weight`."""
    holder = slot.module
    if not isinstance(holder, _PackedExperts):
        holder.__class__ = _packed_class(type(holder))  # type: ignore[arg-type]
    # Setting None keeps the parameter's place in the order of `model.parameters()` for when it is
    # unpacked. That matters because an optimizer's `state_dict` identifies parameters by order.
    parameters_in(holder)[slot.attribute] = None
    stack = children_in(holder)[_CHILD + slot.attribute] = PackedStack().train(holder.training)
    make_packed(stack, packing, weight)  # This stores both in the child module.


def unpack_stack(root: nn.Module, packed: WeightSlot, weight: nn.Parameter) -> WeightSlot:
    """Put the dense `weight` back into the holder, and return its slot there.

    `packed` is the slot of the `PackedStack` child, with a module name that is relative to `root`.
    """
    slot = cast(PackedStack, packed.module).slot(packed.module_name)
    holder: Any = dict(named_modules(root))[slot.module_name]
    children_in(holder).pop(_CHILD + slot.attribute, None)
    parameters_in(holder)[slot.attribute] = weight
    if isinstance(holder, _PackedExperts) and not _stacks(holder):
        holder.__class__ = holder.original  # type: ignore[assignment]
    return slot._replace(module=holder)


def _stacks(holder: nn.Module) -> dict[str, PackedStack]:
    """Return the holder's packed stacks, by the names of the parameters that they replace."""
    children = children_in(holder).items()
    return {k.removeprefix(_CHILD): v for k, v in children if isinstance(v, PackedStack)}


def _packed_state(packing: Packing, dense: Tensor) -> dict[str, Any]:
    """Pack a dense stack, and return the `state_dict` entries that a packed layer would have."""
    # `kernel_view` concatenates the experts into the one matrix that the kernels take.
    # `pack_trimmed` packs it without the spare room that refilling it with other values would need.
    packed = table.pack_trimmed(kernel_view(dense.detach(), packing.input_dim, packing.experts))
    make_packed(stack := PackedStack(), packing, packed)
    PackedLayer._save_to_state_dict(stack, state := dict[str, Any](), "", False)
    return state


@functools.cache
def _packed_class(original: type[nn.Module]) -> Any:
    """Return the subclass of a holder's class that has the `_PackedExperts` mixin."""
    return type(f"Packed{original.__name__}", (_PackedExperts, original), {"original": original})


def _new_holder(original: type[nn.Module]) -> nn.Module:
    """Create an empty holder for unpickling. Pickled models name this function, so it must stay."""
    return object.__new__(_packed_class(original))  # type: ignore[no-any-return, arg-type]
