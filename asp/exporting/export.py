"""Runs the three stages of an export: tracing, compiling with AOTInductor, and writing the file."""

from __future__ import annotations

import errno
import functools
import os
import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asp import _native
from asp._compat.ahead_of_time import compile_ahead, unspecialized_ones
from asp._compat.dynamo import inductor_finds_cpp_compiler
from asp._progress import stages
from asp._scratch import reporting_full_disk, scratch_folder
from asp.exporting import archive, shims
from asp.exporting.capture import Captured, explain_failure, graph_modules
from asp.exporting.example import inference_clone
from asp.exporting.index_checks import check_indices
from asp.exporting.input_checks import input_checks

# The file may be run with another number of threads than it was compiled with.
_INDUCTOR_SETTINGS: dict[str, Any] = {"cpp.dynamic_threads": True}
# For a decoding step. Without the first, every layer would recompute the sines and cosines of the
# rotary embedding. Without the second, every rotation would go through a temporary buffer.
_STEP_SETTINGS = {"realize_reads_threshold": 0, "force_pointwise_cat": True}
# torch's tracer and Inductor keep their state in globals, so only one export runs at a time. There
# is a lock per process id, because a forked child lacks the thread that holds its parent's lock.
_locks: dict[int, threading.Lock] = {}


def export_to_file(
    model: nn.Module,
    path: Path,
    capture: Callable[[nn.Module], Captured],
    extras: Mapping[str, str],
) -> None:
    """Trace and compile `model`, and write it to `path`.

    Args:
        model: The model to export, which is not changed.
        path: The file to write.
        capture: Traces a clone of the model, which it may change.
        extras: Text files to store beside the model, by name.
    """
    _native.require("export")
    if not inductor_finds_cpp_compiler():
        raise RuntimeError("exporting needs a C++ compiler (GCC or Clang). asp.pack needs none.")
    destination = archive.writable_folder(path)
    with (
        _locks.setdefault(os.getpid(), threading.Lock()),
        scratch_folder() as build_folder,
        stages("Exporting", ("tracing", "compiling", "writing")) as begin_stage,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        begin_stage("tracing")
        captured = capture(inference_clone(model))
        begin_stage("compiling")
        for folder in (build_folder.parent, destination):
            _require_space(folder, captured.weight_bytes)
        with (
            explain_failure(model, "AOTInductor cannot compile"),
            reporting_full_disk(f"compiling in {build_folder.parent}, which TMPDIR chooses"),
        ):
            code = _compile(captured, build_folder)
        begin_stage("writing")
        archive.write(path, code, {"model": type(model).__name__, **captured.manifest}, extras)
    _native.share_symbols()  # This lets libtorch's own loader open the file in this process.


def _require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            errno.ENOSPC,
            f"{os.strerror(errno.ENOSPC)}: the export needs at least {size / 1e6:,.0f} MB in "
            f"{folder}, and {free / 1e6:,.0f} MB are free.",
        )


def _compile(captured: Captured, folder: Path) -> list[Path]:
    """Compile the graph in `folder`, with checks of its inputs and indices. Returns the files."""
    for module in graph_modules(captured.module):
        shims.use_aliases(module)
    check_op = shims.alias_of(_native.op("checked_indices"))
    add_index_checks = functools.partial(check_indices, check_op=check_op)
    compile_graph = functools.partial(
        compile_ahead, captured.module, captured.inputs, folder, shims.SOURCES, add_index_checks
    )
    if "language_model" not in captured.manifest:
        return compile_graph(lambda: input_checks(captured), _INDUCTOR_SETTINGS)
    # A decoding step is traced for all sizes from 1 up. Its checks are generated now, before
    # Inductor can add the assumption that a size is at least 2. Its only float inputs are the
    # key-value cache, which the runtime converts to float32 if float16 overflows.
    checks = input_checks(captured, allow_float32=True)
    with unspecialized_ones():
        return compile_graph(lambda: checks, _INDUCTOR_SETTINGS | _STEP_SETTINGS)
