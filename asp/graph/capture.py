"""Captures a model as an FX graph without changing the model or the random number generators.

With example inputs, one real forward pass is recorded (recording.py). Without them, the model is
traced symbolically (symbolic.py). Both run on a shallow clone: a copy of the model that shares its
parameters but no other state.
"""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from asp._native import is_plain_tensor
from asp._text import first_line
from asp.distributed import fsdp
from asp.distributed.sharding import local_shard
from asp.graph import symbolic
from asp.graph.nested import copy_nested, tensors_in
from asp.graph.recording import DisableFastPaths, Recorder
from asp.graph.shallow_clone import shallow_clone, unsharded_clone

ExampleInputs = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]


def parameter_nodes(
    model: nn.Module, example_inputs: ExampleInputs | None
) -> dict[fx.Node, Tensor]:
    """Capture the model's graph, and map the nodes that are parameters to those parameters.

    asp inspects these nodes to find weights that matmuls use, whatever their layer's class.
    The result is empty if the model cannot be captured.
    """
    # `any_shard` returns a parameter that FSDP has sharded, or None if there is none.
    if fsdp.any_shard(model) is not None:
        # Capturing needs only the parameters' shapes, so their shards are not gathered.
        clone = unsharded_clone(model, lambda shard: local_shard(shard).new_empty(shard.shape))
        originals = dict(zip(map(id, clone.parameters()), model.parameters(), strict=True))
        nodes = parameter_nodes(clone, example_inputs)
        return {node: originals[id(parameter)] for node, parameter in nodes.items()}
    if example_inputs is not None:
        args, kwargs = split_inputs(example_inputs)
        try:
            _, nodes, _ = record_forward_pass(model, args, kwargs, keep_hooks=False)
            return {node: value for node, value in nodes.items() if isinstance(value, nn.Parameter)}
        except Exception as error:
            warnings.warn(
                f"{type(model).__name__} could not be captured with example_inputs "
                f"({type(error).__name__}: {first_line(error)}). Layers that are not registered "
                "may be missed; register them with asp.add_supported_layer.",
                stacklevel=5,
            )
    # Symbolic tracing fails on most real models, because they branch on their inputs. That needs no
    # warning, as asp also finds layers by their class (the built-in ones, and those given to
    # `asp.add_supported_layer`).
    with contextlib.suppress(Exception), preserving_rng(model):
        return symbolic.parameter_nodes(model)
    return {}


def split_inputs(
    inputs: object, role: str = "example_inputs"
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the `args` and `kwargs` to call a model with.

    `role` is what an error message calls the inputs.
    """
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


def record_forward_pass(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], keep_hooks: bool = True
) -> tuple[fx.Graph, dict[fx.Node, Tensor], Any]:
    """Record one forward pass of a shallow clone. Repeated calls draw the same random numbers.

    `keep_hooks` says whether the user's forward hooks run in the pass.

    Returns:
        The graph of ATen ops, a mapping from nodes to the model's own tensors (`all_tensors`), and
        the pass's output.
    """
    # The clone gets new Parameter objects on the same memory, in case it assigns to `weight.data`.
    # Parameters that are not plain (tensor subclasses and sparse layouts) are shared as they are.
    aliases = {
        id(parameter): nn.Parameter(parameter.detach(), requires_grad=False)
        for parameter in model.parameters()
        if is_plain_tensor(parameter)
    }
    clone = shallow_clone(model, keep_hooks, aliases)
    args, kwargs = copy_nested((args, kwargs))
    recorder = Recorder(clone)
    pairs = zip(all_tensors(clone), all_tensors(model), strict=True)
    tensors = {recorder.node_of(cloned): original for cloned, original in pairs}
    # `DisableFastPaths` makes torch's attention and encoder layers run op by op, so that their
    # matmuls are recorded.
    with preserving_rng(model), torch.inference_mode(), DisableFastPaths(recorder), recorder:
        output = clone(*args, **kwargs)
    recorder.graph.output(list(map(recorder.node_of, tensors_in(output))))
    return recorder.graph, tensors, output


def all_tensors(model: nn.Module) -> list[Tensor]:
    """Return the model's parameters, its buffers, and unregistered tensor attributes."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [*model.parameters(), *model.buffers(), *(v for v in attributes if type(v) is Tensor)]


@contextlib.contextmanager
def preserving_rng(model: nn.Module) -> Iterator[None]:
    """On exit, rewind the random number generators of Python, the CPU and the model's devices."""
    devices = {p.device for p in model.parameters() if not (p.is_cpu or p.is_meta)}
    device_type = min((device.type for device in devices), default="cuda")
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices, device_type=device_type):
        stack.callback(random.setstate, random.getstate())
        yield
