"""`asp compress` and `asp decompress`."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from asp.checkpoint import convert
from asp.checkpoint.components import components_of, rewrite, warn_of_other_model
from asp.checkpoint.files import find_shards
from asp.checkpoint.reader import Checkpoint
from asp.cli.sources import locate, require_writable, shard_bytes
from asp.cli.text import size


def run(options: argparse.Namespace) -> None:
    require_writable(options.target)
    limit, source = shard_bytes(options), locate(options.source)
    warn_of_other_model(source, options.target)
    before, components = size_on_disk(source), components_of(source)
    for later in components[1:]:
        Checkpoint(later)  # damage is found before anything is written
    action = convert.compress if options.command == "compress" else convert.decompress
    rewrite(source, options.target, components, functools.partial(action, shard_bytes=limit))
    report_saved(options.target, size_on_disk(options.target), before)


def size_on_disk(checkpoint: Path) -> int:
    return sum(
        shard.stat().st_size for each in components_of(checkpoint) for shard in find_shards(each)
    )


def report_saved(folder: Path, after: int, before: int) -> None:
    print(f"Wrote {size(after)} to {folder}: {after / max(before, 1):.1%} of {size(before)}.")
