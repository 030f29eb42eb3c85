"""`asp prune`."""

from __future__ import annotations

import argparse
import copy
import warnings
from typing import Any

import torch
import torch.nn.functional as F

import asp
from asp import _native
from asp._progress import progress
from asp.checkpoint.components import warn_of_other_model
from asp.cli import cost
from asp.cli.batches import Batches, can_write, data_for, open_data, own_batches, read_batches
from asp.cli.compare import EVAL_SPLITS, OWN_SEED
from asp.cli.convert import report_saved, size_on_disk
from asp.cli.data.reading import Reading
from asp.cli.models import NoTokenizerError, Opened, open_to_measure, parse_device
from asp.cli.sources import require_writable, shard_bytes
from asp.masks.pattern import parse_pattern
from asp.model.language import is_causal
from asp.pruning.method import Chooser, Solver, all_methods, parse_method

_OWN_SAMPLES = 16  # to measure on, where there is no data


def run(options: argparse.Namespace) -> None:
    # All that can fail without the model fails before its download.
    limit, (method, is_calibrated) = shard_bytes(options), _checked_method(options)
    require_writable(options.out)
    options.device = parse_device(options.device)
    training = open_data(options.calibration, options, "train", "validation")
    testing = open_data(options.eval, options, *EVAL_SPLITS)
    if training and testing and training.starts_as(testing):
        warnings.warn(
            "--eval starts as --calibration does, so the cost will look too low. Use other data.",
            stacklevel=1,
        )

    opened = open_to_measure(options.source, options)
    warn_of_other_model(opened.folder, options.out)
    model = asp.unpack(opened.model)  # a checkpoint in int8 loads as that
    if options.exclude:
        asp.set_excluded_layers(model, options.exclude)
    calibration, held_out, origin = _batches(opened, training, testing, options)
    if testing:  # so that data which the model refuses fails now
        asp.compare(model, model, held_out[:1])
    teacher = copy.deepcopy(model) if options.distill else None
    before = sum(each.nbytes for each in model.parameters())
    stages: dict[str, float] = {}
    has_perplexity = bool(testing) and is_causal(model)

    summary = prune(
        model,
        options,
        method=method,
        calibration=calibration if is_calibrated else None,
        max_divergence=options.max_divergence,
    )
    stage = "pruned"
    if teacher is not None:
        stages |= {stage: perplexity(model, held_out)} if has_perplexity else {}
        asp.distill(model, teacher, calibration)
        stage = "distilled"
    if options.quantize:
        stages |= {stage: perplexity(model, held_out)} if has_perplexity else {}
        asp.quantize(model.cpu(), options.quantize, calibration=calibration or None)
        summary, stage = asp.summary(model), options.quantize
    print(summary)

    is_in_place = options.out.exists() and options.out.samefile(opened.folder)
    if held_out and teacher is None and is_in_place:
        teacher = open_to_measure(options.source, options).model
    opened.save(options.out, limit)
    written = options.out / opened.component.relative_to(opened.folder)
    report_saved(options.out, size_on_disk(written), before)
    if not held_out:
        return cost.report_unmeasured(opened, options, origin, is_in_place)
    if teacher is None:  # only now, as two models may not fit in memory
        teacher = open_to_measure(options.source, options).model
    comparison = asp.compare(model, teacher.cpu() if options.quantize else teacher, held_out)
    if has_perplexity:
        figures = {"dense": comparison.reference_perplexity, **stages, stage: comparison.perplexity}
        print("Perplexity:", ", ".join(f"{name} {each:.2f}" for name, each in figures.items()))
    cost.report(comparison, origin, opened, options)


def _checked_method(options: argparse.Namespace) -> tuple[str, bool]:
    """Its name, and whether it reads the calibration."""
    n, m = options.pattern
    parse_pattern(n, m, options.algo, options.sparsity)
    named = all_methods().get(options.method)
    has_data = options.calibration or options.self_calibrate
    needing = {
        "--distill": options.distill,
        "--max-divergence": options.max_divergence is not None,
        f"--method {options.method}": isinstance(named, Solver),
    }
    if not has_data and (asked := [flag for flag, is_given in needing.items() if is_given]):
        raise ValueError(f"{asked[0]} needs --calibration DATA or --self-calibrate.")
    is_calibrated = has_data and not isinstance(named, Chooser)
    if needing["--max-divergence"] and not is_calibrated:
        raise ValueError(f"--max-divergence needs a calibrated method, not {options.method}.")
    if has_data and not (is_calibrated or options.distill or options.quantize):
        raise ValueError(f"--method {options.method} does not read --calibration. Leave one out.")
    method = parse_method(options.method, bool(is_calibrated)).name
    if options.quantize:
        _native.require("quantize")
    if options.field and not (options.calibration or options.eval):
        raise ValueError("--field names a column of --calibration or --eval, and neither is given.")
    return method, bool(is_calibrated)


def _batches(
    opened: Opened, training: Reading | None, testing: Reading | None, options: argparse.Namespace
) -> tuple[Batches, Batches, str]:
    """To calibrate on, and to measure on; and what the second are, or why there are none."""
    if options.self_calibrate and not can_write(opened):
        raise ValueError(
            f"{opened.kind} writes no text of its own. "
            f"Give it {data_for(opened) or 'data'} with --calibration."
        )
    calibration: Batches = []
    held_out, origin = calibration, ""
    if training:
        calibration, held_out = read_batches(training, opened, options, holds_out=not testing)
        origin = "calibration data that was held out" * bool(held_out)
        print(training)
    if testing:
        held_out, origin = read_batches(testing, opened, options)[0], repr(str(testing.path))
        print(testing)
    if options.self_calibrate:
        calibration = own_batches(opened, options, options.samples, seed=0)
    if not held_out and can_write(opened):
        try:
            held_out = own_batches(opened, options, min(options.samples, _OWN_SAMPLES), OWN_SEED)
            origin = "samples that the model made before it was pruned"
        except NoTokenizerError:
            origin = "The model has no tokenizer that opens. "
        except Exception as error:  # of the model's own code, which pruning does not need
            origin = f"The model made no samples ({str(error).partition(chr(10))[0]}). "
    return calibration, held_out, origin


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
