"""Prints what pruning or quantizing did to a model, and how much accuracy that cost."""

from __future__ import annotations

import collections
import shlex
import warnings
from collections.abc import Iterable
from pathlib import Path

import asp
from asp._text import first_few
from asp.formats.table import QUANTIZED
from asp.hf.batches import describe_needed_data
from asp.hf.loaded_model import LoadedModel

# Limits on how far a model's outputs may be from the original's: the KL divergence, the agreement
# of their answers, and the cosine similarity. Beyond one of these limits, the model is so damaged
# that its users would notice at once.
_MAX_KL, _MIN_AGREEMENT, _MIN_COSINE = 0.5, 0.8, 0.9


def print_pruned(summary: asp.Summary) -> None:
    """Print the totals, and which layers were not pruned as the user asked, and why."""
    # A printed summary is a table, then the totals, then any remarks about weights that asp cannot
    # prune. The table is not printed here.
    _, totals, remarks = str(summary).rpartition(summary.totals())
    print(totals)
    notes = []
    for layer in summary.to_dict()["layers"]:
        # Under a budget, asp chooses each layer's pattern. "choice" says why this layer got its
        # pattern, and "skipped" says why the layer was not pruned.
        if reason := layer["choice"] or layer["skipped"]:
            # A note from a budget ends in figures that differ for every layer. Drop them.
            is_budget = "max_divergence=" in reason or "min_agreement=" in reason
            note = reason.partition(": ")[0] if is_budget else f"skipped: {reason}"
            notes.append((note, layer["name"]))
        if layer["fallback"]:  # Why the requested method could not be used for this layer.
            notes.append((f"pruned by magnitude: {layer['fallback']}", layer["name"]))
    _print_groups(notes)
    if remarks:
        print(remarks.strip())


def print_quantized(summary: asp.Summary, number_format: str) -> None:
    """Print how many layers run on each quantized kernel, and why some lack `number_format`."""
    # A row's "dtype" is the name of the number format if the layer is quantized.
    layers = summary.to_dict()["layers"]
    number_formats = {format.number_format for format in QUANTIZED.values()}
    kernels = collections.Counter(row["kernel"] for row in layers if row["dtype"] in number_formats)
    counts = ", ".join(f"{count} {kernel}" for kernel, count in kernels.most_common())
    print(f"Quantized {kernels.total()} of {len(layers)} layers: {counts}.")
    others = (row for row in layers if row["dtype"] != number_format)
    _print_groups((row["kernel_reason"] or "not quantized", row["name"]) for row in others)


def _print_groups(notes: Iterable[tuple[str, str]]) -> None:
    """Given (note, layer name) pairs, print each distinct note once, with its first few layers."""
    groups = collections.defaultdict(list)
    for note, name in notes:
        groups[note].append(name)
    for note, names in groups.items():
        print(f"  {note} ({first_few(names)})")


def print_cost(comparison: asp.Comparison, origin: str, warning_if_heavy: str) -> None:
    """Print the comparison with the original model, and warn if the damage is heavy.

    Damage is heavy beyond one of the limits at the top of this file. `origin` describes the
    evaluation data. `warning_if_heavy` is the text of the warning.
    """
    print(f"Accuracy cost, measured on {origin}:", comparison, sep="\n", flush=True)
    if _is_heavy_damage(comparison):
        warnings.warn(warning_if_heavy, stacklevel=1)


def print_unmeasured(loaded: LoadedModel, reason: str, result: Path, original: str) -> None:
    """Say that there was no data to measure accuracy on, and how the user can measure it.

    `reason` is a sentence that says why there was no data, or "". `result` and `original` are the
    saved model and its source, for the suggested `asp compare` command.
    """
    command = shlex.join(["asp", "compare", str(result), original, "--eval", "DATA"])
    data = describe_needed_data(loaded)  # None if the command cannot read this model's data.
    advice = f"run {command!r}, where DATA is {data}" if data else "call asp.compare in Python"
    print(f"The accuracy cost is unmeasured, and may be large. {reason}To measure it, {advice}.")


def _is_heavy_damage(comparison: asp.Comparison) -> bool:
    # A language model's next token is often a close call, so low agreement is normal there.
    # Agreement therefore counts only for other models, which have no perplexity.
    agreement = comparison.top1_agreement if comparison.agreement is None else comparison.agreement
    if comparison.perplexity is None and agreement is not None and agreement < _MIN_AGREEMENT:
        return True
    if comparison.top1_agreement is None:  # The outputs are not logits, but embeddings or the like.
        return comparison.cosine is not None and comparison.cosine < _MIN_COSINE
    return comparison.divergence > _MAX_KL
