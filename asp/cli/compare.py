"""`asp compare`."""

from __future__ import annotations

import argparse
import json

import asp
from asp.cli import texts
from asp.cli.batches import own_text, text_batches
from asp.cli.sources import load_model


def run(options: argparse.Namespace) -> None:
    text = options.eval and texts.read_text(options.eval)
    theirs = argparse.Namespace(**{**vars(options), "source": options.reference})
    (model, _), (reference, _) = load_model(options), load_model(theirs)
    if text:
        batches = text_batches(text, reference, theirs)
    else:  # with another seed than --self-calibrate's
        batches = own_text(reference, theirs, "Give it text with --eval FILE.", seed=1)
    comparison = asp.compare(model, reference, batches)
    print(json.dumps(comparison.to_dict()) if options.json else comparison)
