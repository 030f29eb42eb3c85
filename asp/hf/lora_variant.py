"""The masked adapter, as a variant of LoRA. PEFT counts that interface as private."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import layer as lora
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CONVOLUTIONS = (lora.Conv1d, lora.Conv2d, lora.Conv3d)


class MaskedLora(lora.LoraVariant):
    """Pickled models name this class, so it must stay here.

    The mask is where the base weight is not zero. Unlike asp's own, that is at hand inside FSDP's
    forward pass, and for weights that were pruned elsewhere.
    """

    def __init__(self) -> None:
        self._merged_into: Tensor | None = None  # merging may cancel a weight exactly

    def supports_lora_conversion(self) -> bool:
        return False

    def init(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        pass

    def forward(  # type: ignore[override]
        self, module: Any, active_adapter: str, x: Tensor, result: Tensor, **kwargs: Any
    ) -> Tensor:
        x = module.lora_dropout[active_adapter](x)
        if not torch.is_grad_enabled():
            return result + _adapted(module, active_adapter, x)
        # Or each layer would hold a change as large as its weight until the backward pass.
        return result + checkpoint(  # type: ignore[no-any-return]
            _adapted, module, active_adapter, x, use_reentrant=False, preserve_rng_state=False
        )

    def merge_safe(self, module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:  # type: ignore[override]
        self._merged_into = orig_weight != 0
        return orig_weight + _change(module, active_adapter, self._merged_into).to(orig_weight)

    @torch.no_grad()
    def merge_unsafe(self, module: Any, active_adapter: str, orig_weight: Tensor) -> None:  # type: ignore[override]
        orig_weight.copy_(self.merge_safe(module, active_adapter, orig_weight))

    def unmerge(self, module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:  # type: ignore[override]
        assert self._merged_into is not None
        kept, self._merged_into = self._merged_into.to(orig_weight.device), None
        return orig_weight - _change(module, active_adapter, kept).to(orig_weight)


def obstacle(layer: Any) -> str | None:
    if type(layer) not in (lora.Linear, *_CONVOLUTIONS):
        return f"it is a {type(layer).__name__}, and only linears and convolutions are supported"
    if getattr(layer.get_base_layer(), "groups", 1) != 1:
        return "PEFT cannot merge into a grouped convolution"
    for adapter in layer.lora_A:
        variant = layer.lora_variant.get(adapter)
        if variant is not None and not isinstance(variant, MaskedLora):
            return f"it is not plain LoRA, but {type(variant).__name__}"
        if variant is None and adapter in layer.merged_adapters:
            return "it is merged already. Unmerge it first"
    return None


def _change(module: Any, adapter: str, kept: Tensor) -> Tensor:
    return module.get_delta_weight(adapter).masked_fill(~kept, 0)  # type: ignore[no-any-return]


def _adapted(module: Any, adapter: str, x: Tensor) -> Tensor:
    base = module.get_base_layer()
    change = _change(module, adapter, base.weight != 0)
    bias = module.lora_B[adapter].bias
    bias = None if bias is None else bias * module.scaling[adapter]
    if isinstance(module, _CONVOLUTIONS):
        return base._conv_forward(x, change, bias)  # type: ignore[no-any-return]
    return F.linear(x, change.T if module.fan_in_fan_out else change, bias)
