"""`asp.compile`, which is `torch.compile` with asp's backend and a few better defaults.

asp's backend replaces matmuls with a pruned weight by sparse kernels. A weight's *mask* records
which of its entries are kept and which are pruned.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from asp._compat.dynamo import TAKES_RECOMPILE_LIMIT
from asp._native import is_plain_tensor
from asp.compiler.backend import DynamoBackend
from asp.compiler.methods import RECOMPILE_LIMIT, CompiledGenerate, compile_forward_for_text
from asp.distributed import fsdp
from asp.layers.exclusions import load_from_configs
from asp.state import model_state, runs


# Pickled models name this function and its keyword arguments.
def compile(
    model_or_function: Callable[..., Any] | None = None,
    *,
    kernels: str = "auto",
    sparse_weight_grad: bool = False,
    **torch_compile_options: Any,
) -> Any:
    """Compile like `torch.compile`, and run sparse weights on sparse kernels.

    It can also be used as a decorator, with or without options.

    Args:
        model_or_function: A module, or a function such as a training step.
        kernels: "auto" times each layer, and uses the sparse kernel where it beats the dense one on
            this machine. "sparse" always uses it, and raises if a masked layer has no sparse
            kernel. "dense" never uses it.
        sparse_weight_grad: Compute a masked weight's gradient only for the kept entries, and leave
            the rest zero. This is faster, but changes the norm that gradient clipping sees.
        **torch_compile_options: Passed on to `torch.compile`. `backend` names the backend that
            compiles the rest of the graph.

    Returns:
        What `torch.compile` returns, with two differences. A compiled model's `generate()` also
        runs compiled. And if a compiled method such as `model.encode` is called with text, only the
        forward passes inside it are compiled, and not the tokenizing.
    """
    if kernels not in ("auto", "sparse", "dense"):
        raise ValueError(f"unknown kernels={kernels!r}. Choose 'auto', 'sparse' or 'dense'.")
    if sparse_weight_grad and kernels == "dense":
        raise ValueError('sparse_weight_grad=True needs sparse kernels. Remove kernels="dense".')
    with_same_options = functools.partial(
        compile, kernels=kernels, sparse_weight_grad=sparse_weight_grad, **torch_compile_options
    )
    if model_or_function is None:
        return with_same_options
    if not callable(model_or_function):
        raise TypeError(f"expected a module or a function, got {type(model_or_function).__name__}.")
    if isinstance(model_or_function, nn.Module):
        # A transformers config may list layers that the user excluded from sparsity. Apply that.
        load_from_configs(model_or_function)
        _warn_if_pattern_lost(model_or_function)
    inner_backend = torch_compile_options.pop("backend", None)
    inner_backend = "inductor" if inner_backend in (None, "asp") else inner_backend
    backend = DynamoBackend(kernels, inner_backend, bool(sparse_weight_grad))
    owner: Any = getattr(model_or_function, "__self__", model_or_function)  # A method's object.
    if isinstance(owner, nn.Module) and TAKES_RECOMPILE_LIMIT:  # Older torch lacks the option.
        # Raise torch's limit. Dynamo counts compilations for each function, so all models of one
        # class share the count of their `forward`.
        torch_compile_options.setdefault("recompile_limit", RECOMPILE_LIMIT)
    compiled: Any = torch.compile(model_or_function, backend=backend, **torch_compile_options)
    if compiled is model_or_function:  # TORCHDYNAMO_DISABLE=1 has turned compilation off.
        return compiled
    if isinstance(model_or_function, nn.Module):
        # torch's wrapper forwards ordinary assignments to the user's model, so the attributes are
        # set through `vars`. `track_calls` lets `asp.summary` tell if a call ran uncompiled.
        vars(compiled)["forward"] = runs.track_calls(compiled.forward, model_or_function)
        if hasattr(model_or_function, "generate"):
            vars(compiled)["generate"] = CompiledGenerate(model_or_function, with_same_options)
            # torch would drop `generate` when it copies or pickles the wrapper. With this, the copy
            # is made by calling `asp.compile` again.
            vars(compiled)["__reduce_ex__"] = lambda _: (with_same_options, (model_or_function,))
        return compiled
    compiled = runs.track_calls(compiled, owner)
    is_method = isinstance(owner, nn.Module) and inspect.ismethod(model_or_function)
    if not is_method or model_or_function in (owner.forward, owner.__call__):
        return compiled
    # `can_generate` identifies a transformers model.
    if model_or_function == getattr(owner, "generate", None) and hasattr(owner, "can_generate"):
        return CompiledGenerate(owner, with_same_options)
    return compile_forward_for_text(model_or_function, compiled, with_same_options)


def _warn_if_pattern_lost(model: nn.Module) -> None:
    """Warn about the first masked weight that was overwritten with values that break its pattern.

    The backend gives the same warning. It cannot be relied on, because Dynamo does not call the
    backend if a graph for this model is cached already.
    """
    gathered = fsdp.sharded_by_gathered_id()  # Its keys identify FSDP's temporary full weights.
    for weight, mask in model_state.masked_weights(model):
        tensor = weight.tensor
        # A plain tensor is a strided `Tensor` or `Parameter`, and no subclass such as a DTensor.
        is_readable = is_plain_tensor(tensor) and not tensor.is_meta and id(tensor) not in gathered
        # The string is the clause of the warning that gives the consequence.
        if is_readable and mask.warn_if_lost(tensor, "runs dense"):
            return
