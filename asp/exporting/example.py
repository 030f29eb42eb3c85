"""What an export traces: a stand-in for the model, and example arguments of its own."""

from __future__ import annotations

import copy
import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asp._compat.tensors import tree_map_only
from asp.graph.capture import split_inputs
from asp.graph.shallow_clone import shallow_clone
from asp.state import model_state


def for_inference(model: nn.Module) -> nn.Module:
    """A stand-in in eval mode. Its Parameters are its own, so their packed copies go with it."""
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or not tensor.is_cpu:
            raise ValueError(
                f"an export runs on the CPU, and {name!r} is not loaded there. Move the model to "
                "the CPU, with all its weights."
            )
    twin, configs = shallow_clone(model, keeps_hooks=True).eval(), dict[int, Any]()
    own = {each: nn.Parameter(each.detach(), requires_grad=False) for each in model.parameters()}
    for original, module in zip(model.modules(), twin.modules(), strict=True):
        model_state.copy_helper(original, module)
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, own[parameter])
        if hasattr(config := vars(module).get("config"), "to_diff_dict"):  # transformers'
            vars(module)["config"] = config = copy.deepcopy(config, configs)
            if getattr(config, "use_cache", False):  # its cache object cannot leave a graph
                config.use_cache = False  # type: ignore[union-attr]
    return twin


class Example(NamedTuple):
    positional: list[str]  # the names of the arguments that the model takes by position
    arguments: dict[str, Any]
    by_position: int  # the first so many of them

    @classmethod
    def of(cls, model: nn.Module, given: Any) -> Example:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        args, kwargs = split_inputs(given)
        names += [f"args[{at}]" for at in range(len(names), len(args))]
        example = cls(names, dict(zip(names, args, strict=False)) | kwargs, len(args))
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
        return shallow_clone(model, keeps_hooks=True)(*args, **kwargs)


def own_copy(tensor: Tensor) -> Tensor:
    """A graph would take one tensor that is passed twice for a single input."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)
