"""Print the accuracy cost of pruning or quantizing."""

from __future__ import annotations

import shlex
import warnings
from pathlib import Path

import asp
from asp.hf.batches import data_for
from asp.hf.loaded_model import LoadedModel

# Past these, users of the model would notice at once. A language model's next token is often a
# close call, so its agreement says little.
_HEAVY_KL, _FEWEST_AGREEING, _LOWEST_COSINE = 0.5, 0.8, 0.9


def report(comparison: asp.Comparison, data: str, warning_if_heavy: str) -> None:
    print(f"The cost, on {data}:", comparison, sep="\n", flush=True)
    if _is_heavy(comparison):
        warnings.warn(warning_if_heavy, stacklevel=1)


def report_unmeasured(opened: LoadedModel, reason: str, result: Path, original: str) -> None:
    command = shlex.join(["asp", "compare", str(result), original, "--eval", "DATA"])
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
