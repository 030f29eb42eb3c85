"""`asp prune`: prune a model, optionally distill and quantize it, save it, and measure it.

A *calibrated* method chooses weights by running the model on sample data. To *self-calibrate* is to
let the model generate that data. To *distill* is to fine-tune the pruned model to match the
original's outputs. *Divergence* measures how far the outputs are from the original's: the KL
divergence for logits, and otherwise the relative squared error.
"""

from __future__ import annotations

import argparse
import copy
from typing import Any

from torch import nn

import asp
from asp import _native
from asp._compat.language_models import is_causal
from asp.cli import report
from asp.cli.models import ModelToRewrite, parse_device
from asp.evaluation.comparison import perplexity
from asp.hf.batches import Batches, can_generate, describe_needed_data
from asp.hf.loaded_model import LoadedModel, NoTokenizerError
from asp.masks.pattern import parse_pattern
from asp.pruning.method import Solver, all_methods

# About this many calibration batches are used to estimate the divergence that quantizing causes.
_QUANTIZATION_TRIAL_BATCHES = 16


def run(options: argparse.Namespace) -> None:
    # A `Solver` is a pruning method that needs statistics of each layer's inputs.
    is_calibrated = isinstance(all_methods()[options.method], Solver)
    pattern = pattern_arguments(options)
    parse_pattern(**pattern)  # This raises if the pattern is invalid, before the model is loaded.
    _check_options(options, is_calibrated)
    device = parse_device(options.device)
    # This loads the model, and opens the data files and the output folder. `for_measuring` then
    # moves the model to the device, and makes it return the output that should be compared, such as
    # a sentence embedder's pooled embeddings.
    rewrite = ModelToRewrite(options)
    loaded, model, data = rewrite.loaded.for_measuring(device), rewrite.loaded.model, rewrite.data

    needs_data = is_calibrated or options.distill or options.self_calibrate
    self_calibrate = needs_data and not options.calibration
    if self_calibrate:
        _require_self_calibration(loaded, options)
    # This fills `data.calibration` and `data.evaluation` with batches. It also sets `data.origin`,
    # a text that tells the user where the evaluation batches came from, or why there are none.
    data.read(loaded, self_calibrate)
    budget = _pruning_budget(model, data.calibration, options)
    original = copy.deepcopy(model) if options.distill else None
    # `--eval` names the user's evaluation data. `is_causal` means a decoder-only language model.
    shows_perplexity = bool(options.eval) and is_causal(model)
    # The perplexity after each stage that runs: pruning, distilling and quantizing. The last stage
    # is left out, because `asp.compare` measures the final model below.
    perplexities: dict[str, float | None] = {}

    batches = data.calibration if is_calibrated else None
    # With a `budget`, this chooses a pattern for each layer, to keep the divergence within it.
    summary = asp.prune_model(
        model, **pattern, method=options.method, calibration=batches, max_divergence=budget
    )
    report.print_pruned(summary)
    stage = "pruned"
    if original is not None:
        if shows_perplexity:
            perplexities[stage] = perplexity(model, data.evaluation)
        asp.distill(model, original, data.calibration)
        stage = "distilled"
    if options.quantize:
        if shows_perplexity:
            perplexities[stage] = perplexity(model, data.evaluation)
        device, stage = parse_device("cpu"), options.quantize  # Quantized layers run on the CPU.
        asp.quantize(model.to(device), options.quantize, calibration=data.calibration or None)
        report.print_quantized(asp.summary(model), options.quantize)

    # Measuring needs the original model too, and two models may not fit in memory. So the result is
    # normally saved first, where running out of memory cannot lose it. But if saving overwrites the
    # original's files, the original must be loaded first.
    if data.evaluation and original is None and rewrite.destination.replaces_source:
        original = loaded.reload()
    rewrite.save()
    if not data.evaluation:
        # The message suggests an `asp compare` command. If the original was overwritten, a
        # placeholder stands for the user's own copy of it.
        reference = "DENSE_COPY" if rewrite.destination.replaces_source else options.source
        return report.print_unmeasured(loaded, data.origin, options.out, reference)
    original = loaded.reload() if original is None else original
    comparison = asp.compare(model, original.to(device), data.evaluation)
    if shows_perplexity:
        stages = {"dense": comparison.reference_perplexity, **perplexities}
        stages[stage] = comparison.perplexity
        print("Perplexity:", ", ".join(f"{name} {value:.2f}" for name, value in stages.items()))
    advice = f"Prune again with {_gentler_options(loaded, options, is_calibrated)}."
    # The last argument is shown only if the damage is heavy.
    report.print_cost(comparison, data.origin, f"pruning damaged this model heavily. {advice}")


def pattern_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return `--pattern`, `--algo` and `--sparsity` as keyword arguments of `asp.prune_model`."""
    n, m = options.pattern
    return {"n": n, "m": m, "algo": options.algo, "sparsity": options.sparsity}


def _check_options(options: argparse.Namespace, is_calibrated: bool) -> None:
    """Raise if options conflict. `is_calibrated` says whether `--method` reads calibration data."""
    if options.max_divergence is not None and not is_calibrated:
        raise ValueError(f"--max-divergence needs a calibrated method, not {options.method}.")
    has_data = options.calibration or options.self_calibrate
    if has_data and not (is_calibrated or options.distill or options.quantize):
        raise ValueError(f"--method {options.method} does not use calibration data. Leave one out.")
    if options.quantize:
        _native.require("quantize")  # Raises if asp's C++ extension is unavailable.


def _require_self_calibration(loaded: LoadedModel, options: argparse.Namespace) -> None:
    """Raise an error that lists the user's choices, if the model cannot generate its own data."""
    alternative = ""
    if not options.distill and options.max_divergence is None:
        alternative = " If you will fine-tune it afterwards, --method magnitude needs no data."
    if not can_generate(loaded):
        data = describe_needed_data(loaded)
        advice = f"Give it {data} with --calibration." if data else "Calibrate it in Python."
        raise ValueError(
            f"{loaded.class_name} needs calibration data to stay accurate, and cannot generate its "
            f"own. {advice}{alternative}"
        )
    if loaded.is_transformer:  # A model of the transformers library, and not a diffusion model.
        try:
            loaded.tokenizer()
        except NoTokenizerError as error:
            raise ValueError(f"calibration needs a tokenizer. {error}{alternative}") from error


def _pruning_budget(
    model: nn.Module, batches: Batches, options: argparse.Namespace
) -> float | None:
    """Return the part of `--max-divergence` that quantizing leaves for pruning.

    Rounding errors are independent of pruning errors, so the divergences of quantizing and of
    pruning add up. The divergence of quantizing is measured on a quantized copy of the dense model.
    """
    budget: float | None = options.max_divergence
    if budget is None or not options.quantize:
        return budget
    sample = batches[:: max(1, len(batches) // _QUANTIZATION_TRIAL_BATCHES)]
    quantized = asp.quantize(copy.deepcopy(model).cpu(), options.quantize, calibration=sample)
    spent = asp.compare(quantized, model, sample).divergence
    if spent >= budget:
        raise ValueError(
            f"quantizing alone causes a divergence of {spent:.3g}, which exceeds --max-divergence "
            f"{budget:g}. Raise --max-divergence, or leave --quantize out."
        )
    print(f"Quantizing uses {spent:.3g} of --max-divergence. Pruning may use {budget - spent:.3g}.")
    return budget - spent


def _gentler_options(loaded: LoadedModel, options: argparse.Namespace, is_calibrated: bool) -> str:
    """Return the options that would lose less accuracy, to suggest them after heavy damage."""
    if not is_calibrated:
        has_data = options.calibration or can_generate(loaded)
        return "--method admm" if has_data else "--method admm and --calibration"
    if options.max_divergence is not None:
        return "a lower --max-divergence"
    suggestions = {
        "--calibration": not options.calibration,
        "--distill": not options.distill,
        "--pattern 8:16": options.pattern == (2, 4),
        "--method admm": options.method != "admm",
        "--max-divergence 0.1, which leaves sensitive layers dense": True,
    }
    return " or ".join(text for text, applies in suggestions.items() if applies)
