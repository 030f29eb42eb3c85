"""The masked adapter, as a variant of LoRA."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asp._compat import peft as lora
from asp._compat.modules import convolve_with
from asp.distributed import fsdp
from asp.distributed.sharding import whole


class MaskedLora(lora.LoraVariant):
    """Pickled models name this class, so it must stay here.

    The mask is where the base weight is not zero. Unlike asp's own, that is at hand inside FSDP's
    forward pass, and for weights that were pruned elsewhere.
    """

    keeps_zeros = True  # so asp.state.adapter_guards lets it merge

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
        a, _ = fsdp.own_parameters(module.lora_A[active_adapter], x)
        b, bias = fsdp.own_parameters(module.lora_B[active_adapter], x)
        scaling = module.scaling[active_adapter]
        operands = (module, x, a, b * scaling, None if bias is None else bias * scaling)
        if not torch.is_grad_enabled():
            return result + _adapted(*operands)
        # Or each layer would hold a change as large as its weight until the backward pass.
        return result + checkpoint(  # type: ignore[no-any-return]
            _adapted, *operands, use_reentrant=False, preserve_rng_state=False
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


def unsupported_reason(layer: Any, adapters: list[str]) -> str | None:
    if type(layer) not in (lora.Linear, *lora.CONVOLUTIONS):
        return f"it is a {type(layer).__name__}, and only linears and convolutions are supported"
    if getattr(layer.get_base_layer(), "groups", 1) != 1:
        return "PEFT cannot merge into a grouped convolution"
    for adapter in adapters:
        variant = lora.variants_of(layer).get(adapter)
        if variant is not None and not isinstance(variant, MaskedLora):
            return f"it is not plain LoRA, but {type(variant).__name__}"
        if variant is None and adapter in layer.merged_adapters:
            return "it is merged already. Unmerge it first"
    return None


def _change(module: Any, adapter: str, kept: Tensor) -> Tensor:
    return module.get_delta_weight(adapter).masked_fill(~kept, 0)  # type: ignore[no-any-return]


def _adapted(module: Any, x: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    base = module.get_base_layer()
    change, pruned = (b.flatten(1) @ a.flatten(1)).view(-1, *a.shape[1:]), whole(base.weight) == 0
    if isinstance(module, lora.CONVOLUTIONS):
        return convolve_with(base, x, change.masked_fill(pruned, 0), bias)
    return F.linear(x, change.masked_fill(pruned.T if module.fan_in_fan_out else pruned, 0), bias)
