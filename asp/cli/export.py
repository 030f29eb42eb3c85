"""`asp export`: compiles a model, optionally after quantizing it, into one `.pt2` file.

The file, called an *export*, holds native code from AOTInductor. `asp.load_exported` opens it.
"""

from __future__ import annotations

import argparse
import logging
import sys
import time

import asp
from asp.cli.calibration import Data
from asp.cli.checkpoints import format_size
from asp.cli.models import open_model
from asp.cli.quantize import quantize_and_report
from asp.exporting.archive import writable_folder
from asp.hf.export_inputs import export_arguments, require_exportable
from asp.hf.loaded_model import LoadedModel
from asp.runtime.archive import is_export, refuse_folder


def run(options: argparse.Namespace) -> None:
    refuse_folder(options.out)
    if options.out.exists() and not (options.overwrite or is_export(options.out)):
        raise FileExistsError(
            f"{options.out} exists, and is not a file that asp exported. Name another file, or "
            "add --overwrite."
        )
    if (options.calibration or options.eval) and not options.quantize:
        raise ValueError("--calibration and --eval apply to --quantize, which is not given.")
    if (options.min_agreement, options.max_divergence) != (None, None) and not options.quantize:
        raise ValueError("a budget applies to --quantize, which is not given.")
    data = Data(options)  # Opens the --calibration and --eval files, so that bad ones fail early.
    # torch's `cpp_extension` module warns if it finds no CUDA runtime, which an export for the CPU
    # does not need.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # `loaded` holds the model, together with the library and folder that it came from.
    loaded = open_model(options.source, options)
    # This refuses a diffusers or encoder-decoder model, or a bad --max-length, before slow work.
    require_exportable(loaded, options.max_length)
    # Create the output's folder and check that it is writable, before the slow quantizing step.
    writable_folder(options.out)
    if options.quantize:
        quantize_and_report(loaded, data, options)
    export_model(loaded, options)


def export_model(loaded: LoadedModel, options: argparse.Namespace) -> None:
    """Compile the model, write it to `options.out`, and print its inputs and outputs."""
    print(f"Compiling {type(loaded.model).__name__}. It takes a minute or more.", file=sys.stderr)
    start, path = time.perf_counter(), options.out
    asp.export(path=path, **export_arguments(loaded, options.max_length))
    seconds, written = time.perf_counter() - start, format_size(path.stat().st_size)
    # A loaded export prints as its arguments and outputs, or as a language model's length limit.
    print(f"Wrote {written} to {path} in {seconds:.0f} s: {asp.load_exported(path)}")
