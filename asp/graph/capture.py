"""Capture a model as an FX graph, leaving no trace on it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import random
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from asp._compat.modules import (
    buffers_in,
    children_in,
    drop_compiled_call,
    forward_hooks,
    forward_pre_hooks,
    parameters_in,
)
from asp._compat.tensors import tree_leaves
from asp.distributed import fsdp
from asp.distributed.sharding import is_sharded, local

ExampleInputs = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]


def parameter_nodes(
    model: nn.Module, example_inputs: ExampleInputs | None
) -> dict[fx.Node, Tensor]:
    """The nodes of the model's graph that are parameters. Empty if it cannot be traced."""
    if fsdp.any_shard(model) is not None:
        twin = unsharded(model, _shaped_like)
        real = dict(zip(map(id, twin.parameters()), model.parameters(), strict=True))
        return {
            node: real[id(each)] for node, each in parameter_nodes(twin, example_inputs).items()
        }
    if example_inputs is not None:
        args, kwargs = split_inputs(example_inputs)
        try:
            tensors = exported(model, args, kwargs)[1]
            return {node: each for node, each in tensors.items() if isinstance(each, nn.Parameter)}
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


def split_inputs(
    inputs: ExampleInputs, role: str = "example_inputs"
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, (tuple, list)):
        return tuple(inputs), {}
    raise TypeError(
        f"{role} must be a tensor, a tuple of arguments or a mapping of keyword "
        f"arguments, got {type(inputs).__name__}."
    )


def stand_in(
    module: nn.Module, largest_cloned: float = math.inf, keeps_hooks: bool = False
) -> nn.Module:
    """A copy that shares the parameters, but none of what a forward pass may write to."""
    twins: dict[int, Any] = {}

    def own(tensor: Tensor) -> Tensor:
        if id(tensor) not in twins:
            is_shared = nn.parameter.is_lazy(tensor) or tensor.numel() > largest_cloned
            twins[id(tensor)] = tensor if is_shared else tensor.clone()
        return twins[id(tensor)]  # type: ignore[no-any-return]

    def twin_of(module: nn.Module) -> nn.Module:
        if id(module) not in twins:
            twin = twins[id(module)] = object.__new__(type(module))
            for name, value in vars(module).items():
                if isinstance(value, (dict, list, set)):
                    value = copy.copy(value)
                elif type(value) is Tensor and not value.requires_grad:
                    value = own(value)
                vars(twin)[name] = value
            drop_compiled_call(twin)
            fsdp.release(twin)
            if not keeps_hooks:
                # Observers must not see traced values. Pre-hooks stay, as some compute the weight.
                forward_hooks(twin).clear()
            for name, buffer in buffers_in(module).items():
                buffers_in(twin)[name] = None if buffer is None else own(buffer)
            for name, child in children_in(module).items():
                children_in(twin)[name] = None if child is None else twin_of(child)
        return twins[id(module)]  # type: ignore[no-any-return]

    return twin_of(module)


def unsharded(model: nn.Module, values_of: Callable[[Tensor], Tensor]) -> nn.Module:
    """A stand-in that runs on one rank, with `values_of` each sharded parameter in its place."""
    twin = stand_in(model)
    plain = {
        id(each): nn.Parameter(values_of(each), each.requires_grad)
        for each in model.parameters()
        if is_sharded(each)
    }
    for module in twin.modules():
        for name, parameter in parameters_in(module).items():
            parameters_in(module)[name] = plain.get(id(parameter), parameter)
    return twin


def _shaped_like(shard: Tensor) -> Tensor:
    return local(shard).new_empty(shard.shape)


def exported(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[fx.Graph, dict[fx.Node, Tensor]]:
    """The model's ATen graph, and the parameters and buffers among its nodes."""
    tensors = {
        **dict(model.named_buffers(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    with _isolated():
        program = torch.export.export(_TensorsOnly(stand_in(model)), (args, kwargs), strict=False)
    signature = program.graph_signature
    names = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
    return program.graph, {
        node: tensors[name]
        for node in program.graph.find_nodes(op="placeholder")
        if (name := names.get(node.name, "").removeprefix("model.")) in tensors
    }


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)


class _TensorsOnly(nn.Module):
    """Export rejects outputs of types it does not know, such as a language model's cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in(self.model(*args, **kwargs))


def tensors_in(output: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) or isinstance(leaf, types.SimpleNamespace):
            found += tensors_in(list(vars(leaf).values()))
    return found


def _by_symbolic_trace(model: nn.Module) -> dict[fx.Node, Tensor]:
    for module in model.modules():
        forward_pre_hooks(module).clear()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    graph = fx.Tracer().trace(model)
    return {
        node: parameters[node.target]
        for node in graph.nodes
        if node.op == "get_attr" and node.target in parameters
    }
