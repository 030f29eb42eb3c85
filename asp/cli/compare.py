"""`asp compare`: measure how far a model's outputs are from those of a reference model."""

from __future__ import annotations

import argparse
import json
import sys

import asp
from asp.cli.calibration import EVAL_SEED, open_data
from asp.cli.models import open_model, parse_device
from asp.hf.batches import can_generate, describe_needed_data, generate_batches, read_batches
from asp.runtime.archive import names_export


def run(options: argparse.Namespace) -> None:
    # `source` is the data that --eval names, or None. `options.source` is the model to measure.
    device, source = parse_device(options.device), open_data(options.eval, options)
    # `for_measuring` moves a model to the device, and makes it return the output that its users
    # read, such as pooled sentence embeddings.
    loaded = open_model(options.source, options).for_measuring(device)
    reference = open_model(options.reference, options).for_measuring(device)
    if source:
        batches, _ = read_batches(source, reference, options.samples, options.sequence_length)
        # Say how many samples were read. With --json, standard output must hold only the JSON.
        print(source, file=sys.stderr if options.json else sys.stdout)
    elif names_export(options.reference):
        raise ValueError(
            "an export as the reference needs data to compare on. Give it with --eval."
        )
    elif can_generate(reference):
        # Without --eval, the reference model generates the samples.
        batches = generate_batches(reference, options.samples, options.sequence_length, EVAL_SEED)
    else:
        raise ValueError(
            f"{reference.class_name} cannot generate samples to compare on. "
            f"Give it {describe_needed_data(reference) or 'data'} with --eval."
        )
    comparison = asp.compare(loaded.model, reference.model, batches)
    print(json.dumps(comparison.to_dict()) if options.json else comparison)
