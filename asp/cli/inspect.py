"""`asp inspect`."""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

from asp._progress import progress
from asp._table import table
from asp.checkpoint.metadata import MaskNote
from asp.checkpoint.quantized import Quantized
from asp.checkpoint.reader import DENSE, Checkpoint
from asp.checkpoint.stored import Stored
from asp.checkpoint.zero_counts import count_nonzero, pattern_of
from asp.cli.sources import locate
from asp.cli.text import size
from asp.folders.components import components_of
from asp.masks.checks import holds


def run(options: argparse.Namespace) -> None:
    source = locate(options.source)
    checkpoints = {
        f"{each.name}/" * (each.parent == source != each): Checkpoint(each)
        for each in (components_of(source) if source.is_dir() else [source])
    }
    format = next((each.format for each in checkpoints.values() if each.format != DENSE), DENSE)
    tensors = [
        _describe(prefix + name, stored, checkpoint.notes.masks.get(name))
        for prefix, checkpoint in checkpoints.items()
        for name, stored in progress(checkpoint.tensors.items(), "Reading")
    ]
    totals = {key: sum(each[key] for each in tensors) for key in ("bytes", "dense_bytes")}
    if options.json:
        print(json.dumps({"format": format, **totals, "tensors": tensors}, indent=2))
        return
    header = ["tensor", "shape", "dtype", "pattern", "density", "size", "of dense"]
    print(*table([header, *map(_cells, tensors)]), sep="\n")
    print(
        f"{format}: {len(tensors)} tensors in {size(totals['bytes'])}, "
        f"{_share(totals)} of their dense size."
    )


def _describe(name: str, stored: Stored, mask: MaskNote | None) -> dict[str, Any]:
    tensor = stored.read()
    is_int8 = isinstance(stored, Quantized)
    nonzeros = count_nonzero(tensor)
    is_masked = mask is not None and holds(stored.kept(), *mask)
    pattern = mask.pattern if mask and is_masked else pattern_of(tensor, nonzeros)
    return {
        "name": name,
        "shape": list(stored.shape),
        "dtype": "int8" if is_int8 else str(stored.dtype).removeprefix("torch."),
        "pattern": "dense" if pattern is None else str(pattern),
        "density": nonzeros / max(1, math.prod(stored.shape)),
        "masked": is_masked,
        "compressed": stored.is_compressed,
        "bytes": stored.bytes,
        "dense_bytes": tensor.nbytes,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    shape, density = "x".join(map(str, row["shape"])) or "scalar", f"{row['density']:.1%}"
    return [
        row["name"],
        shape,
        row["dtype"],
        row["pattern"],
        density,
        size(row["bytes"]),
        _share(row),
    ]


def _share(row: dict[str, Any]) -> str:
    return f"{row['bytes'] / row['dense_bytes']:.1%}" if row["dense_bytes"] else "-"
