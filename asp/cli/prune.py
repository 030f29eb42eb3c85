"""`asp prune`: prune a model, optionally distill and quantize it, save it, and measure it.

A *calibrated* method chooses weights by running the model on sample data. To *self-calibrate* is to
let the model generate that data. To *distill* is to fine-tune the pruned model to match the
original's outputs. A *budget* limits the accuracy loss, as a share of the original's answers
(*agreement*) or as a distance from its outputs (*divergence*).
"""

from __future__ import annotations

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import asp
from asp import _native
from asp._compat.language_models import is_causal
from asp.cli import distilling, report
from asp.cli.calibration import Data, require_self_calibration
from asp.cli.models import ModelToRewrite
from asp.evaluation.comparison import perplexity
from asp.formats.table import needs_calibration
from asp.hf.batches import can_generate
from asp.hf.loaded_model import LoadedModel
from asp.masks.pattern import parse_pattern
from asp.pruning.budget import Budget
from asp.pruning.method import Solver, all_methods


def run(options: argparse.Namespace) -> None:
    options.distill |= options.distill_steps is not None
    _check_options(options)
    with distilling.joined_ranks(options) as (device, is_first_rank):
        _prune(options, device, is_first_rank)


def _prune(options: argparse.Namespace, device: torch.device, is_first_rank: bool) -> None:
    pattern, is_calibrated = pattern_arguments(options), _is_calibrated(options)
    parse_pattern(**pattern)  # This raises if the pattern is invalid, before the model is loaded.
    # This loads the model, and opens the data files and the output folder. `for_measuring` then
    # moves the model to the device, and makes it return the output that should be compared, such as
    # a sentence embedder's pooled embeddings.
    rewrite = ModelToRewrite(options)
    loaded, model, data = rewrite.loaded.for_measuring(device), rewrite.loaded.model, rewrite.data

    needs_data = is_calibrated or options.distill or options.self_calibrate
    rounding_needs_data = bool(options.quantize) and needs_calibration(options.quantize)
    self_calibrate = (needs_data or rounding_needs_data) and not options.calibration
    if self_calibrate:
        is_required = options.distill or _names_budget(options) or rounding_needs_data
        alternative = " If you will fine-tune it afterwards, --method magnitude needs no data."
        require_self_calibration(loaded, "" if is_required else alternative)
    # This fills `data.calibration` and `data.evaluation` with batches. It also sets `data.origin`,
    # a text that tells the user where the evaluation batches came from, or why there are none.
    data.read(loaded, self_calibrate, has_budget=_has_budget(options))
    original = distill = None
    if options.distill:
        original, batches = copy.deepcopy(model), data.for_distilling(loaded)
        distill = functools.partial(
            distilling.distill, teacher=original, batches=batches, options=options
        )
    # `--eval` names the user's evaluation data. `is_causal` means a decoder-only language model.
    shows_perplexity = bool(options.eval) and is_causal(model)
    # The perplexity after each stage that runs: pruning, distilling and quantizing. The last stage
    # is left out, because `asp.compare` measures the final model below.
    perplexities: dict[str, float | None] = {}

    # With a budget, this chooses a pattern for each layer, and also distills.
    budget = _budget(options, data, distill) if _has_budget(options) else None
    calibration = data.calibration if is_calibrated else None
    summary = asp.prune_model(
        model, **pattern, method=options.method, calibration=calibration, _budget=budget
    )
    report.print_pruned(summary)
    if distill and not budget:
        if shows_perplexity:
            perplexities["pruned"] = perplexity(model, data.evaluation)
        distill(model)
    if not is_first_rank:
        return None  # Only rank 0 saves and reports.
    stage = "distilled" if distill else "pruned"
    if options.quantize:
        if shows_perplexity:
            perplexities[stage] = perplexity(model, data.evaluation)
        device, stage = torch.device("cpu"), options.quantize
        report.print_quantized(asp.summary(_quantize(options, data, model)), options.quantize)

    # Measuring needs the original model too, and two models may not fit in memory. So the result is
    # normally saved first, where running out of memory cannot lose it. But if saving overwrites the
    # original's files, the original must be loaded first.
    if data.evaluation and original is None and rewrite.destination.replaces_source:
        original = loaded.reload()
    rewrite.save()
    distilling.delete_saved_runs(options)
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
    n, m = options.pattern or (2, 4)
    return {"n": n, "m": m, "algo": options.algo, "sparsity": options.sparsity}


def _is_calibrated(options: argparse.Namespace) -> bool:
    # A `Solver` is a pruning method that needs statistics of each layer's inputs.
    return isinstance(all_methods()[options.method], Solver)


def _names_budget(options: argparse.Namespace) -> bool:
    return options.min_agreement is not None or options.max_divergence is not None


def _has_budget(options: argparse.Namespace) -> bool:
    """Tell whether a budget applies: the user's, or the default if the user named no pattern."""
    names_pattern = options.pattern is not None or options.sparsity is not None
    return _names_budget(options) or (_is_calibrated(options) and not names_pattern)


def _check_options(options: argparse.Namespace) -> None:
    """Raise if options conflict."""
    is_calibrated = _is_calibrated(options)
    if _names_budget(options) and not is_calibrated:
        flag = "--max-divergence" if options.min_agreement is None else "--min-agreement"
        raise ValueError(f"{flag} needs a calibrated method, not {options.method}.")
    has_data = options.calibration or options.self_calibrate
    if has_data and not (is_calibrated or options.distill or options.quantize):
        raise ValueError(f"--method {options.method} does not use calibration data. Leave one out.")
    if options.quantize:
        _native.require("quantize")  # Raises if asp's C++ extension is unavailable.


def _budget(
    options: argparse.Namespace, data: Data, distill: Callable[[nn.Module], None] | None
) -> Budget:
    """Return a budget that is checked on the final model, after distilling and quantizing."""
    return Budget(
        options.min_agreement,
        options.max_divergence,
        held_out=data.held_out,
        recover=distill,
        quantize=functools.partial(_quantize, options, data) if options.quantize else None,
        notify=functools.partial(print, flush=True),
    )


def _quantize(options: argparse.Namespace, data: Data, model: nn.Module) -> nn.Module:
    """Quantize the model in place. That moves it to the CPU, where quantized layers run."""
    return asp.quantize(model.cpu(), options.quantize, calibration=data.calibration or None)


def _gentler_options(loaded: LoadedModel, options: argparse.Namespace, is_calibrated: bool) -> str:
    """Return the options that would lose less accuracy, to suggest them after heavy damage."""
    if not is_calibrated:
        has_data = options.calibration or can_generate(loaded)
        return "--method admm" if has_data else "--method admm and --calibration"
    if _has_budget(options):
        return "a lower --max-divergence" if options.max_divergence else "a higher --min-agreement"
    suggestions = {
        "--calibration": not options.calibration,
        "--distill": not options.distill,
        "--pattern 8:16": options.pattern == (2, 4),
        "--method admm": options.method != "admm",
        "--min-agreement 0.95, which prunes sensitive layers less": True,
    }
    return " or ".join(text for text, applies in suggestions.items() if applies)
