"""Resolves the options that say where a checkpoint is and how to shard it.

This module must import without transformers, which only a hub name needs.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from asp.checkpoint.writer import SHARD_SIZE, parse_size

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str, *, with_pickles: bool = False) -> Path:
    """Return the local file or folder that `source` names, or download the hub model of that name.

    With `with_pickles`, a hub model that has no safetensors is downloaded as PyTorch .bin files.
    """
    path = Path(source)
    if source and path.exists():
        return path
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(f"{source!r}: no such file or folder.")
    from asp.hf.loaded_model import download_model

    return download_model(source, with_pickles=with_pickles)


def shard_bytes(options: argparse.Namespace) -> int:
    """Return `--max-shard-size` in bytes."""
    return parse_size(options.max_shard_size or SHARD_SIZE)
