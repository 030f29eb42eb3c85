"""`asp bench`."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import asp
from asp import _native
from asp._compat.language_models import count_positions, is_causal
from asp._table import table
from asp.calibration.outputs import floats_of
from asp.cli.prune import prune
from asp.hf.example_inputs import dummy_inputs, main_input
from asp.hf.loaded_model import LoadedModel, open_model

_FEWEST_ROUNDS = 5


@torch.no_grad()
def run(options: argparse.Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    opened = open_model(options.source, options)
    model, cases = opened.model, list(_cases(opened, options))
    if opened.is_transformer and hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    dtype = str(opened.dtype).removeprefix("torch.")
    is_stored_int8 = "int8" in {each["dtype"] for each in asp.summary(model).to_dict()["layers"]}
    if not is_stored_int8 and not asp.get_masks(model):
        if options.exclude:
            asp.set_excluded_layers(model, options.exclude)
        prune(model, options)
        print("The model was dense, so it is pruned by magnitude for this run.")
    dense = asp.unpack(copy.deepcopy(model))
    asp.remove_masks(dense)
    if options.quantize:
        asp.quantize(model, options.quantize)
    runs = {"dense": dense, "asp": asp.compile(model, dynamic=False)}
    if _native.missing is None:  # Inductor needs the same compiler
        runs["dense, torch.compile"] = torch.compile(copy.deepcopy(dense), dynamic=False)

    dtype += ", and asp in int8" if is_stored_int8 or options.quantize else ""
    print(f"{type(model).__name__} in {dtype}, {torch.get_num_threads()} thread(s). Compiling.")
    for case, inputs in cases:
        outputs = {name: floats_of(each(**inputs))[0].float() for name, each in runs.items()}
        error = (outputs["asp"] - outputs["dense"]).norm() / outputs["dense"].norm()
        seconds = _race(runs, inputs, options.seconds)
        rows = [
            [
                f"  {name}",
                f"{time * 1e3:.1f} ms",
                "" if name == "asp" else f"asp is {time / seconds['asp']:.2f}x as fast",
            ]
            for name, time in seconds.items()
        ]
        kernels = [each["kernel"] or "" for each in asp.summary(model).to_dict()["layers"]]
        sparse = sum(kernel.startswith("sparse") for kernel in kernels)
        print(
            f"\n{case}: {sparse} of {len(kernels)} layers ran sparse; outputs differ by {error:.1g}"
        )
        print(*table(rows), sep="\n", flush=True)


def _cases(
    opened: LoadedModel, options: argparse.Namespace
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    model, name, batch = opened.model, main_input(opened), options.batch
    if name != "input_ids":
        inputs = dummy_inputs(opened, batch)
        name = next(iter(inputs))
        yield f"{name} of {'x'.join(map(str, inputs[name].shape))}", inputs
        return
    longest = count_positions(model) or torch.inf
    for tokens in options.tokens or [int(min(128, longest)), *[1] * is_causal(model)]:
        if tokens > longest:
            raise ValueError(f"--tokens {tokens} is more than the model's {longest} positions.")
        yield f"{batch}x{tokens} tokens", dummy_inputs(opened, batch, tokens)


def _race(
    runs: dict[str, Callable[..., object]], inputs: dict[str, Tensor], seconds: float
) -> dict[str, float]:
    """Median times. Interleaved, so that a busy moment slows all alike."""
    laps: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    while len(laps["asp"]) < _FEWEST_ROUNDS or time.perf_counter() < end:
        for name, each in runs.items():
            start = time.perf_counter()
            each(**inputs)
            laps[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in laps.items()}
