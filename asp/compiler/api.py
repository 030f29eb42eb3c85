"""`asp.compile`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from asp._compat.dynamo import TAKES_RECOMPILE_LIMIT
from asp._native import has_memory
from asp.compiler.backend import Backend
from asp.compiler.methods import RECOMPILE_LIMIT, CompiledGenerate, around_text
from asp.distributed import fsdp
from asp.layers.exclusions import load_from_configs
from asp.state import model_state, runs

_KERNELS = ("auto", "sparse", "dense")


def compile(
    model_or_function: Callable[..., Any] | None = None,
    *,
    kernels: str = "auto",
    sparse_weight_grad: bool = False,
    **torch_compile_options: Any,
) -> Any:
    """`torch.compile`, with sparse weights on sparse kernels. Also a decorator.

    Args:
        model_or_function: A module, or a function such as a training step.
        kernels: "auto" uses a sparse kernel where it beats dense on this machine. "sparse" always
            does, and raises where a masked layer has none. "dense" never does.
        sparse_weight_grad: Compute only the kept entries of a masked weight's gradient, and leave
            the others zero. It is faster, and changes the norm that gradient clipping sees.
        **torch_compile_options: As for `torch.compile`. `backend` compiles the rest of the graph.

    Returns:
        What `torch.compile` returns. A model's `generate()` runs compiled too. Of a method that
        takes text, such as `model.encode`, only the model's forward pass is compiled.
    """
    if kernels not in _KERNELS:
        raise ValueError(
            f"unknown kernels={kernels!r}. Choose one of {', '.join(map(repr, _KERNELS))}."
        )
    if sparse_weight_grad and kernels == "dense":
        raise ValueError(
            'sparse_weight_grad=True needs the kernels that kernels="dense" turns off.'
        )
    again = functools.partial(
        compile, kernels=kernels, sparse_weight_grad=sparse_weight_grad, **torch_compile_options
    )
    if model_or_function is None:
        return again
    if not callable(model_or_function):
        raise TypeError(f"expected a module or a function, got {type(model_or_function).__name__}.")
    if isinstance(model_or_function, nn.Module):
        load_from_configs(model_or_function)
        _warn_if_pattern_lost(model_or_function)
    rest = torch_compile_options.pop("backend", None)
    backend = Backend(
        kernels, "inductor" if rest in (None, "asp") else rest, bool(sparse_weight_grad)
    )
    owner: Any = getattr(model_or_function, "__self__", model_or_function)
    if isinstance(owner, nn.Module) and TAKES_RECOMPILE_LIMIT:
        torch_compile_options.setdefault("recompile_limit", RECOMPILE_LIMIT)
    compiled: Any = torch.compile(model_or_function, backend=backend, **torch_compile_options)
    if compiled is model_or_function:  # compiling is turned off
        return compiled
    if not isinstance(model_or_function, nn.Module):
        compiled = runs.timed(compiled, owner)
        if not (isinstance(owner, nn.Module) and inspect.ismethod(model_or_function)):
            return compiled
        if model_or_function == getattr(owner, "generate", None) and hasattr(owner, "can_generate"):
            return CompiledGenerate(owner, again)
        is_forward = model_or_function in (owner.forward, owner.__call__)
        return compiled if is_forward else around_text(model_or_function, compiled, again)
    vars(compiled)["forward"] = runs.timed(compiled.forward, model_or_function)
    if hasattr(model_or_function, "generate"):
        vars(compiled)["generate"] = CompiledGenerate(model_or_function, again)
        # torch rebuilds a copied or pickled wrapper without its attributes.
        vars(compiled)["__reduce_ex__"] = lambda protocol: (again, (model_or_function,))
    return compiled


def _warn_if_pattern_lost(model: nn.Module) -> None:
    """The backend does too, but does not see a model whose graph is cached already."""
    gathered = fsdp.sharded_behind()
    for weight, mask in model_state.masked_weights(model):
        tensor = weight.tensor
        is_here = has_memory(tensor) and not tensor.is_meta and id(tensor) not in gathered
        if is_here and mask.warn_if_lost(tensor, "runs dense"):
            return
