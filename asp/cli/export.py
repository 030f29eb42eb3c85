"""`asp export`."""

from __future__ import annotations

import argparse
import logging

from asp.cli.calibration import open_data_files
from asp.cli.quantize import quantize_and_report
from asp.hf.export_inputs import export_model, require_exportable
from asp.hf.loaded_model import open_model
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
    files = open_data_files(options)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it misses a GPU
    opened = open_model(options.source, options)
    require_exportable(opened, options)
    if options.quantize:
        quantize_and_report(opened, files, options)
    export_model(opened, options)
