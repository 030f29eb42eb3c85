"""PEFT's interface for variants of LoRA, which it counts as private."""

from __future__ import annotations

from typing import Any

from peft.tuners.lora.layer import Conv1d, Conv2d, Conv3d, Linear, LoraVariant

__all__ = ["CONVOLUTIONS", "Linear", "LoraVariant", "variants_of"]

CONVOLUTIONS = (Conv1d, Conv2d, Conv3d)


def variants_of(layer: Any) -> dict[str, LoraVariant]:
    """The layer's own dict, by adapter. A plain adapter has no entry."""
    return layer.lora_variant  # type: ignore[no-any-return]
