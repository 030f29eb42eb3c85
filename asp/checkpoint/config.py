"""What a Hugging Face config.json says about compression."""

from __future__ import annotations

import copy
import sys
from typing import Any

from asp.checkpoint.metadata import DIFFUSERS_STEM, NAME, STEM
from asp.checkpoint.zero_counts import ZeroCounts

METHOD = "asp"
UNCOMPRESSED = "dense_sparsity"  # SparseML's name
_QUANTIZATION, _SPARSITY = "quantization_config", "sparsity_config"
_HOLDERS = (_QUANTIZATION, "compression_config")
KEYS = (_SPARSITY, *_HOLDERS)


class SparsityConfig(dict[str, Any]):
    """`format`, `global_sparsity` in percent and `sparsity_structure`, as keys and as attributes.

    Pickled models name this class, so it must stay here.
    """

    @classmethod
    def of(cls, zero_counts: ZeroCounts, format: str = NAME) -> SparsityConfig:
        return cls(
            format=format,
            global_sparsity=zero_counts.percent,
            sparsity_structure=zero_counts.structure,
        )

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def stated_format(config: dict[str, Any]) -> str | None:
    for holder in (config, *(config.get(key) for key in _HOLDERS)):
        if isinstance(holder, dict) and isinstance(holder.get(_SPARSITY), dict):
            return str(holder[_SPARSITY].get("format"))
    return None


def is_compressed(config: dict[str, Any]) -> bool:
    return not (stated_format(config) or UNCOMPRESSED).startswith("dense")


def is_diffusers(config: dict[str, Any]) -> bool:
    return "_class_name" in config and "_diffusers_version" in config


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and "model_type" not in config


def shard_limit(config: dict[str, Any], shard_bytes: int) -> int:
    return sys.maxsize if is_timm(config) else shard_bytes  # timm reads no shards


def stem_for(config: dict[str, Any]) -> str:
    """How the weights' file names start, for the library that wrote `config`."""
    return DIFFUSERS_STEM if is_diffusers(config) else STEM


def without_compression(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the decompressed checkpoint. Real quantization stays."""
    plain = copy.deepcopy(config)
    plain.pop(_SPARSITY, None)
    plain.pop("transformers_weights", None)
    for key in _HOLDERS:
        holder = plain.get(key)
        if not isinstance(holder, dict) or _SPARSITY not in holder:
            continue
        del holder[_SPARSITY]
        if not (holder.get("config_groups") or holder.get("kv_cache_scheme")):
            del plain[key]
    return plain


def require_unquantized(config: dict[str, Any]) -> None:
    if without_compression(config).get(_QUANTIZATION):
        raise ValueError(
            "the model is quantized, and its config.json has room for one quantization_config "
            "only, so asp cannot compress it. Dequantize it first."
        )


def describing(config: dict[str, Any], zero_counts: ZeroCounts, needs_asp: bool) -> dict[str, Any]:
    """The config for weights that were just written. A dense model gets no mark."""
    plain = without_compression(config)
    if not needs_asp:
        return plain
    announcement = {"quant_method": METHOD, _SPARSITY: dict(SparsityConfig.of(zero_counts))}
    return {**plain, _QUANTIZATION: announcement}
