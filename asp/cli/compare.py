"""`asp compare`."""

from __future__ import annotations

import argparse
import json
import sys

import asp
from asp.cli.calibration import EVAL_SEED, EVAL_SPLITS
from asp.hf.batches import can_generate, data_for, open_data, own_batches, read_batches
from asp.hf.loaded_model import open_to_measure, parse_device


def run(options: argparse.Namespace) -> None:
    options.device = parse_device(options.device)
    reading = open_data(options.eval, options, *EVAL_SPLITS)
    opened, reference = (
        open_to_measure(each, options) for each in (options.source, options.reference)
    )
    if reading:
        batches, _ = read_batches(reading, reference, options)
        print(reading, file=sys.stderr if options.json else sys.stdout)
    elif can_generate(reference):
        batches = own_batches(reference, options, options.samples, EVAL_SEED)
    else:
        raise ValueError(
            f"{reference.kind} writes no text of its own. "
            f"Give it {data_for(reference) or 'data'} with --eval."
        )
    comparison = asp.compare(opened.model, reference.model, batches)
    print(json.dumps(comparison.to_dict()) if options.json else comparison)
