"""The private torch APIs behind exports: `torch.export`'s symbolic shapes, and AOTInductor.

An "export" is a model that asp has compiled ahead of time into a shared library. Loading one
imports this file, and must not import Inductor or sympy, which are slow to import. So each function
that needs Inductor or sympy imports it when the function is called.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

CompiledModel = Callable[[list[Tensor]], list[Tensor]]

# asp adds C++ checks of the inputs to a model, but AOTInductor has no option for adding code. It
# does paste each custom op's declaration into an `extern "C"` block above the model's code, as
# `extern <declaration>;`. The text below poses as such a declaration. It closes that block and
# includes the header with the checks. Its macro then routes the inputs through `asp_check_inputs`
# where the model takes ownership of them. Finally it opens the block again.
_INPUT_HOOK = """int asp_unused;
}}
#include "{header}"
#define steal_from_raw_handles_to_raii_handles(...) \\
  asp_check_inputs(steal_from_raw_handles_to_raii_handles(__VA_ARGS__))
extern "C" {{
extern int asp_unused"""
_library_paths: dict[bytes, str] = {}  # The path of each loaded library, by its content's hash.


def unspecialized_ones() -> contextlib.AbstractContextManager[None]:
    """Return a context in which tracing does not assume that a dynamic size is at least 2."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,no-any-return]


def symbolic_shape(fake: Tensor) -> list[Any]:
    """Return the sizes of a traced tensor as sympy expressions."""
    import sympy  # type: ignore[import-untyped]

    sizes: Iterable[Any] = fake.shape
    return [sympy.Integer(size) if isinstance(size, int) else size.node.expr for size in sizes]


def shape_guards(fakes: Iterable[Tensor]) -> tuple[list[Any], Mapping[Any, Any]]:
    """Return what tracing assumed about these fake tensors' sizes.

    The result is a list of sympy conditions, and the range of each symbol.
    """
    for size in [size for fake in fakes for size in list[Any](fake.shape)]:
        # All symbolic sizes of one trace share a shape environment, so the first one will do.
        if isinstance(size, torch.SymInt):
            env: Any = size.node.shape_env
            return [env.simplify(guard.expr) for guard in env.guards], env.var_to_range
    return [], {}


def python_source(expression: Any) -> str:
    """Print a sympy expression over sizes in Python's syntax."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def cpp_source(expression: Any) -> str:
    """Print a sympy expression over sizes in C++, for code that AOTInductor compiles."""
    from torch.utils._sympy.printers import CppPrinter

    return str(CppPrinter().doprint(expression))


def compile_ahead(
    module: fx.GraphModule,
    inputs: Sequence[Tensor],
    folder: Path,
    shims: Mapping[Any, str],
    decomposed_pass: Callable[[fx.Graph], None],
    input_checks: Callable[[], str],
    settings: Mapping[str, Any],
) -> list[Path]:
    """Compile `module` with AOTInductor, and return the files that are needed to run it.

    Args:
        module: The graph to compile.
        inputs: Example inputs.
        folder: The folder in which the files are written.
        shims: For each custom op, the source of a C++ function that calls it. There must be at
            least one, because `_INPUT_HOOK` is added to the first op's declarations.
        decomposed_pass: Changes the graph after Inductor has decomposed its ops.
        input_checks: Returns C++ that defines `asp_check_inputs`, which receives the vector of
            inputs before the model does, and returns it. It is called only after Inductor has
            generated the model's code, because doing that may add assumptions about sizes.
        settings: More entries for Inductor's config.
    """
    from torch._inductor import aot_compile, config

    header = folder / "asp_input_checks.h"

    class NotifyingMetadata(dict[str, str]):
        """Writes the header at the right moment, for which Inductor has no hook.

        Inductor adds to its metadata after it has generated all code, and before it runs the C++
        compiler. If a future Inductor no longer does so, the header is missing and the compiler
        fails.
        """

        def __setitem__(self, key: str, value: str) -> None:
            header.write_text(input_checks())
            super().__setitem__(key, value)

    declarations = {op: [shim] for op, shim in shims.items()}
    next(iter(declarations.values())).append(_INPUT_HOOK.format(header=header))
    options = {
        "aot_inductor.package": True,
        "aot_inductor.output_path": str(folder),
        "aot_inductor.custom_ops_to_c_shims": declarations,
        "aot_inductor.metadata": NotifyingMetadata(),
        # Keep the weights in a file of their own. asp never unloads a model's shared library, so
        # weights inside it would stay in memory and on disk.
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "binary_blob",
        "post_grad_custom_pre_pass": decomposed_pass,
        "fx_graph_cache": False,
        **settings,
    }
    if hasattr(config.aot_inductor, "enable_line_tables"):  # Older versions of torch lack it.
        options["aot_inductor.enable_line_tables"] = False
    with _sums_of_any_length():
        files: Any = aot_compile(module, tuple(inputs), options=options)
    paths = [path for path in map(Path, files) if not path.name.endswith("_flags.json")]
    paths = [path for path in paths if path.stat().st_size]  # Loaders fail on an empty weight file.
    for source in (path for path in paths if path.suffix == ".cpp"):
        source.write_bytes(b"")  # torch 2.11's loader needs the file's name, but not its content.
    return paths


def _sums_of_any_length() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which this thread compiles sums that accept any dynamic length.

    Inductor has two loops for a float32 sum. Both are correct, but the slower one has less rounding
    error. Inductor picks the slower loop if the example input has over 4,096 terms. It then assumes
    that every later input falls on the same side of that limit, and asp's input checks would reject
    the others. No setting turns this needless assumption off. So the method that chooses the loop
    runs without recording assumptions.
    """
    from unittest import mock

    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.virtualized import V

    choose_loop, thread = CppKernel.need_use_acc_helper, threading.get_ident()

    def choose_without_assuming(*args: Any) -> Any:
        if threading.get_ident() != thread:  # Another thread is compiling some other model.
            return choose_loop(*args)
        with V.graph.sizevars.shape_env.suppress_guards():
            return choose_loop(*args)

    return mock.patch.object(CppKernel, "need_use_acc_helper", choose_without_assuming)


def open_library(path: Path) -> CompiledModel:
    """Load a compiled model, with the weight files beside it. The files may then be deleted."""
    # The 1 is the number of model instances. One is enough, as calls never overlap.
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(_first_loaded_path(path), 1)  # type: ignore[attr-defined]
    for weights in path.parent.glob("*.blob"):
        runner.update_constant_buffer_from_blob(str(weights))  # type: ignore[attr-defined]
    lock = _call_lock()

    def run(inputs: list[Tensor]) -> list[Tensor]:
        with lock:
            return runner.run(inputs)  # type: ignore[no-any-return]

    return run


def _first_loaded_path(library: Path) -> str:
    """Return the path under which identical code was first loaded, so that it is mapped only once.

    The dynamic linker finds a loaded library by its path even after the file is deleted.
    """
    # A model with other libraries' ops has a JSON file that lists them. torch reads that file from
    # beside the library, so such a model needs a path that still exists.
    if library.with_suffix(".json").exists():
        return str(library)
    digest = hashlib.sha256(library.read_bytes()).digest()
    if digest not in _library_paths:
        ctypes.CDLL(str(library))  # ctypes never closes a library, so the path stays valid.
        _library_paths[digest] = str(library)
    return _library_paths[digest]


@functools.cache
def _call_lock() -> threading.RLock:
    """Return the lock that every call of a compiled model holds.

    The lock costs little parallelism, because each call uses all of torch's threads. It prevents
    two deadlocks. First, a model releases the GIL while it runs, and a second thread would then
    wait for the busy model while holding the GIL. Second, a child that is forked during a call
    would inherit a model that stays busy forever, so a fork waits for the lock too.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
