"""`asp compress` and `asp decompress`."""

from __future__ import annotations

import argparse
from pathlib import Path

from asp.checkpoint import convert
from asp.checkpoint.files import find_shards
from asp.cli.sources import locate, shard_bytes
from asp.cli.text import size


def run(options: argparse.Namespace) -> None:
    limit, source = shard_bytes(options), locate(options.source)
    before = size_on_disk(source)
    action = convert.compress if options.command == "compress" else convert.decompress
    action(source, options.target, limit)
    report_saved(options.target, before)


def size_on_disk(checkpoint: Path) -> int:
    return sum(shard.stat().st_size for shard in find_shards(checkpoint))


def report_saved(folder: Path, before: int) -> None:
    after = size_on_disk(folder)
    print(f"Wrote {size(after)} to {folder}: {after / max(before, 1):.1%} of {size(before)}.")
