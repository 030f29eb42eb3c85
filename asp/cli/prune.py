"""`asp prune`."""

from __future__ import annotations

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F

import asp
from asp._progress import progress
from asp.cli import texts
from asp.cli.batches import Batches, own_text, text_batches
from asp.cli.convert import report_saved
from asp.cli.sources import load_model, shard_bytes
from asp.masks.pattern import parse_pattern
from asp.model.language import is_causal
from asp.pruning.method import Chooser, Solver, all_methods, parse_method


def run(options: argparse.Namespace) -> None:
    # All that can fail without the model fails before its download.
    limit = shard_bytes(options)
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
        raise ValueError(f"{asked[0]} needs --calibration FILE or --self-calibrate.")
    is_calibrated = has_data and not isinstance(named, Chooser)
    if needing["--max-divergence"] and not is_calibrated:
        raise ValueError(f"--max-divergence needs a calibrated method, not {options.method}.")
    if has_data and not (is_calibrated or options.distill or options.quantize):
        raise ValueError(f"--method {options.method} does not read --calibration. Leave one out.")
    method = parse_method(options.method, bool(is_calibrated)).name
    if options.out.is_file():
        raise NotADirectoryError(f"--out {options.out} is a file, and a checkpoint is a folder.")
    contents = [path and texts.read_text(path) for path in (options.calibration, options.eval)]

    model, folder = load_model(options)
    if options.eval and not is_causal(model):
        raise ValueError(f"--eval needs a causal language model, got {type(model).__name__}.")
    calibration, held_out = (
        text_batches(text, model, options) if text else [] for text in contents
    )
    asp.unpack(model)  # a checkpoint in int8 loads as that
    if options.self_calibrate:
        calibration = own_text(model, options, "Give it --calibration FILE.")
    teacher = copy.deepcopy(model) if options.distill else None
    perplexities = {"dense": perplexity(model, held_out)} if held_out else {}
    summary = prune(
        model,
        options,
        method=method,
        calibration=calibration if is_calibrated else None,
        max_divergence=options.max_divergence,
    )
    before = sum(each.nbytes for each in model.parameters())
    if held_out:
        perplexities["pruned"] = perplexity(model, held_out)
    if teacher is not None:
        asp.distill(model, teacher, calibration)
        if held_out:
            perplexities["distilled"] = perplexity(model, held_out)
    if options.quantize:
        summary = asp.summary(
            asp.quantize(model, options.quantize, calibration=calibration or None)
        )
        if held_out:
            perplexities[options.quantize] = perplexity(model, held_out)
    print(summary)
    if held_out:
        print(
            "Perplexity:",
            ", ".join(f"{stage} {value:.2f}" for stage, value in perplexities.items()),
        )

    from asp.hf.saving import save

    save(model, options.out, limit, side_files=folder)
    report_saved(options.out, before)


def prune(model: Any, options: argparse.Namespace, **more: Any) -> asp.Summary:
    if options.exclude:
        asp.set_excluded_layers(model, options.exclude)
    n, m = options.pattern
    return asp.prune_model(model, n, m, options.algo, sparsity=options.sparsity, **more)


@torch.no_grad()
def perplexity(model: Any, batches: Batches) -> float:
    losses = []
    for batch in progress(batches, "Evaluating", "window"):
        ids = batch["input_ids"]
        logits = model(input_ids=ids, use_cache=False).logits
        losses.append(F.cross_entropy(logits[0, :-1].float(), ids[0, 1:]))
    return torch.stack(losses).mean().exp().item()
