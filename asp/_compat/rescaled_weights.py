"""Models that rescale their own weights in place when they switch to inference.

transformers' RWKV is the only known one. Saving or packing its divided weights as if they were the
trained ones would silently change its outputs.
"""

from __future__ import annotations

from typing import Any

from torch import nn


def rescaled_linears(model: nn.Module) -> dict[nn.Module, int]:
    """The layers that RWKV divides in place for inference, and by what each is divided now."""
    factors: dict[nn.Module, int] = {}
    rwkv: Any
    for rwkv in model.modules():
        if hasattr(type(rwkv), "_rescale_layers") and (every := rwkv.config.rescale_every) > 0:
            for at, block in enumerate(rwkv.blocks):
                factor = 2 ** (at // every) if rwkv.layers_are_rescaled else 1
                factors |= dict.fromkeys((block.attention.output, block.feed_forward.value), factor)
    return factors


def note_unscaled(model: nn.Module) -> None:
    """Its weights are a checkpoint's again, so an RWKV divides them before its next inference."""
    for module in model.modules():
        if hasattr(type(module), "_rescale_layers"):
            vars(module)["layers_are_rescaled"] = False
