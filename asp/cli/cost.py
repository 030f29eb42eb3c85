"""What `asp prune` says that pruning cost."""

from __future__ import annotations

import argparse
import shlex
import warnings

import asp
from asp.cli.batches import can_write, data_for
from asp.cli.models import Opened

# Past these, users of the model would notice at once. A language model's next token is often a
# close call, so its agreement says little.
_HEAVY_KL, _FEWEST_AGREEING, _LOWEST_COSINE = 0.5, 0.8, 0.9


def report(
    comparison: asp.Comparison, data: str, opened: Opened, options: argparse.Namespace
) -> None:
    print(f"The cost, on {data}:", comparison, sep="\n", flush=True)
    if _is_heavy(comparison):
        warnings.warn(
            f"pruning damaged this model heavily. Prune again with {_next_step(opened, options)}.",
            stacklevel=1,
        )


def report_unmeasured(
    opened: Opened, options: argparse.Namespace, reason: str, is_in_place: bool
) -> None:
    dense = "DENSE_COPY" if is_in_place else options.source
    command = shlex.join(["asp", "compare", str(options.out), dense, "--eval", "DATA"])
    data = data_for(opened)
    way = f"run {command!r}, where DATA is {data}" if data else "call asp.compare in Python"
    print(f"The cost is unmeasured, and may be heavy. {reason}To measure it, {way}.")


def _is_heavy(found: asp.Comparison) -> bool:
    if found.top1_agreement is None:
        return found.cosine is not None and found.cosine < _LOWEST_COSINE
    is_language = found.perplexity is not None
    return found.divergence > _HEAVY_KL or (
        not is_language and found.top1_agreement < _FEWEST_AGREEING
    )


def _next_step(opened: Opened, options: argparse.Namespace) -> str:
    if not (options.calibration or options.self_calibrate):
        own = "--self-calibrate, or " * can_write(opened)
        return f"{own}--calibration and {data_for(opened) or 'data'}"
    if options.max_divergence is not None:
        return "a lower --max-divergence"
    milder = ["--distill"] * (not options.distill) + ["--pattern 8:16"] * (
        options.pattern == (2, 4)
    )
    milder += ["--method admm"] * (options.method not in (None, "admm"))
    return " or ".join([*milder, "--max-divergence 0.1, which leaves fragile layers dense"])
