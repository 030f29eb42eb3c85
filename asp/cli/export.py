"""`asp export`."""

from __future__ import annotations

import argparse
import logging

import asp
from asp.cli.export_model import export_model, require_exportable
from asp.cli.models import open_model
from asp.serving.archive import refuse_folder


def run(options: argparse.Namespace) -> None:
    refuse_folder(options.out)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it misses a GPU
    opened = open_model(options.source, options)
    require_exportable(opened, options)
    if options.quantize:
        asp.quantize(opened.model, options.quantize)
    export_model(opened, options)
