"""`export`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asp import _native
from asp._compat.ahead_of_time import compile_ahead, unspecialized_ones
from asp._compat.dynamo import inductor_finds_cpp_compiler
from asp._compat.language_models import is_causal
from asp._progress import stages
from asp._scratch import scratch_folder
from asp.distributed import fsdp
from asp.exporting import shims
from asp.exporting.capture import Captured, capture_call, capture_step, graphs_of
from asp.exporting.example import Example, for_inference
from asp.exporting.index_checks import check_indices
from asp.exporting.input_checks import input_checks
from asp.runtime import archive
from asp.runtime.disk_space import reporting_full_disk, require_space
from asp.runtime.generation_options import as_list
from asp.runtime.shapes import describe_shapes
from asp.runtime.tokenizer import Text, tokenizer_files
from asp.state.weights import unwrap

_INSTEAD = "asp.compile and asp.pack run any model, and asp.save_compressed stores it."
# The file may be served with another number of threads than it was made with.
_SETTINGS: dict[str, Any] = {"cpp.dynamic_threads": True}
# Or each layer would compute the rotary sines again, and rotate through a buffer of its own.
_STEP_SETTINGS = {"realize_reads_threshold": 0, "force_pointwise_cat": True}
# torch's tracer and Inductor keep their state in globals, so exports take turns. The locks are kept
# by process id, because a forked child lacks the thread that would release its parent's lock.
_locks: dict[int, threading.Lock] = {}


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    max_length: int | None = None,
    tokenizer: Any = None,
) -> None:
    """Compile a model ahead of time, for this CPU and torch, into a file for `load_exported`.

    Sparse weights are stored packed, and always run on the sparse kernels. The model is exported in
    eval mode, and stays as it is. A call that fails leaves an earlier file at `path` whole.

    Args:
        model: Pruned, packed, quantized or dense.
        path: The file to write, by custom a `.pt2`.
        example_inputs: A tensor, a tuple of positional arguments, or a dict of named ones.
        dynamic_shapes: As for `torch.export.export`. Without it, only the example's shapes run.
        max_length: Instead of both, for a transformers causal model: the most tokens that a prompt
            and its answer may have together. The loaded model then has `generate`.
        tokenizer: A transformers tokenizer to store, for the `asp generate` command. Generation
            then also stops at its end token, and at the token that ends a turn of its chat.
    """
    root = unwrap(model)
    fsdp.refuse_sharded(root, "exported")
    _require_arguments(root, example_inputs, dynamic_shapes, max_length)
    if _native.missing is not None:
        raise RuntimeError(f"cannot export: {_native.missing}.")
    if not inductor_finds_cpp_compiler():
        raise RuntimeError("exporting needs a C++ compiler (GCC or Clang). asp.pack needs none.")
    extras = {} if tokenizer is None else tokenizer_files(tokenizer)
    destination = archive.writable_folder(Path(path))
    with (
        _locks.setdefault(os.getpid(), threading.Lock()),
        scratch_folder() as folder,
        stages("Exporting", ("tracing", "compiling", "writing")) as begin,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        begin("tracing")
        captured = _capture(for_inference(root), example_inputs, dynamic_shapes, max_length)
        begin("compiling")
        for place in (folder.parent, destination):
            require_space(place, captured.weight_bytes)
        with (
            _explained(root, "AOTInductor cannot compile"),
            reporting_full_disk(f"compiling in {folder.parent}, which TMPDIR chooses"),
        ):
            code = _compile(captured, folder)
        begin("writing")
        manifest = {"model": type(root).__name__, **captured.signature}
        if max_length is None:
            manifest["shapes"] = describe_shapes(captured.fakes, captured.proven)
        elif tokenizer is not None:
            _add_end_tokens(manifest["language_model"]["defaults"], Text(extras))
        with archive.replacing(Path(path)) as draft:
            archive.write(draft, code, manifest, extras)
    _native.share_symbols()  # So that libtorch's own loader can open the file in this process.


def _add_end_tokens(defaults: dict[str, Any], text: Text) -> None:
    """A fine-tuned model's config often still names only the end token of its base model."""
    ends = [*as_list(defaults.get("eos_token_id")), *text.end_tokens()]
    defaults["eos_token_id"] = list(dict.fromkeys(ends))


def _require_arguments(model: Any, example: Any, dynamic_shapes: Any, max_length: Any) -> None:
    name = type(model).__name__
    if max_length is None and example is None:
        needed = "max_length" if is_causal(model) else "example_inputs"
        raise ValueError(f"exporting {name} needs {needed}.")
    if max_length is None:
        return
    if isinstance(max_length, bool) or not isinstance(max_length, int) or max_length < 2:
        raise ValueError(f"max_length must be a whole number from 2 on, got {max_length!r}.")
    if not is_causal(model):
        raise ValueError(
            f"max_length is for transformers' causal language models, and {name} is none. "
            "Pass example_inputs to export its forward pass, or generate through asp.compile."
        )
    if example is not None or dynamic_shapes is not None:
        raise ValueError("with max_length, leave out example_inputs and dynamic_shapes.")


def _capture(
    model: nn.Module, inputs: Any, dynamic_shapes: Any, max_length: int | None
) -> Captured:
    if max_length is None:
        example = Example.of(model, inputs)
        is_hugging_face = any(hasattr(module, "main_input_name") for module in model.modules())
        has_rope = is_hugging_face and any(hasattr(m, "rope_type") for m in model.modules())
        if has_rope and "position_ids" not in example.arguments:
            from asp.hf.positions import bound_dynamic_rope

            bound_dynamic_rope(model)
        with _explained(model, "torch.export cannot capture"):
            return capture_call(model, example, dynamic_shapes)
    from asp.hf.decoding_step import DecodingStep
    from asp.hf.generation_defaults import generation_defaults

    generation_defaults(model)  # It refuses some, and should do so before any long work.
    with _explained(model, "asp cannot keep a key-value cache for"):
        step = DecodingStep(model, max_length)
    step.require_positions()
    with _explained(model, "torch.export cannot capture"):
        return capture_step(step)


def _compile(captured: Captured, folder: Path) -> list[Path]:
    for graph in graphs_of(captured.module):
        shims.use_twins(graph)
        graph.owning_module.recompile()  # type: ignore[union-attr]
    checks = functools.partial(
        check_indices, checked_indices=shims.twin(_native.op("checked_indices"))
    )
    is_step = "language_model" in captured.signature
    settings = _SETTINGS | (_STEP_SETTINGS if is_step else {})
    with unspecialized_ones() if is_step else contextlib.nullcontext():
        return compile_ahead(
            captured.module,
            captured.inputs,
            folder,
            shims.shims(),
            _input_checks(captured),
            checks,
            settings,
        )


def _input_checks(captured: Captured) -> Callable[[], str]:
    if "language_model" not in captured.signature:
        return lambda: input_checks(captured.fakes, captured.proven)
    # Only asp's attention kernel reads the cache, and it takes a float16 cache that was widened.
    cache = [index for index, fake in enumerate(captured.fakes) if fake.is_floating_point()]
    # The step is traced for sizes from 1 on, so take its sizes before Inductor assumes larger ones.
    source = input_checks(captured.fakes, captured.proven, also_float32=cache)
    return lambda: source


@contextlib.contextmanager
def _explained(model: nn.Module, failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:600] or type(error).__name__
        raise ValueError(
            f"{failure} {type(model).__name__}: {cause.rstrip('.')}. {_INSTEAD}"
        ) from error
