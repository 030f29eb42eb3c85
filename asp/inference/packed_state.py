"""Writes and reads a packed weight's entries in a `state_dict`. docs/formats.md describes them.

A *packed* weight is a few compact tensors in one of the formats of formats/table.py. Beside those
tensors, the entry `weight_layout` gives the format and the shape, and `weight_mask` gives the
sparsity pattern. `weight_layout` is a vector of integers that starts with a *layout version*:

    [1 or 2, *shape]                                 the format follows from the tensors' names
    [3, format version, rank, *shape, *name bytes]   the format is named

The formats that formats/unnamed.py lists use version 1, or 2 if they are quantized. Any format that
is added later uses 3. A *format version* is the revision of that one format's tensors.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from asp.formats import table, unnamed
from asp.formats.format import PackedWeight

LAYOUT, MASK = "weight_layout", "weight_mask"
# A format's first tensor is the layer's parameter, because transformers, for one, reads a model's
# dtype and device from its parameters. The other tensors are buffers, named here for each format.
# `WITH_KERNELS` leaves out the formats that are only for storage, which no layer can hold.
BUFFER_NAMES = {
    name: tuple(f"weight_{tensor}" for tensor in format.tensor_names[1:])
    for name, format in table.WITH_KERNELS.items()
}
# All keys that a packed layer may have in a `state_dict`, beside "weight".
PACKED_KEYS = (LAYOUT, MASK, *sorted({key for keys in BUFFER_NAMES.values() for key in keys}))
# The layout version that includes the format's name.
_NAMED_LAYOUT = 3


def layout_tensor(weight: PackedWeight) -> Tensor:
    """Return the `weight_layout` entry, which gives the weight's format and shape."""
    if (version := unnamed.LAYOUT_VERSIONS.get(weight.format)) is not None:
        return torch.tensor([version, *weight.shape], device="cpu")
    header = [_NAMED_LAYOUT, table.format_named(weight.format).version, len(weight.shape)]
    return torch.tensor([*header, *weight.shape, *weight.format.encode()], device="cpu")


def read_weight(state: Mapping[str, Tensor], prefix: str, shape: tuple[int, ...]) -> PackedWeight:
    """Read a layer's packed weight, and raise a ValueError unless it is valid for `shape`."""
    if prefix + "weight" not in state:
        raise ValueError("the checkpoint holds its indices but not its values")
    if prefix + LAYOUT not in state:
        raise ValueError("the model is packed and the checkpoint is not. Load it, then pack")
    version, *fields = state[prefix + LAYOUT].tolist()
    if version == _NAMED_LAYOUT:
        format_version, rank, *fields = fields
        name = table.stored_format(bytes(fields[rank:]).decode(), format_version).name
        fields = fields[:rank]
    elif version in unnamed.LAYOUT_VERSIONS.values():
        name = unnamed.format_name(lambda tensor: f"{prefix}weight_{tensor}" in state, version)
    else:
        raise ValueError(f"its packed layout has version {version}. Upgrade asp")
    if tuple(fields) != shape:
        raise ValueError(f"it has shape {fields}, but the model needs {list(shape)}")
    keys = [prefix + key for key in ("weight", *BUFFER_NAMES[name])]
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"the packed tensors are damaged: {missing[0]!r} is missing")
    table.check(weight := PackedWeight(name, [state[key].contiguous() for key in keys], shape))
    return weight
