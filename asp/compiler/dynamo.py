"""The private Dynamo and Inductor calls that the backend relies on, one function each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx


def compile_with(
    backend: str | Callable[..., Any], graph: fx.GraphModule, inputs: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    """Compile `graph` as `torch.compile(backend=backend, mode=..., options=...)` would."""
    if backend != "inductor":
        from torch._dynamo.backends.registry import lookup_backend

        return lookup_backend(backend)(graph, list(inputs), **options)  # type: ignore[arg-type]
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    settings = dict(list_mode_options(options["mode"])) if "mode" in options else {}
    settings.update(
        {key.replace("-", "_"): value for key, value in options.get("options", {}).items()}
    )
    return compile_fx(graph, inputs, config_patches=settings)  # type: ignore[return-value]


def inductor_finds_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def example_value(node: fx.Node) -> Any:
    """The fake tensor that the node gave while Dynamo traced it."""
    return node.meta.get("example_value")


def is_transformed(fake: torch.Tensor) -> bool:
    """Whether it was computed under `torch.func.grad`, `jvp` or `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(fake)


def is_held_by_module(placeholder: fx.Node) -> bool:
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})


def size_hint(size: int | torch.SymInt, unknown: int) -> int:
    """The size in the call being compiled, without fixing the graph to it."""
    if isinstance(size, int):
        return size
    return unknown if size.node.hint is None else int(size.node.hint)


def add_guard(
    placeholders: Sequence[fx.Node], check: Callable[..., bool], description: str
) -> None:
    """Have Dynamo compile again whenever `check(*the placeholders' tensors)` is false."""
    from torch._dynamo.guards import _get_closure_vars, install_guard
    from torch._guards import TracingContext

    sources: list[Any] = [getattr(node, "_dynamo_source", None) for node in placeholders]
    if TracingContext.try_get() is None or not all(sources):
        return  # the graph did not come from Dynamo

    def ASP_WEIGHTS(builder: Any, guard: Any) -> None:  # named like Dynamo's own in its logs
        arguments = ", ".join(builder.arg_ref(source.name) for source in sources)
        scope = {**_get_closure_vars(), "___asp_check": check}
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___asp_check({arguments})"], [description], scope
        )

    install_guard(sources[0].make_guard(ASP_WEIGHTS))
