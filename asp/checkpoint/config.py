"""Reads and writes the entries of a Hugging Face config.json that describe compression.

asp puts a "sparsity_config" inside "quantization_config", because transformers chooses a
checkpoint's loader by "quantization_config". The libraries SparseML and compressed-tensors put
their "sparsity_config" in that same place, in "compression_config", or at the top level, depending
on their version.
"""

from __future__ import annotations

import copy
from typing import Any

from asp.checkpoint.metadata import FORMAT_NAME
from asp.checkpoint.zero_counts import ZeroCounts

QUANT_METHOD = "asp"  # The name under which asp's loader is registered with transformers.
UNCOMPRESSED = "dense_sparsity"  # SparseML's format name for pruned weights that are stored dense.
_QUANTIZATION, _SPARSITY = "quantization_config", "sparsity_config"
_SECTIONS = (_QUANTIZATION, "compression_config")  # The entries that may hold a sparsity config.
COMPRESSION_KEYS = (_SPARSITY, *_SECTIONS)


class SparsityConfig(dict[str, Any]):
    """The content of a "sparsity_config", whose keys can also be read as attributes.

    The keys are `format` (how the weights are stored), `global_sparsity` (the percentage of zeros
    in the checkpoint's floating-point tensors, pruned or not) and `sparsity_structure` (a pattern
    such as "2:4" if all pruned tensors share it, or else "unstructured").

    Pickled models refer to this class by its module path, so it must stay in this module.
    """

    @classmethod
    def of(cls, counts: ZeroCounts, format: str = FORMAT_NAME) -> SparsityConfig:
        """Build the config from the element counts and patterns of a checkpoint's tensors.

        `FORMAT_NAME` is "asp-bitmask", the name of the format that asp writes.
        """
        percent = 100 * (1 - counts.nonzeros / counts.entries) if counts.entries else 0.0
        structure = min(counts.patterns) if len(counts.patterns) == 1 else "unstructured"
        return cls(format=format, global_sparsity=percent, sparsity_structure=structure)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def stated_format(config: dict[str, Any]) -> str | None:
    """Return the format that the config's sparsity config names, or None if it has none."""
    for section in (config, *(config.get(key) for key in _SECTIONS)):
        if isinstance(section, dict) and isinstance(section.get(_SPARSITY), dict):
            return str(section[_SPARSITY].get("format"))
    return None


def is_compressed(config: dict[str, Any]) -> bool:
    """Return whether the config says that its weights are stored in a compressed format."""
    return not (stated_format(config) or UNCOMPRESSED).startswith("dense")


def compression_entry(zero_counts: ZeroCounts) -> dict[str, Any]:
    """Return the entry of config.json that says that asp compressed the weights."""
    section = {"quant_method": QUANT_METHOD, _SPARSITY: dict(SparsityConfig.of(zero_counts))}
    return {_QUANTIZATION: section}


def without_compression(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config for decompressed weights.

    If another library quantized the weights, its settings are kept, because asp does not dequantize
    such weights.
    """
    plain = copy.deepcopy(config)
    plain.pop(_SPARSITY, None)
    plain.pop("transformers_weights", None)  # It names the weights file, which is being replaced.
    for key in _SECTIONS:
        if isinstance(section := plain.get(key), dict) and _SPARSITY in section:
            del section[_SPARSITY]
            # compressed-tensors keeps its quantization settings under these two keys.
            if not (section.get("config_groups") or section.get("kv_cache_scheme")):
                del plain[key]
    return plain


def require_unquantized(config: dict[str, Any]) -> None:
    """Raise if the config says that another library quantized the model."""
    if without_compression(config).get(_QUANTIZATION):
        raise ValueError(
            "the model is quantized by another library. asp cannot compress it, because "
            "config.json can hold only one quantization_config. Dequantize the model first."
        )
