"""`torch.export`'s shapes and guards, and AOTInductor. Running its output imports neither."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

Run = Callable[[list[Tensor]], list[Tensor]]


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


def compile_ahead(
    module: fx.GraphModule,
    inputs: Sequence[Tensor],
    folder: Path,
    shims: Mapping[Any, str],
    decomposed_pass: Callable[[fx.Graph], None],
    settings: Mapping[str, Any],
) -> list[Path]:
    """The files that running `module` takes. `shims` has the C++ function of each custom op."""
    from torch._inductor import aot_compile, config

    options = {
        "aot_inductor.package": True,
        "aot_inductor.output_path": str(folder),
        "aot_inductor.custom_ops_to_c_shims": {op: [each] for op, each in shims.items()},
        "post_grad_custom_pre_pass": decomposed_pass,
        "fx_graph_cache": False,
        **settings,
    }
    if hasattr(config.aot_inductor, "enable_line_tables"):
        options["aot_inductor.enable_line_tables"] = False
    files: Any = aot_compile(module, tuple(inputs), options=options)
    paths = [path for path in map(Path, files) if not path.name.endswith("_flags.json")]
    for source in (path for path in paths if path.suffix == ".cpp"):
        source.write_bytes(b"")  # torch 2.11's loader needs only its name
    return paths


def open_library(path: Path) -> Run:
    """Its files may be deleted afterwards. Calls take turns, as torch keeps the GIL during each."""
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)  # type: ignore[attr-defined]
    # torch's own wait would keep the GIL from a call that is inside an op written in Python.
    turn = threading.Lock()

    def run(inputs: list[Tensor]) -> list[Tensor]:
        with turn:
            return runner.run(inputs)  # type: ignore[no-any-return]

    return run


def argument_types(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments]


def signature_of(op: Any) -> str:
    """Its schema after its name."""
    return "(" + str(op._schema).partition("(")[2]


def count_results(op: Any) -> int:
    return len(op._schema.returns)
