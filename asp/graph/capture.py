"""Capture a model as an FX graph, leaving no trace on it."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from asp._native import has_memory
from asp.distributed import fsdp
from asp.distributed.sharding import local
from asp.graph import symbolic
from asp.graph.nested import copy_nested, tensors_in
from asp.graph.recording import Recorder, Unfused
from asp.graph.shallow_clone import shallow_clone, unsharded, with_parameters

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
            tensors = recorded(model, args, kwargs, keeps_hooks=False).tensors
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
        with preserving_rng(model):
            return symbolic.parameter_nodes(model)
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


def _shaped_like(shard: Tensor) -> Tensor:
    return local(shard).new_empty(shard.shape)


class Recording(NamedTuple):
    graph: fx.Graph  # of ATen ops
    tensors: dict[fx.Node, Tensor]  # the model's own among its nodes
    output: Any


def recorded(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], keeps_hooks: bool = True
) -> Recording:
    """One forward pass of a stand-in. It draws the same random numbers each time."""
    own = {
        id(each): nn.Parameter(each.detach(), requires_grad=False)  # for a `weight.data = ...`
        for each in model.parameters()
        if has_memory(each)
    }
    twin = with_parameters(shallow_clone(model, keeps_hooks), own)
    args, kwargs = copy_nested((args, kwargs))
    recorder = Recorder(twin)
    pairs = zip(all_tensors(twin), all_tensors(model), strict=True)
    tensors = {recorder.node_of(copy): original for copy, original in pairs}
    with preserving_rng(model), torch.inference_mode(), Unfused(recorder), recorder:
        output = twin(*args, **kwargs)
    recorder.graph.output(list(map(recorder.node_of, tensors_in(output))))
    return Recording(recorder.graph, tensors, output)


def all_tensors(model: nn.Module) -> list[Tensor]:
    """Its parameters, its buffers and the plain attributes that are tensors."""
    attributes = (each for module in model.modules() for each in vars(module).values())
    plain = [each for each in attributes if type(each) is Tensor]
    return [*model.parameters(), *model.buffers(), *plain]


@contextlib.contextmanager
def preserving_rng(model: nn.Module) -> Iterator[None]:
    """The generators that it draws from are rewound afterwards."""
    devices = {each.device for each in model.parameters() if not (each.is_cpu or each.is_meta)}
    kind, python_state = min((each.type for each in devices), default="cuda"), random.getstate()
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
