"""Private APIs of Dynamo and Inductor, and of the fake tensors that they trace with.

Both packages are slow to import, so each function imports what it needs when it is called.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._dynamo import eval_frame

TAKES_RECOMPILE_LIMIT = "recompile_limit" in inspect.signature(torch.compile).parameters

# Returns the callback that compiles Python frames in this thread, or None outside `torch.compile`.
# This names torch's C function directly, because Dynamo would trace into a Python wrapper.
current_compiler = eval_frame.get_eval_frame_callback


def is_building_graph() -> bool:
    """Return whether this thread is compiling.

    `torch.compiler.is_compiling` would also be true while any other thread is compiling.
    """
    from torch._guards import CompileContext

    return CompileContext.try_get() is not None


def call_under(compiler: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with `compiler`, a result of `current_compiler()`, in effect.

    The function is then compiled with the backend and options of that `torch.compile` call. If
    `compiler` is None, it runs uncompiled.
    """
    previous = eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(previous)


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
    settings |= {key.replace("-", "_"): value for key, value in options.get("options", {}).items()}
    return compile_fx(graph, inputs, config_patches=settings)  # type: ignore[return-value]


def inductor_finds_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def recompile_limit_at_least(limit: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which Dynamo's global recompile limit is at least `limit`.

    If this version's `torch.compile` takes a `recompile_limit` argument, the caller should pass
    that instead, and the context does nothing.
    """
    if TAKES_RECOMPILE_LIMIT:
        return contextlib.nullcontext()
    from torch._dynamo import config

    return config.patch(recompile_limit=max(limit, config.recompile_limit))  # type: ignore[no-any-return]


def recompile_limit_hits() -> int:
    """Return how often Dynamo has reached its recompile limit in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    reasons = {} if utils is None else utils.counters.get("unimplemented", {})
    return sum(count for reason, count in reasons.items() if "recompile limit" in reason)


def example_value(node: fx.Node) -> Any:
    """Return the fake tensor or other value that tracing recorded for the node, or None."""
    return node.meta.get("example_value", node.meta.get("val"))


def is_under_torch_func(fake: Tensor) -> bool:
    """Return whether the tensor was computed under `torch.func.grad`, `jvp` or `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(fake)


def size_hint(size: int | torch.SymInt) -> int | None:
    """Return the value of a size in the call being compiled, without specialising the graph on it.

    The result is None if the size depends on a tensor's values.
    """
    hint = size if isinstance(size, int) else size.node.hint
    return None if hint is None else int(hint)


def size_formula(size: Any, symbols: Sequence[torch.SymInt]) -> Callable[[Sequence[int]], int]:
    """Return a function that computes a symbolic `size` from the values of `symbols`.

    If that function gets too few values to evaluate `size`, it returns the size that was seen at
    compile time. The function holds only sympy expressions, and so does not keep the trace alive.
    """
    formula, hint = size if isinstance(size, int) else size.node.expr, size_hint(size) or 1
    names = [symbol.node.expr for symbol in symbols]

    def evaluate(values: Sequence[int]) -> int:
        known = dict(zip(names, values, strict=False))
        result = formula if isinstance(formula, int) else formula.xreplace(known)
        return hint if getattr(result, "free_symbols", None) else int(result)

    return evaluate


def detach_graph(module: fx.GraphModule) -> None:
    """Replace the module's graph by a copy, to which a backend may add inputs.

    The original graph must stay unchanged, because Dynamo reads its placeholders again after the
    backend has returned.
    """
    originals = module.graph.find_nodes(op="placeholder")
    module.graph = copy.deepcopy(module.graph)
    for original, node in zip(originals, module.graph.find_nodes(op="placeholder"), strict=True):
        node._dynamo_source = getattr(original, "_dynamo_source", None)


def describe_input(placeholder: fx.Node, tensor: Tensor, is_static: bool) -> None:
    """Give an input that a backend has added the metadata that Dynamo gives its own inputs.

    `is_static` promises that the tensor keeps its address, so that CUDA graphs need not copy it.
    """
    from torch._guards import TracingContext

    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    if is_static:
        placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    context = TracingContext.try_get()
    if context is not None and context.fake_mode is not None:
        fake = context.fake_mode.from_tensor(tensor, static_shapes=True)
        placeholder.meta["example_value"] = fake


def add_guard(
    placeholders: Sequence[fx.Node], check: Callable[..., bool], description: str
) -> None:
    """Add a guard to the graph being compiled. Do nothing unless Dynamo made all `placeholders`.

    Before each call, Dynamo passes the placeholders' tensors to `check`. If it returns False,
    Dynamo does not use this graph, and logs `description` as the reason for recompiling.
    """
    from torch._guards import TracingContext

    sources = [getattr(node, "_dynamo_source", None) for node in placeholders]
    if TracingContext.try_get() is not None and all(sources):
        _install_guard(sources, check, description)


def _install_guard(sources: Sequence[Any], check: Callable[..., bool], description: str) -> None:
    """Make Dynamo call `check` on the values of `sources` before each use of the current graph.

    A "source" is Dynamo's description of how to reach a value from the traced frame.
    """
    from torch._dynamo.guards import _get_closure_vars, install_guard

    def ASP_CHECK(builder: Any, guard: Any) -> None:  # Dynamo's logs show this name.
        arguments = ", ".join(builder.arg_ref(source.name) for source in sources)
        scope = {**_get_closure_vars(), "___asp_check": check}
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___asp_check({arguments})"], [description], scope
        )

    install_guard(sources[0].make_guard(ASP_CHECK))


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `torch.compiler.disable` does, but import Dynamo only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[no-any-return]


def guarded_call(check: Callable[[Any], bool], value: object) -> bool:
    """Call `check` on the real `value` from code that Dynamo is tracing, without a graph break.

    The result is a constant of the graph, and Dynamo compiles again when the result changes.
    """
    from torch._dynamo.comptime import comptime

    # Dynamo runs `_run_check` at trace time, and treats `_take_check_result()` as a constant.
    comptime(_run_check)
    return _take_check_result()


_check_results: list[bool] = []  # A `comptime` callback cannot return a value, so it is left here.


def _run_check(context: Any) -> None:
    """Read `guarded_call`'s arguments from the traced frame, call the check, and guard on it."""
    function, argument = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("check", "value")
    )
    if argument.source is None:
        context.graph_break("asp cannot guard on an object that the traced code has created")
    check = function.get_function()
    _check_results.append(result := check(argument.value))
    _install_guard([argument.source], lambda value: check(value) == result, check.__name__)


def _take_check_result() -> bool:
    return _check_results.pop()


# This is what `torch.compiler.assume_constant_result` does, without importing Dynamo.
vars(_take_check_result)["_dynamo_marked_constant"] = True
