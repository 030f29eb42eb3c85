"""Reasons to leave a weight dense that follow from its shape or its role in the model.

A `Weight` is a parameter together with its `slots`, the module attributes that hold it. `input_dim`
is the dimension of the weight that its matmul sums over, and along which n:m groups run. A reason
is a phrase that tells the user why a weight was not pruned.
"""

from __future__ import annotations

import re

from torch import nn

from asp.masks.pattern import NM, Pattern
from asp.state.weights import Weight, WeightSlot, named_modules

# A router is the small layer that picks the experts in a mixture-of-experts (MoE) block.
_ROUTER_CLASS = re.compile(r"Router|Gating|Mo[eE]Gate")
_ROUTER_ATTRIBUTES = ("gate", "router", "shared_expert_gate")
TIED_TO_EMBEDDING = "tied to an embedding"


def impossible_reason(weight: Weight, input_dim: int, pattern: Pattern) -> str | None:
    """Return why the weight cannot have the pattern at all, or None if it can."""
    if not weight.tensor.is_floating_point():
        return f"its dtype {weight.tensor.dtype} is not a real floating-point type"
    if weight.tensor.numel() == 0:
        return "it is empty"
    inputs = weight.tensor.shape[input_dim]
    if isinstance(pattern, NM) and inputs <= pattern.n:
        return f"its input dimension ({inputs}) is too small for {pattern}"
    return None


class DefaultSkips:
    """Finds the weights that asp leaves dense unless `prune_model(layers=...)` selects them."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(named_modules(model))
        self._output_heads = {id(_output_head(module)) for module in model.modules()}

    def reason(self, weight: Weight, input_dim: int, pattern: Pattern) -> str | None:
        """Return why the weight stays dense by default, or None if it is pruned."""
        if (role := self.sensitive_role(weight)) is not None:
            return role
        if isinstance(pattern, NM):
            inputs, module = weight.tensor.shape[input_dim], weight.slots[0].module
            if getattr(module, "transposed", False) is True:
                # A transposed convolution's dim 0 has the input channels of all its groups.
                inputs //= getattr(module, "groups", 1)
            if inputs % pattern.m:
                return f"its input dimension ({inputs}) is not divisible by {pattern.m}"
        return None

    def sensitive_role(self, weight: Weight) -> str | None:
        """Describe the weight's role, if it is one in which errors often cost much accuracy."""
        return next(filter(None, map(self._role_of, weight.slots)), None)

    def _role_of(self, slot: WeightSlot) -> str | None:
        if isinstance(slot.module, (nn.Embedding, nn.EmbeddingBag)):
            return TIED_TO_EMBEDDING
        parent_name, _, attribute = slot.module_name.rpartition(".")
        if attribute == "lm_head" or id(slot.module) in self._output_heads:
            return "a language model's output head"
        if any(part.startswith("lora_") for part in slot.name.split(".")):
            return "a LoRA adapter"
        parent = self._modules[parent_name]
        is_gate = attribute in _ROUTER_ATTRIBUTES and hasattr(parent, "experts")
        if is_gate or _is_router(slot.module) or _is_router(parent):
            return "a mixture-of-experts router"
        return None


def _is_router(module: nn.Module) -> bool:
    """Return whether the module is an MoE router, and not a whole MoE block with a similar name."""
    has_name = _ROUTER_CLASS.search(type(module).__name__) is not None
    return has_name and not hasattr(module, "experts") and len(list(module.parameters())) <= 2


def _output_head(module: nn.Module) -> nn.Module | None:
    """Return the output head of a transformers language model, or None for other modules."""
    find = getattr(module, "get_output_embeddings", None)
    try:
        return find() if callable(find) else None
    except (NotImplementedError, AttributeError):
        return None
