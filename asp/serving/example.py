"""What an export traces: a stand-in for the model, and example arguments of its own."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asp._compat.modules import drop_compiled_call
from asp._compat.tensors import tree_map_only
from asp.inference.packed_layers import PACKED_KEYS
from asp.model import state


def stand_in(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the weights' memory, so tracing cannot change the model."""
    shared: dict[int, Any] = {id(mask.kept): mask.kept for _, mask in state.masked_weights(model)}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or not tensor.is_cpu:
            raise ValueError(
                f"an export runs on the CPU, and {name!r} is not loaded there. Move the model to "
                "the CPU, with all its weights."
            )
        if isinstance(tensor, nn.Parameter):
            shared[id(tensor)] = nn.Parameter(tensor.detach(), requires_grad=False)
        elif name.rpartition(".")[2] in PACKED_KEYS:  # a model may write to its other buffers
            shared[id(tensor)] = tensor
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # which deepcopy refuses
                shared[id(value)] = value.detach()
    twin = copy.deepcopy(model, shared).eval()
    for module in twin.modules():
        drop_compiled_call(module)
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):  # transformers' cache cannot leave a graph
            config.use_cache = False
    return twin


class Example(NamedTuple):
    positional: list[str]  # the names of the arguments that the model takes by position
    arguments: dict[str, Any]
    by_position: int  # the first so many of them

    @classmethod
    def of(cls, model: nn.Module, given: Any) -> Example:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if isinstance(given, Mapping):
            example = cls(names, dict(given), 0)
        else:
            args = given if isinstance(given, (tuple, list)) else (given,)
            names += [f"args[{at}]" for at in range(len(names), len(args))]
            example = cls(names, dict(zip(names, args, strict=False)), len(args))
        try:
            example.run(model)
        except Exception as error:
            raise ValueError(f"{type(model).__name__} fails on example_inputs: {error}") from error
        return example

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of the arguments, as a model may write to them."""
        items = list(tree_map_only(Tensor, own_copy, self.arguments).items())
        return tuple(each for _, each in items[: self.by_position]), dict(items[self.by_position :])

    def run(self, model: nn.Module) -> Any:
        args, kwargs = self.split()
        return stand_in(model)(*args, **kwargs)


def own_copy(tensor: Tensor) -> Tensor:
    """A graph would take one tensor that is passed twice for a single input."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)
