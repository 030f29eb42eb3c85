"""`asp quantize`, and the same step within `asp export --quantize`."""

from __future__ import annotations

import argparse
import contextlib

import asp
from asp import _native
from asp.cli import cost
from asp.cli.calibration import Data, DataFiles, open_data_files, read_data
from asp.cli.sources import shard_bytes
from asp.folders.destination import Destination, require_writable
from asp.hf.example_inputs import dummy_inputs
from asp.hf.loaded_model import LoadedModel, open_model, use_final_outputs

_RANDOM_SAMPLES, _RANDOM_TOKENS = 8, 64


def run(options: argparse.Namespace) -> None:
    limit = shard_bytes(options)
    require_writable(options.out)
    _native.require("quantize")
    files = open_data_files(options)
    opened = open_model(options.source, options)
    destination = Destination(
        options.out, opened.folder, opened.sources, is_lossless=False, overwrite=options.overwrite
    )
    asp.unpack(opened.model)  # An int8 checkpoint is quantized again, with these options.
    if options.exclude:
        asp.set_excluded_layers(opened.model, options.exclude)
    original_bytes = opened.parameter_bytes()
    quantize_and_report(opened, files, options)
    opened.save(destination, limit, original_bytes)


def quantize_and_report(opened: LoadedModel, files: DataFiles, options: argparse.Namespace) -> None:
    """Quantize `opened.model` in place, and print its summary and how far its outputs moved."""
    with use_final_outputs(opened) or contextlib.nullcontext():
        data = read_data(opened, files, options)
        if not data.evaluation:
            _evaluate_on_random_inputs(opened, data)
        asp.quantize(opened.model, options.quantize, calibration=data.calibration or None)
        print(asp.summary(opened.model))
        if not data.evaluation:
            return cost.report_unmeasured(opened, data.origin, options.out, options.source)
        # Loaded only now, when the float weights of the first copy have been freed.
        original = opened.reopen(options)
        comparison = asp.compare(opened.model, original.model, data.evaluation)
    remedy = "--calibration on data like yours, or leave the fragile layers out with --exclude"
    cost.report(comparison, data.origin, f"quantizing damaged this model heavily. Use {remedy}.")


def _evaluate_on_random_inputs(opened: LoadedModel, data: Data) -> None:
    # Some models need inputs that asp cannot make up, or lack the usual config fields.
    with contextlib.suppress(ValueError, AttributeError):
        batch = dummy_inputs(opened, _RANDOM_SAMPLES, _RANDOM_TOKENS)
        asp.compare(opened.model, opened.model, [batch])
        data.evaluation = [batch]
        data.origin = "random inputs (give --eval DATA for the cost on real ones)"
