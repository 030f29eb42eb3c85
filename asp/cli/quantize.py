"""`asp quantize`: quantize a model, measure it, and save it. `asp export` shares the first two."""

from __future__ import annotations

import argparse
import contextlib

import asp
from asp import _native
from asp.cli import report
from asp.cli.calibration import Data
from asp.cli.models import ModelToRewrite
from asp.hf.inputs import dummy_inputs
from asp.hf.loaded_model import LoadedModel

_RANDOM_BATCH_SIZE, _RANDOM_TOKENS = 8, 64


def run(options: argparse.Namespace) -> None:
    _native.require("quantize")
    job = ModelToRewrite(options)
    quantize_and_report(job.loaded, job.data, options)
    job.save()


def quantize_and_report(loaded: LoadedModel, data: Data, options: argparse.Namespace) -> None:
    """Quantize `loaded.model` in place, and print what was quantized and its accuracy cost."""
    with loaded.add_output_hook() or contextlib.nullcontext():
        data.read(loaded)
        if not data.evaluation:
            # Some models need inputs that asp cannot make up, or lack the usual config fields.
            with contextlib.suppress(ValueError, AttributeError):
                batch = dummy_inputs(loaded, _RANDOM_BATCH_SIZE, _RANDOM_TOKENS)
                asp.compare(loaded.model, loaded.model, [batch])  # Raises if the model rejects it.
                data.evaluation = [batch]
                data.origin = "random inputs (give --eval DATA to measure on real ones)"
        asp.quantize(loaded.model, options.quantize, calibration=data.calibration or None)
        report.print_quantized(asp.summary(loaded.model), options.quantize)
        if not data.evaluation:
            return report.print_unmeasured(loaded, data.origin, options.out, options.source)
        # The original is loaded only now, after quantizing has freed the first float weights.
        comparison = asp.compare(loaded.model, loaded.reload(), data.evaluation)
    advice = "Use --calibration on data like yours, or leave sensitive layers out with --exclude."
    report.print_cost(comparison, data.origin, f"quantizing damaged this model heavily. {advice}")
