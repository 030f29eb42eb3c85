"""`asp quantize`: quantize a model, measure its accuracy, and save it.

`asp export --quantize` also calls `quantize_and_report`.
"""

from __future__ import annotations

import argparse
import contextlib

import asp
from asp import _native
from asp.cli import report
from asp.cli.calibration import Data, require_self_calibration
from asp.cli.models import ModelToRewrite
from asp.formats.table import PRECISE, needs_calibration
from asp.hf.inputs import dummy_inputs
from asp.hf.loaded_model import LoadedModel
from asp.inference.quantize import refuse_rounding_twice

_RANDOM_BATCH_SIZE, _RANDOM_TOKENS = 8, 64  # For measuring on random inputs, if there is no data.


def run(options: argparse.Namespace) -> None:
    _native.require("quantize")  # Raises if asp's C++ extension is unavailable.
    rewrite = ModelToRewrite(options)  # Loads the model, and opens the data and the output folder.
    quantize_and_report(rewrite.loaded, rewrite.data, options)
    rewrite.save()


def quantize_and_report(loaded: LoadedModel, data: Data, options: argparse.Namespace) -> None:
    """Quantize `loaded.model` in place, and print what was quantized and its accuracy cost.

    `data` reads the batches that --calibration and --eval name.
    """
    # `options.quantize` is the name of the number format, from --weights or --quantize.
    refuse_rounding_twice(loaded.model.modules(), options.quantize)
    self_calibrate = needs_calibration(options.quantize) and not options.calibration
    if self_calibrate:
        require_self_calibration(loaded, f" {PRECISE} needs no data.")
    # The hook makes the model return the output that its users read, such as pooled embeddings. It
    # is None if the model needs no hook, and is removed when the block ends.
    with loaded.add_output_hook() or contextlib.nullcontext():
        # This fills `data.calibration` and `data.evaluation`, if there is any data.
        data.read(loaded, self_calibrate)
        if not data.evaluation:
            # Some models need inputs that asp cannot make up, or lack the usual config fields.
            with contextlib.suppress(ValueError, AttributeError):
                batch = dummy_inputs(loaded, _RANDOM_BATCH_SIZE, _RANDOM_TOKENS)
                asp.compare(loaded.model, loaded.model, [batch])  # Raises if the model rejects it.
                data.evaluation = [batch]
                data.origin = "random inputs (give --eval DATA to measure on real ones)"
        asp.quantize(
            loaded.model,
            options.quantize,
            calibration=data.calibration or None,
            min_agreement=options.min_agreement,
            max_divergence=options.max_divergence,
        )
        report.print_quantized(asp.summary(loaded.model), options.quantize)
        if not data.evaluation:
            # With no evaluation data, `data.origin` says why there is none, or is empty.
            return report.print_unmeasured(loaded, data.origin, options.out, options.source)
        # Load the original again for the comparison. Quantizing has freed the model's float weights
        # by now, so two float copies are never in memory together.
        comparison = asp.compare(loaded.model, loaded.reload(), data.evaluation)
    advice = "Use --calibration on data like yours, or leave sensitive layers out with --exclude."
    if needs_calibration(options.quantize):
        advice += f" With --min-agreement, the most fragile layers stay in {PRECISE}."
    report.print_cost(comparison, data.origin, f"quantizing damaged this model heavily. {advice}")
