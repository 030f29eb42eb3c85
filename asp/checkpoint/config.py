"""What a Hugging Face config.json says about compression."""

from __future__ import annotations

import copy
from typing import Any

from asp.checkpoint.format import NAME
from asp.checkpoint.zero_counts import ZeroCounts

METHOD = "asp"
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


def with_compression(config: dict[str, Any], sparsity: SparsityConfig) -> dict[str, Any]:
    announcement = {"quant_method": METHOD, _SPARSITY: dict(sparsity)}
    return {**without_compression(config), _QUANTIZATION: announcement}
