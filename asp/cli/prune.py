"""`asp prune`."""

from __future__ import annotations

import argparse
from typing import Any

import asp
from asp.cli.convert import report_saved
from asp.cli.sources import load_model, shard_bytes
from asp.masks.pattern import parse_pattern


def run(options: argparse.Namespace) -> None:
    limit = shard_bytes(options)
    n, m = options.pattern
    parse_pattern(n, m, options.algo, options.sparsity)  # before a long download
    if options.out.is_file():
        raise NotADirectoryError(f"--out {options.out} is a file, and a checkpoint is a folder.")
    model, folder = load_model(options)
    print(prune(model, options))

    from asp.hf.saving import save

    save(model, options.out, limit, companions=folder)
    report_saved(options.out, sum(each.nbytes for each in model.parameters()))


def prune(model: Any, options: argparse.Namespace) -> asp.Summary:
    if options.exclude:
        asp.set_excluded_layers(model, options.exclude)
    n, m = options.pattern
    return asp.prune_model(model, n, m, options.algo, sparsity=options.sparsity)
