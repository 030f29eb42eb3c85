"""Models that rescale their own weights in place when they switch to inference.

transformers' RWKV is the only known one. It divides some weights by powers of two, to avoid
overflow in float16. If asp saved or compressed the divided weights as if they were the trained
ones, the model's outputs would silently change.
"""

from __future__ import annotations

from typing import Any

from torch import nn


def rescaled_linears(model: nn.Module) -> dict[nn.Module, int]:
    """Return the layers whose weights the model divides for inference, with their current divisors.

    A divisor is 1 while the layer holds its trained values.
    """
    divisors: dict[nn.Module, int] = {}
    rwkv: Any
    for rwkv in model.modules():
        if hasattr(type(rwkv), "_rescale_layers") and (every := rwkv.config.rescale_every) > 0:
            for depth, block in enumerate(rwkv.blocks):
                divisor = 2 ** (depth // every) if rwkv.layers_are_rescaled else 1
                divisors[block.attention.output] = divisors[block.feed_forward.value] = divisor
    return divisors


def mark_unscaled(model: nn.Module) -> None:
    """Tell the model that it holds trained values again, so that it rescales before inference."""
    for module in model.modules():
        if hasattr(type(module), "_rescale_layers"):
            vars(module)["layers_are_rescaled"] = False
