"""`asp inspect`: list the tensors of a checkpoint without building its model."""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

from asp._progress import progress
from asp._text import table
from asp.checkpoint.reader import DENSE, Checkpoint
from asp.checkpoint.stored import Stored
from asp.checkpoint.zero_counts import count_nonzero, recognize_pattern
from asp.cli.checkpoints import format_size, locate
from asp.folders.components import components_of
from asp.masks.checks import satisfies_pattern


def run(options: argparse.Namespace) -> None:
    source = locate(options.source)  # A local path. A model on the hub is downloaded first.
    # `format` names how the checkpoint is stored: dense, or in asp's or another library's format.
    format, tensors = DENSE, []
    # A diffusers pipeline has one checkpoint (component) in each subfolder. Others have just one.
    for component in components_of(source) if source.is_dir() else [source]:
        checkpoint = Checkpoint(component)
        # Report the format of the first component that is compressed.
        format = checkpoint.format if format == DENSE else format
        prefix = "" if component == source else f"{component.name}/"
        for name, stored in progress(checkpoint.tensors.items(), "Reading"):
            tensors.append(_describe(prefix + name, stored))
    totals = {key: sum(tensor[key] for tensor in tensors) for key in ("bytes", "dense_bytes")}
    if options.json:
        return print(json.dumps({"format": format, **totals, "tensors": tensors}, indent=2))
    header = ["tensor", "shape", "dtype", "pattern", "density", "size", "of dense"]
    print(*table([header, *map(_cells, tensors)]), sep="\n")
    size, share = _sizes(totals)
    print(f"{format}: {len(tensors)} tensors in {size}, {share} of their dense size.")


def _describe(name: str, stored: Stored) -> dict[str, Any]:
    """Read a stored tensor, and return its description as `--json` prints it."""
    tensor, mask = stored.read(), stored.mask
    nonzeros = count_nonzero(tensor)
    # `mask` is the saved pruning pattern, such as 2:4, with the dimension that it runs along, or
    # None. `stored.kept()` is the saved boolean mask. If `mask` is None or the two disagree, the
    # pattern is guessed from the zeros. The guess is None if the tensor has too few zeros.
    is_masked = mask is not None and satisfies_pattern(stored.kept(), *mask)
    pattern = mask.pattern if mask and is_masked else recognize_pattern(tensor, nonzeros)
    return {
        "name": name,
        "shape": list(stored.shape),
        # `number_format` names the type that a weight was quantized to, and is otherwise None.
        "dtype": stored.number_format or str(stored.dtype).removeprefix("torch."),
        "pattern": "dense" if pattern is None else str(pattern),
        "density": nonzeros / max(1, math.prod(stored.shape)),
        "masked": is_masked,
        "compressed": stored.is_compressed,
        "bytes": stored.bytes,
        "dense_bytes": tensor.nbytes,
    }


def _cells(entry: dict[str, Any]) -> list[str]:
    """Format an entry from `_describe` as a row of the table."""
    shape, density = "x".join(map(str, entry["shape"])) or "scalar", f"{entry['density']:.1%}"
    return [entry["name"], shape, entry["dtype"], entry["pattern"], density, *_sizes(entry)]


def _sizes(entry: dict[str, Any]) -> tuple[str, str]:
    """Format the stored size, both in bytes and as a percentage of the dense size."""
    share = f"{entry['bytes'] / entry['dense_bytes']:.1%}" if entry["dense_bytes"] else "-"
    return format_size(entry["bytes"]), share
