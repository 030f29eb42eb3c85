"""`asp bench`: time a forward pass in eager mode, under `torch.compile` and under `asp.compile`.

The first two run a dense copy of the model. `asp.compile` runs the pruned or quantized model on
asp's kernels. `loaded` is the model together with the library and folder that it came from.

An export is already compiled, so it is only timed beside eager mode.
"""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import asp
from asp import _native
from asp._compat.language_models import is_causal, max_positions
from asp._text import table
from asp.calibration.outputs import float_tensors_of
from asp.cli.models import open_model
from asp.cli.prune import pattern_arguments
from asp.formats.table import needs_calibration
from asp.hf.inputs import dummy_inputs, main_input
from asp.hf.loaded_model import LoadedModel
from asp.hf.stand_in import StandIn
from asp.inference.quantize import number_formats_of

_MIN_ROUNDS = 5


@torch.no_grad()
def run(options: argparse.Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    loaded = open_model(options.source, options)
    model, cases = loaded.model, list(_inputs_to_time(loaded, options))
    if isinstance(model, StandIn):
        return _time_export(loaded, cases, options)
    if loaded.is_transformer and hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    precision = str(loaded.dtype).removeprefix("torch.")
    quantized_as = number_formats_of(model.modules())  # Empty unless it was saved quantized.
    if not quantized_as and not asp.get_masks(model):  # Only pruned weights have masks.
        if options.exclude:
            asp.set_excluded_layers(model, options.exclude)
        # The pattern comes from the options `--pattern`, `--algo` and `--sparsity`.
        asp.prune_model(model, **pattern_arguments(options))
        print("The model was dense, so it is pruned by magnitude for this run.")
    # The baseline has the same weights, as ordinary dense float tensors.
    dense = asp.unpack(copy.deepcopy(model))
    asp.remove_masks(dense)
    if options.quantize:
        # Only the speed is measured, so the random inputs will do as calibration data.
        batches = [inputs for _, inputs in cases] if needs_calibration(options.quantize) else None
        asp.quantize(model, options.quantize, calibration=batches)
    variants = {"dense": dense, "asp": asp.compile(model, dynamic=False)}
    # `_native.missing` is None if asp's C++ extension loaded. If it did not, the machine probably
    # has no C++ compiler, which `torch.compile` needs, so that variant is skipped.
    if _native.missing is None:
        variants["dense, torch.compile"] = torch.compile(copy.deepcopy(dense), dynamic=False)

    if number_format := options.quantize or " and ".join(sorted(quantized_as)):
        precision += f" (asp in {number_format})"
    print(f"{type(model).__name__} in {precision}, {torch.get_num_threads()} thread(s). Compiling.")
    for label, inputs in cases:
        # These first calls also compile the variants, which must not be timed.
        outputs = {
            name: float_tensors_of(call(**inputs))[0].float() for name, call in variants.items()
        }
        error = (outputs["asp"] - outputs["dense"]).norm() / outputs["dense"].norm()
        rows = _timing_rows(variants, inputs, options.seconds)
        # Each layer's "kernel" names what last ran it, such as "dense" or "sparse 2:4 (avx2)".
        kernels = [layer["kernel"] or "" for layer in asp.summary(model).to_dict()["layers"]]
        sparse = sum(kernel.startswith("sparse") for kernel in kernels)
        title = f"{label}: {sparse} of {len(kernels)} layers ran sparse; relative error {error:.1g}"
        print("", title, *rows, sep="\n", flush=True)


def _time_export(
    loaded: LoadedModel, cases: list[tuple[str, dict[str, Tensor]]], options: argparse.Namespace
) -> None:
    """Time an export beside the same architecture in eager mode, with random dense weights."""
    if options.quantize or options.dtype or options.pattern or options.sparsity or options.exclude:
        raise ValueError(
            "an export is timed as it is, so pruning, --quantize and --dtype do not apply."
        )
    variants = {"dense": loaded.model.random_original(), "asp": loaded.model}
    if is_causal(loaded.model):
        # Generating reads only the last token's logits, and keeps the keys and values.
        variants = {
            name: functools.partial(_first_token, model) for name, model in variants.items()
        }
    print(f"{loaded.model.exported}, {torch.get_num_threads()} thread(s).")
    for label, inputs in cases:
        for call in variants.values():
            call(**inputs)  # The first call is slower.
        print("", label, *_timing_rows(variants, inputs, options.seconds), sep="\n", flush=True)


def _first_token(model: Any, input_ids: Tensor) -> None:
    # A different prompt each time keeps the export from reusing its cache.
    prompt = torch.randint_like(input_ids, int(input_ids.max()) + 1)
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1)


def _timing_rows(
    variants: Mapping[str, Callable[..., object]], inputs: dict[str, Tensor], duration: float
) -> list[str]:
    """Time the variants, and return a line for each."""
    medians, rows = _median_seconds(variants, inputs, duration), []
    for name, seconds in medians.items():
        speedup = "" if name == "asp" else f"asp is {seconds / medians['asp']:.2f}x as fast"
        rows.append([f"  {name}", f"{seconds * 1e3:.1f} ms", speedup])
    return list(table(rows))


def _inputs_to_time(
    loaded: LoadedModel, options: argparse.Namespace
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each case to time, as a label and random inputs.

    A text model has one case for each sequence length. Any other model has a single case.
    """
    if main_input(loaded) != "input_ids":
        inputs = dummy_inputs(loaded, options.batch)
        name = next(iter(inputs))
        yield f"{name} of {'x'.join(map(str, inputs[name].shape))}", inputs
        return
    export_limit = loaded.model.max_tokens if isinstance(loaded.model, StandIn) else None
    longest = export_limit or max_positions(loaded.model) or torch.inf
    usual = int(min(128, longest))
    # A causal model spends most of its time generating, which feeds it one token at a time.
    for tokens in options.tokens or ([usual, 1] if is_causal(loaded.model) else [usual]):
        if tokens > longest:
            raise ValueError(f"--tokens {tokens} is more than the model's {longest} positions.")
        yield f"{options.batch}x{tokens} tokens", dummy_inputs(loaded, options.batch, tokens)


def _median_seconds(
    variants: Mapping[str, Callable[..., object]], inputs: dict[str, Tensor], duration: float
) -> dict[str, float]:
    """Return each variant's median time for one call, measured for about `duration` seconds.

    The variants take turns, so that other load on the machine slows all of them alike.
    """
    timings: dict[str, list[float]] = {name: [] for name in variants}
    end = time.perf_counter() + duration
    while len(timings["asp"]) < _MIN_ROUNDS or time.perf_counter() < end:
        for name, call in variants.items():
            start = time.perf_counter()
            call(**inputs)
            timings[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in timings.items()}
