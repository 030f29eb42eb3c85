"""Capture a model as an FX graph, leaving no trace on it."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

ExampleInputs = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]


def parameter_nodes(
    model: nn.Module, example_inputs: ExampleInputs | None
) -> dict[fx.Node, Tensor]:
    """The nodes of the model's graph that are parameters. Empty if it cannot be traced."""
    if example_inputs is not None:
        args, kwargs = split_inputs(example_inputs)
        try:
            with _isolated():
                return _by_export(stand_in(model), args, kwargs)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"{type(model).__name__} could not be captured with example_inputs "
                f"({type(error).__name__}: {cause}). Layers that are not registered may be missed; "
                "register them with asp.add_supported_layer.",
                stacklevel=4,
            )
    try:
        with _isolated():
            return _by_symbolic_trace(stand_in(model))
    except Exception:
        # Most real models branch on their inputs. The registry covers those.
        return {}


def split_inputs(inputs: ExampleInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, (tuple, list)):
        return tuple(inputs), {}
    raise TypeError(
        "example_inputs must be a tensor, a tuple of arguments or a mapping of keyword "
        f"arguments, got {type(inputs).__name__}."
    )


def stand_in(module: nn.Module, copies: dict[int, nn.Module] | None = None) -> nn.Module:
    """A copy that shares the parameters, but none of what a forward pass may write to."""
    copies = {} if copies is None else copies
    if id(module) not in copies:
        twin = copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if isinstance(value, (dict, list, set)):
                value = copy.copy(value)
            elif type(value) is Tensor and not value.requires_grad:
                value = value.clone()
            vars(twin)[name] = value
        # Observers must not see traced values. Pre-hooks stay, as some compute the weight.
        twin._forward_hooks.clear()
        for name, buffer in module._buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                twin._buffers[name] = buffer.clone()
        for name, child in module._modules.items():
            if child is not None:
                twin._modules[name] = stand_in(child, copies)
    return copies[id(module)]


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)


def _by_export(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[fx.Node, Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    program = torch.export.export(_TensorsOnly(model), (args, kwargs), strict=False)
    names = program.graph_signature.inputs_to_parameters
    return {
        node: parameters[names[node.name].removeprefix("model.")]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in names
    }


class _TensorsOnly(nn.Module):
    """Export rejects outputs of types it does not know, such as a language model's cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        leaves = torch.utils._pytree.tree_leaves(self.model(*args, **kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _by_symbolic_trace(model: nn.Module) -> dict[fx.Node, Tensor]:
    for module in model.modules():
        module._forward_pre_hooks.clear()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    graph = fx.Tracer().trace(model)
    return {
        node: parameters[node.target]
        for node in graph.nodes
        if node.op == "get_attr" and node.target in parameters
    }
