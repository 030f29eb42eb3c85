"""`asp bench`."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import asp
from asp import _native
from asp._table import table
from asp.cli.prune import prune
from asp.cli.sources import load_model

_FEWEST_ROUNDS = 5


@torch.no_grad()
def run(options: argparse.Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    model, _ = load_model(options)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    is_stored_int8 = "int8" in {each["dtype"] for each in asp.summary(model).to_dict()["layers"]}
    if not is_stored_int8 and not asp.get_masks(model):
        prune(model, options)
        print("The model was dense, so it is pruned by magnitude for this run.")
    dense = asp.unpack(copy.deepcopy(model))
    asp.remove_masks(dense)
    if options.quantize:
        asp.quantize(model, options.quantize)
    runs = {"dense": dense, "asp": asp.compile(model, dynamic=False)}
    if _native.missing is None:  # Inductor needs the same compiler
        runs["dense, torch.compile"] = torch.compile(copy.deepcopy(dense), dynamic=False)

    dtype = str(model.dtype).removeprefix("torch.")
    dtype += ", and asp in int8" if is_stored_int8 or options.quantize else ""
    print(f"{type(model).__name__} in {dtype}, {torch.get_num_threads()} thread(s). Compiling.")
    for case, inputs in _cases(model, options):
        outputs = {name: each(**inputs)[0].float() for name, each in runs.items()}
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


def _cases(model: Any, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Tensor]]]:
    config, name, batch = model.config, model.main_input_name, options.batch
    draws = torch.Generator().manual_seed(0)
    extra = {"decoder_input_ids": torch.zeros(batch, 1, dtype=torch.long)}
    extra = extra if getattr(config, "is_encoder_decoder", False) and model.can_generate() else {}
    if name == "input_ids":
        text = config.get_text_config()
        longest = getattr(text, "max_position_embeddings", None) or torch.inf
        usual = [int(min(128, longest)), *[1] * (model.can_generate() and not extra)]
        for tokens in options.tokens or usual:
            if tokens > longest:
                raise ValueError(f"--tokens {tokens} is more than the model's {longest} positions.")
            ids = torch.randint(text.vocab_size, (batch, tokens), generator=draws)
            yield f"{batch}x{tokens} tokens", {name: ids, **extra}
        return
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        sides = (side, side) if isinstance(side, int) else side
        shape = (batch, getattr(config, "num_channels", 3), *sides)
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = (batch, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 500))
    elif name == "input_values":
        shape = (batch, 16000)
    else:
        raise ValueError(
            f"asp bench cannot make up the {name!r} that {type(model).__name__} takes."
        )
    inputs = torch.randn(shape, generator=draws).to(model.dtype)
    yield f"{name} of {'x'.join(map(str, shape))}", {name: inputs, **extra}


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
