"""PEFT's private interface for variants of LoRA, such as DoRA. This module imports PEFT."""

from __future__ import annotations

from typing import Any

from peft.tuners.lora.layer import Conv1d, Conv2d, Conv3d, Linear, LoraVariant

__all__ = ["CONVOLUTIONS", "Linear", "LoraVariant", "variants_of"]

CONVOLUTIONS = (Conv1d, Conv2d, Conv3d)


def variants_of(layer: Any) -> dict[str, LoraVariant]:
    """Return the layer's live dict from adapter name to variant. Plain LoRA has no entry."""
    return layer.lora_variant  # type: ignore[no-any-return]
