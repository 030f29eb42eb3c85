"""Runs the three stages of an export: tracing, compiling with AOTInductor, and writing the file.

A causal language model is exported as a *decoding step*, a function that runs some tokens against a
key-value cache. Any other model is exported as its `forward`. The *manifest* is the JSON
description in the file that tells the runtime (`asp.runtime`) how to call the model.
"""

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
# More Inductor settings for a decoding step. The first stores the rotary embedding's sines and
# cosines, which every layer would otherwise recompute. The second fuses the `cat` that applies that
# embedding, which would otherwise go through a temporary buffer.
_STEP_SETTINGS = {"realize_reads_threshold": 0, "force_pointwise_cat": True}
# torch's tracer and Inductor keep their state in globals, so only one export runs at a time. There
# is one lock for each process id. With a single lock, a child that is forked during an export would
# inherit it held, and no thread in the child would ever release it.
_locks: dict[int, threading.Lock] = {}


def export_to_file(
    model: nn.Module,
    path: Path,
    capture: Callable[[nn.Module], Captured],
    side_files: Mapping[str, bytes],
) -> None:
    """Trace and compile `model`, and write it to `path`.

    Args:
        model: The model to export, which is not changed.
        path: The file to write.
        capture: Is given a clone of the model, which it may change, and returns the traced graph.
        side_files: Further files to store in the export, such as the tokenizer's, by their paths.
    """
    _native.require("export")  # Raises if asp's C++ extension is not available.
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
        # The clone is in eval mode, and shares the memory of the model's weights.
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
        archive.write(path, code, {"model": type(model).__name__, **captured.manifest}, side_files)
    # The compiled model calls C functions of asp's extension. Making those globally visible lets
    # libtorch's own loader open the file in this process.
    _native.share_symbols()


def _require_space(folder: Path, size: int) -> None:
    """Raise unless the disk that holds `folder` has `size` bytes free."""
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            errno.ENOSPC,
            f"{os.strerror(errno.ENOSPC)}: the export needs at least {size / 1e6:,.0f} MB in "
            f"{folder}, and {free / 1e6:,.0f} MB are free.",
        )


def _compile(captured: Captured, folder: Path) -> list[Path]:
    """Compile the graph in `folder`, with checks of its inputs and indices. Returns the files."""
    # Replace asp's ops by *aliases*: equivalent ops that the compiled code calls directly, through
    # the small C++ functions in `shims.SOURCES`.
    for module in graph_modules(captured.module):
        shims.use_aliases(module)
    # This op raises an ordinary error for an index that is out of range.
    check_op = shims.alias_of(_native.op("checked_indices"))
    add_index_checks = functools.partial(check_indices, check_op=check_op)
    compile_graph = functools.partial(
        compile_ahead, captured.module, captured.inputs, folder, shims.SOURCES, add_index_checks
    )
    # `input_checks` generates the C++ that checks the inputs' dtypes and shapes. Compiling may add
    # assumptions about sizes, so normally the lambda generates that C++ after Inductor has run.
    if "language_model" not in captured.manifest:  # Only a decoding step has this entry.
        return compile_graph(lambda: input_checks(captured), _INDUCTOR_SETTINGS)
    # A decoding step is traced for all sizes from 1 up. So its checks are generated now, before
    # Inductor can add the assumption that a size is at least 2. The checks also accept float32 for
    # the key-value cache, because the runtime converts a float16 cache that overflows.
    checks = input_checks(captured, allow_float32=True)
    with unspecialized_ones():  # Do not assume that a dynamic size is at least 2.
        return compile_graph(lambda: checks, _INDUCTOR_SETTINGS | _STEP_SETTINGS)
