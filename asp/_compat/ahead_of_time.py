"""`torch.export`'s shapes and guards, and AOTInductor. Running its output imports neither."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

Run = Callable[[list[Tensor]], list[Tensor]]

# Inductor pastes each op's declaration into an `extern "C"` block above the model's code. This one
# leaves that block, and wraps the call with which the model takes ownership of its inputs.
_INPUT_HOOK = """int asp_unused;
}}
{checks}
#define steal_from_raw_handles_to_raii_handles(...) \\
  asp_check_inputs(steal_from_raw_handles_to_raii_handles(__VA_ARGS__))
extern "C" {{
extern int asp_unused"""
_library_paths: dict[bytes, str] = {}  # The libraries that are loaded, by their content's hash.


@contextlib.contextmanager
def unspecialized_ones() -> Iterator[None]:
    """So that tracing does not assume that a dynamic size is 2 or more."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def size_expression(size: int | torch.SymInt) -> Any:
    """As sympy's."""
    import sympy  # type: ignore[import-untyped]

    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def assumptions(size: Any) -> tuple[list[Any], Mapping[Any, Any]]:
    """What tracing took for granted beside this size: relations, and each symbol's range."""
    env = size.node.shape_env
    return [env.simplify(guard.expr) for guard in env.guards], env.var_to_range


def python_source(expression: Any) -> str:
    """It needs the names `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def cpp_source(expression: Any) -> str:
    """The expression in C++, for code that AOTInductor compiles."""
    from torch.utils._sympy.printers import CppPrinter

    return str(CppPrinter().doprint(expression))


class _WithInputHook:
    """An op's declaration, followed by the input checks.

    The checks are written only when Inductor reads them, because lowering the graph can add
    assumptions about sizes.
    """

    def __init__(self, declaration: str, input_checks: Callable[[], str]) -> None:
        self._declaration, self._input_checks = declaration, input_checks

    def __iter__(self) -> Iterator[str]:
        yield self._declaration
        yield _INPUT_HOOK.format(checks=self._input_checks())


def compile_ahead(
    module: fx.GraphModule,
    inputs: Sequence[Tensor],
    folder: Path,
    shims: Mapping[Any, str],
    input_checks: Callable[[], str],
    decomposed_pass: Callable[[fx.Graph], None],
    settings: Mapping[str, Any],
) -> list[Path]:
    """Compile `module`, and return the files that running it takes.

    `shims` has the C++ function of each custom op. `input_checks` returns C++ that defines
    `asp_check_inputs`, which receives the vector of inputs before the model does, and returns it.
    """
    from torch._inductor import aot_compile, config

    declarations: dict[Any, Iterable[str]] = {op: [shim] for op, shim in shims.items()}
    first = next(iter(shims))
    declarations[first] = _WithInputHook(shims[first], input_checks)
    options = {
        "aot_inductor.package": True,
        "aot_inductor.output_path": str(folder),
        "aot_inductor.custom_ops_to_c_shims": declarations,
        # A library is never unloaded, so weights inside it would stay in memory and on disk.
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "binary_blob",
        "post_grad_custom_pre_pass": decomposed_pass,
        "fx_graph_cache": False,
        **settings,
    }
    if hasattr(config.aot_inductor, "enable_line_tables"):
        options["aot_inductor.enable_line_tables"] = False
    files: Any = aot_compile(module, tuple(inputs), options=options)
    paths = [path for path in map(Path, files) if not path.name.endswith("_flags.json")]
    paths = [path for path in paths if path.stat().st_size]  # Loaders fail on an empty blob.
    for source in (path for path in paths if path.suffix == ".cpp"):
        source.write_bytes(b"")  # torch 2.11's loader needs only its name
    return paths


def open_library(path: Path) -> Run:
    """Load a compiled model with the weights beside it. The files may be deleted afterwards."""
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(_shared_path(path), 1)  # type: ignore[attr-defined]
    for weights in path.parent.glob("*.blob"):
        runner.update_constant_buffer_from_blob(str(weights))  # type: ignore[attr-defined]
    lock = _call_lock()

    def run(inputs: list[Tensor]) -> list[Tensor]:
        with lock:
            return runner.run(inputs)  # type: ignore[no-any-return]

    return run


def _shared_path(library: Path) -> str:
    """The path under which this code was first loaded, so that reloading it takes no memory.

    The dynamic linker finds a loaded library by its path even after the file is deleted.
    """
    if library.with_suffix(".json").exists():  # torch reads the list of foreign ops from there.
        return str(library)
    digest = hashlib.sha256(library.read_bytes()).digest()
    if digest not in _library_paths:
        ctypes.CDLL(str(library))  # ctypes never closes a library, so the path stays valid.
        _library_paths[digest] = str(library)
    return _library_paths[digest]


@functools.cache
def _call_lock() -> threading.RLock:
    """The lock that calls hold. It costs no parallelism, because torch keeps the GIL in a call.

    Without it, a thread that waits inside torch's runner would keep the GIL from a call that is in
    an op written in Python. A fork waits for it too, or the child would inherit a busy model.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def argument_types(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments]


def signature_of(op: Any) -> str:
    """Its schema after its name."""
    return "(" + str(op._schema).partition("(")[2]


def count_results(op: Any) -> int:
    return len(op._schema.returns)
