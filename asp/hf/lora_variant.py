"""A *masked* LoRA adapter, which leaves a pruned weight's zeros intact when it is merged.

A *variant* is PEFT's plug-in for changing how a LoRA layer computes and merges. The methods of
`MaskedLora` implement PEFT's `LoraVariant` interface, in which `module` is the LoRA layer.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asp._compat import peft as lora
from asp._compat.modules import convolve_with
from asp.distributed import fsdp
from asp.distributed.sharding import gather_full


class MaskedLora(lora.LoraVariant):
    """A LoRA adapter whose update `B @ A` is zero wherever the base weight is zero.

    It uses the weight's zeros instead of the boolean mask that asp stores when it prunes. The zeros
    are also available inside FSDP's forward pass, and for weights that another tool pruned.

    Pickled models name this class, so it must stay here.
    """

    keeps_zeros = True  # Other parts of asp read this to see that merging keeps the sparsity.

    def __init__(self) -> None:
        # The base weight's non-zeros before merging. Unmerging cannot recompute them, because the
        # update may have cancelled an entry exactly.
        self._merged_into: Tensor | None = None

    def supports_lora_conversion(self) -> bool:
        return False

    def init(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        pass

    def forward(  # type: ignore[override]
        self, module: Any, active_adapter: str, x: Tensor, result: Tensor, **kwargs: Any
    ) -> Tensor:
        x = module.lora_dropout[active_adapter](x)
        # Under FSDP these calls gather the whole parameters. `x` only gives the dtype and device.
        a, _ = fsdp.weight_and_bias(module.lora_A[active_adapter], x)
        b, bias = fsdp.weight_and_bias(module.lora_B[active_adapter], x)
        scaling = module.scaling[active_adapter]
        operands = (module, x, a, b * scaling, None if bias is None else bias * scaling)
        if not torch.is_grad_enabled():
            return result + _masked_output(*operands)
        # Without checkpointing, each layer would keep its full-size update until the backward pass.
        return result + checkpoint(  # type: ignore[no-any-return]
            _masked_output, *operands, use_reentrant=False, preserve_rng_state=False
        )

    def merge_safe(self, module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:  # type: ignore[override]
        self._merged_into = orig_weight != 0
        update = _masked_update(module, active_adapter, self._merged_into)
        return orig_weight + update.to(orig_weight)

    @torch.no_grad()
    def merge_unsafe(self, module: Any, active_adapter: str, orig_weight: Tensor) -> None:  # type: ignore[override]
        orig_weight.copy_(self.merge_safe(module, active_adapter, orig_weight))

    def unmerge(self, module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:  # type: ignore[override]
        assert self._merged_into is not None
        kept, self._merged_into = self._merged_into.to(orig_weight.device), None
        return orig_weight - _masked_update(module, active_adapter, kept).to(orig_weight)


def unsupported_reason(layer: Any, adapters: list[str]) -> str | None:
    """Return why the given adapters of a PEFT layer cannot be masked, or None if they can."""
    if type(layer) not in (lora.Linear, *lora.CONVOLUTIONS):
        return f"it is a {type(layer).__name__}, and only linears and convolutions are supported"
    if getattr(layer.get_base_layer(), "groups", 1) != 1:
        return "PEFT cannot merge into a grouped convolution"
    for adapter in adapters:
        variant = lora.variants_of(layer).get(adapter)  # None means standard LoRA, unlike DoRA.
        if variant is not None and not isinstance(variant, MaskedLora):
            return f"it is not plain LoRA, but {type(variant).__name__}"
        if variant is None and adapter in layer.merged_adapters:
            return "it is merged already. Unmerge it first"
    return None


def _masked_update(module: Any, adapter: str, kept: Tensor) -> Tensor:
    """Return the adapter's scaled `B @ A`, with zeros wherever `kept` is False."""
    return module.get_delta_weight(adapter).masked_fill(~kept, 0)  # type: ignore[no-any-return]


def _masked_output(module: Any, x: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Return the adapter's contribution to the output: the layer applied with the masked update.

    `a` and `b` are LoRA's two factors. `b` and `bias` are already scaled.
    """
    base = module.get_base_layer()
    update = (b.flatten(1) @ a.flatten(1)).view(-1, *a.shape[1:])
    pruned = gather_full(base.weight) == 0
    if isinstance(module, lora.CONVOLUTIONS):
        return convolve_with(base, x, update.masked_fill(pruned, 0), bias)
    # With `fan_in_fan_out`, the base weight is stored transposed, as in GPT-2.
    return F.linear(x, update.masked_fill(pruned.T if module.fan_in_fan_out else pruned, 0), bias)
