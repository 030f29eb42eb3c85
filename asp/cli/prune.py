"""`asp prune`."""

from __future__ import annotations

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F

import asp
from asp import _native
from asp._compat.language_models import is_causal
from asp._progress import progress
from asp.cli import cost
from asp.cli.calibration import open_data_files, read_data
from asp.cli.sources import shard_bytes
from asp.folders.destination import Destination, require_writable
from asp.hf.batches import Batches, can_generate, data_for
from asp.hf.loaded_model import LoadedModel, NoTokenizerError, open_to_measure, parse_device
from asp.masks.pattern import parse_pattern
from asp.pruning.method import Solver, all_methods

_QUANTIZATION_TRIAL_BATCHES = 16


def run(options: argparse.Namespace) -> None:
    # All that can fail without the model fails before its download.
    limit, is_calibrated = shard_bytes(options), _check_options(options)
    require_writable(options.out)
    options.device = parse_device(options.device)
    files = open_data_files(options)

    opened = open_to_measure(options.source, options)
    destination = Destination(
        options.out, opened.folder, opened.sources, is_lossless=False, overwrite=options.overwrite
    )
    model = asp.unpack(opened.model)  # An int8 checkpoint is pruned in floats.
    if options.exclude:
        asp.set_excluded_layers(model, options.exclude)
    needs_data = is_calibrated or options.distill or options.self_calibrate
    self_calibrate = needs_data and not files.calibration
    if self_calibrate:
        _require_own_samples(opened, options)
    data = read_data(opened, files, options, self_calibrate=self_calibrate)
    budget = _pruning_budget(model, data.calibration, options)
    teacher = copy.deepcopy(model) if options.distill else None
    original_bytes = opened.parameter_bytes()
    stages: dict[str, float] = {}
    has_perplexity = bool(files.evaluation) and is_causal(model)

    summary = prune(
        model,
        options,
        method=options.method,
        calibration=data.calibration if is_calibrated else None,
        max_divergence=budget,
    )
    stage = "pruned"
    if teacher is not None:
        stages |= {stage: perplexity(model, data.evaluation)} if has_perplexity else {}
        asp.distill(model, teacher, data.calibration)
        stage = "distilled"
    if options.quantize:
        stages |= {stage: perplexity(model, data.evaluation)} if has_perplexity else {}
        asp.quantize(model.cpu(), options.quantize, calibration=data.calibration or None)
        summary, stage = asp.summary(model), options.quantize
    print(summary)

    if data.evaluation and teacher is None and destination.replaces_source:
        teacher = opened.reopen(options).model
    opened.save(destination, limit, original_bytes)
    if not data.evaluation:
        original = "DENSE_COPY" if destination.replaces_source else options.source
        return cost.report_unmeasured(opened, data.origin, options.out, original)
    if teacher is None:  # Loaded only after saving, because two models may not fit in memory.
        teacher = opened.reopen(options).model
    teacher.to("cpu" if options.quantize else options.device)
    comparison = asp.compare(model, teacher, data.evaluation)
    if has_perplexity:
        figures = {"dense": comparison.reference_perplexity, **stages, stage: comparison.perplexity}
        print("Perplexity:", ", ".join(f"{name} {each:.2f}" for name, each in figures.items()))
    remedy = _remedy(opened, options, is_calibrated)
    cost.report(
        comparison, data.origin, f"pruning damaged this model heavily. Prune again with {remedy}."
    )


def _check_options(options: argparse.Namespace) -> bool:
    """Raise on options that conflict. Return whether the method reads calibration data."""
    n, m = options.pattern
    parse_pattern(n, m, options.algo, options.sparsity)
    is_calibrated = isinstance(all_methods()[options.method], Solver)
    if options.max_divergence is not None and not is_calibrated:
        raise ValueError(f"--max-divergence needs a calibrated method, not {options.method}.")
    has_data = options.calibration or options.self_calibrate
    if has_data and not (is_calibrated or options.distill or options.quantize):
        raise ValueError(f"--method {options.method} does not read --calibration. Leave one out.")
    if options.quantize:
        _native.require("quantize")
    return is_calibrated


def _require_own_samples(opened: LoadedModel, options: argparse.Namespace) -> None:
    """Raise, with the remedies, if the model cannot generate its own calibration data."""
    by_magnitude = (
        ""
        if options.distill or options.max_divergence is not None
        else " If you will fine-tune it afterwards, --method magnitude needs no data."
    )
    if not can_generate(opened):
        data = data_for(opened)
        remedy = f"Give it {data} with --calibration." if data else "Calibrate it in Python."
        raise ValueError(
            f"{opened.kind} needs calibration data to stay accurate, and cannot generate its own. "
            f"{remedy}{by_magnitude}"
        )
    if opened.is_transformer:
        try:
            opened.tokenizer()
        except NoTokenizerError as error:
            raise ValueError(f"calibration needs a tokenizer. {error}{by_magnitude}") from error


def _pruning_budget(model: Any, calibration: Batches, options: argparse.Namespace) -> float | None:
    """Return the part of `--max-divergence` that quantizing leaves for pruning.

    Rounding errors are independent of pruning errors, so the two divergences add.
    """
    budget: float | None = options.max_divergence
    if budget is None or not options.quantize:
        return budget
    sample = calibration[:: max(1, len(calibration) // _QUANTIZATION_TRIAL_BATCHES)]
    quantized = asp.quantize(copy.deepcopy(model).cpu(), options.quantize, calibration=sample)
    spent = asp.compare(quantized, model, sample).divergence
    if spent >= budget:
        raise ValueError(
            f"quantizing alone causes a divergence of {spent:.3g}, which exceeds --max-divergence "
            f"{budget:g}. Raise the budget, or leave --quantize out."
        )
    print(f"Quantizing takes {spent:.3g} of the budget, and leaves {budget - spent:.3g} to prune.")
    return budget - spent


def _remedy(opened: LoadedModel, options: argparse.Namespace, is_calibrated: bool) -> str:
    """The options to suggest after heavy damage."""
    if not is_calibrated:
        has_data = options.calibration or can_generate(opened)
        return "--method admm" if has_data else "--method admm and --calibration"
    if options.max_divergence is not None:
        return "a lower --max-divergence"
    suggestions = {
        "--calibration": not options.calibration,
        "--distill": not options.distill,
        "--pattern 8:16": options.pattern == (2, 4),
        "--method admm": options.method != "admm",
        "--max-divergence 0.1, which leaves fragile layers dense": True,
    }
    return " or ".join(text for text, applies in suggestions.items() if applies)


def prune(model: Any, options: argparse.Namespace, **more: Any) -> asp.Summary:
    n, m = options.pattern
    return asp.prune_model(model, n, m, options.algo, sparsity=options.sparsity, **more)


@torch.no_grad()
def perplexity(model: Any, batches: Batches) -> float:
    losses = []
    for batch in progress(batches, "Evaluating", "window"):
        ids = batch["input_ids"].to(getattr(model, "device", "cpu"))
        logits = model(input_ids=ids, use_cache=False).logits
        losses.append(F.cross_entropy(logits[0, :-1].float(), ids[0, 1:]))
    return torch.stack(losses).mean().exp().item()
