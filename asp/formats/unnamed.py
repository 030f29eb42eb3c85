"""Identifies the format of a weight that is stored without the format's name.

Packed layouts 1 and 2, checkpoints up to version 4 and the first pickles hold only the tensors.
Every other format is always stored with its name, so this table never grows.
"""

from __future__ import annotations

from collections.abc import Callable

# The packed layout version, and each format's tensors after the first.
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
    """Return the name of the format with exactly the tensors for which `has_tensor` is True."""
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
