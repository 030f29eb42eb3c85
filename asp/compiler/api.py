"""`asp.compile`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from asp._compat.dynamo import TAKES_RECOMPILE_LIMIT
from asp._native import has_memory
from asp.compiler.backend import Backend
from asp.distributed import fsdp
from asp.model import runs, state

_KERNELS = ("auto", "sparse", "dense")
_RECOMPILE_LIMIT = 64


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
        What `torch.compile` returns. A model's `generate()` runs compiled too.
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
        _warn_if_pattern_lost(model_or_function)
    rest = torch_compile_options.pop("backend", None)
    backend = Backend(
        kernels, "inductor" if rest in (None, "asp") else rest, bool(sparse_weight_grad)
    )
    if isinstance(model_or_function, nn.Module) and TAKES_RECOMPILE_LIMIT:
        # Models of one class share the limit, and past it would run dense.
        torch_compile_options.setdefault("recompile_limit", _RECOMPILE_LIMIT)
    compiled: Any = torch.compile(model_or_function, backend=backend, **torch_compile_options)
    if compiled is model_or_function:  # compiling is turned off
        return compiled
    if not isinstance(model_or_function, nn.Module):
        return runs.timed(compiled, getattr(model_or_function, "__self__", model_or_function))
    vars(compiled)["forward"] = runs.timed(compiled.forward, model_or_function)
    if hasattr(model_or_function, "generate"):
        vars(compiled)["generate"] = _CompiledGenerate(model_or_function, again)
        # torch rebuilds a copied or pickled wrapper without its attributes.
        vars(compiled)["__reduce_ex__"] = lambda protocol: (again, (model_or_function,))
    return compiled


def _warn_if_pattern_lost(model: nn.Module) -> None:
    """The backend does too, but does not see a model whose graph is cached already."""
    gathered = fsdp.sharded_behind()
    for weight, mask in state.masked_weights(model):
        tensor = weight.tensor
        is_here = has_memory(tensor) and not tensor.is_meta and id(tensor) not in gathered
        if is_here and mask.warn_if_lost(tensor, "runs dense"):
            return


class _CompiledGenerate:
    """`torch.compile(model).generate()` calls the uncompiled model. This one does not."""

    def __init__(self, model: nn.Module, compile: Callable[..., Any]) -> None:
        self._model, self._compile = model, compile

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A shallow copy takes the compiled methods, so that the user's model stays as it is.
        model: Any = self._model
        view = copy.copy(model)
        view.forward = self._compile(model.forward)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            encoder = self._compile(model.get_encoder())
            view.get_encoder = lambda *_, **__: encoder
        return view.generate(*args, **kwargs)
