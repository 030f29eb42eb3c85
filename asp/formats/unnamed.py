"""Identifies the format of a packed weight that is stored without the format's name.

A *packed* weight is the few compact tensors that asp's kernels read in place of a dense matrix.

A packed layer's `state_dict` has a `weight_layout` entry, whose first number is the *layout
version*: it says how the other entries are to be read.

Three kinds of stored data hold a weight's tensors but not its format's name: a `state_dict` with
layout version 1 or 2, asp's checkpoints up to version 4, and models pickled by early releases. The
format then follows from which tensors are present. Formats that are added later are always stored
with their name, so the table below never grows.
"""

from __future__ import annotations

from collections.abc import Callable

# By format name: the layout version that it is saved with, and the names of its tensors other than
# the first. "general" is the float format that holds any sparsity pattern. "counts" and "starts"
# say how many values its rows have and where they begin. "codes" are quantized values, and "shifts"
# are exponents that rescale each input channel before quantization.
_FORMATS = {
    "2:4": (1, {"indices"}),
    "general": (1, {"indices", "counts", "starts"}),
    "2:4 int8": (2, {"codes", "indices_2bit", "shifts"}),
    "8:16 int8": (2, {"codes", "indices_4bit", "shifts"}),
    "dense int8": (2, {"codes", "shifts"}),
}
_TENSOR_NAMES = sorted({name for _, names in _FORMATS.values() for name in names})
LAYOUT_VERSIONS = {name: version for name, (version, _) in _FORMATS.items()}


def format_name(has_tensor: Callable[[str], bool], layout_version: int | None = None) -> str:
    """Return the name of the format with exactly the tensors for which `has_tensor` is True.

    `has_tensor` takes a tensor's name. If `layout_version` is given, it has to be the format's.
    """
    found = set(filter(has_tensor, _TENSOR_NAMES))
    for name, (version, tensor_names) in _FORMATS.items():
        if found == tensor_names:
            if layout_version not in (None, version):
                raise ValueError(
                    f"its packed layout has version {layout_version}, but its tensors belong to "
                    f"version {version}"
                )
            return name
    raise ValueError(f"the packed tensors are damaged: no format has only {sorted(found)}")
