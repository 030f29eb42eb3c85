"""Prepares what `asp.export` traces: a clone of the model, and the example's arguments by name.

`asp.export` compiles a model ahead of time into a file. The *example* is the `example_inputs` that
the user passes to it. `shallow_clone` copies a model's modules, but shares its parameters.
"""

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


def inference_clone(model: nn.Module) -> nn.Module:
    """Return a clone of the model in eval mode, which tracing may change.

    The clone shares the memory of the model's weights, but has its own `Parameter` objects.
    Exporting copies each sparse weight into the format that asp's kernels read, and caches the copy
    for as long as its `Parameter` lives. With separate `Parameter` objects, those copies are freed
    with the clone, and not only with the user's model.
    """
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or not tensor.is_cpu:
            raise ValueError(
                f"an export runs on the CPU, and {name!r} is not loaded there. Move the model to "
                "the CPU, with all its weights."
            )
    clone = shallow_clone(model, keep_hooks=True).eval()
    parameters = {p: nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    config_copies: dict[int, Any] = {}  # Modules that shared a config will share its copy.
    for original, module in zip(model.modules(), clone.modules(), strict=True):
        # Copy asp's state for this module, such as its pruning masks, to the clone.
        model_state.copy_helper(original, module)
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, parameters[parameter])
        config: Any = vars(module).get("config")
        if hasattr(config, "to_diff_dict"):  # It is a transformers config.
            vars(module)["config"] = config = copy.deepcopy(config, config_copies)
            if getattr(config, "use_cache", False):
                config.use_cache = False  # A graph cannot return transformers' cache object.
    return clone


class Example(NamedTuple):
    """The example arguments of a call of the model."""

    positional_names: list[str]  # The parameters that `forward` accepts by position, in order.
    arguments: dict[str, Any]  # All the arguments by name, starting with the positional ones.
    positional_count: int  # The number of `arguments` that are passed by position.

    @classmethod
    def from_inputs(cls, model: nn.Module, example_inputs: Any) -> Example:
        """Name the arguments in `example_inputs`. Raises if the model cannot run on them."""
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        args, kwargs = split_inputs(example_inputs)
        names += [f"args[{index}]" for index in range(len(names), len(args))]  # These fill *args.
        example = cls(names, dict(zip(names, args, strict=False)) | kwargs, len(args))
        try:
            example.run(model)
        except Exception as error:
            raise ValueError(f"{type(model).__name__} fails on example_inputs: {error}") from error
        return example

    def copy_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `(args, kwargs)` with copies of the tensors, since a model may write to them."""
        items = list(tree_map_only(Tensor, contiguous_copy, self.arguments).items())
        count = self.positional_count
        return tuple(value for _, value in items[:count]), dict(items[count:])

    def run(self, model: nn.Module) -> Any:
        """Return the model's output, without changing the model or the example."""
        args, kwargs = self.copy_arguments()
        return shallow_clone(model, keep_hooks=True)(*args, **kwargs)


def contiguous_copy(tensor: Tensor) -> Tensor:
    """Return a contiguous copy of an input.

    If the example passed one tensor as two arguments, the trace would merge them into one input.
    Copying each argument prevents that.
    """
    return tensor.detach().clone(memory_format=torch.contiguous_format)
