"""Why a weight stays dense."""

from __future__ import annotations

import re

from torch import nn

from asp.masks.pattern import NM, Pattern
from asp.state.weights import Place, Weight, named_modules

_ROUTER_CLASS = re.compile(r"Router|Gating|Mo[eE]Gate")
TIED_TO_EMBEDDING = "tied to an embedding"


def impossible(weight: Weight, input_dim: int, pattern: Pattern) -> str | None:
    """A reason that no option overrides."""
    if not weight.tensor.is_floating_point():
        return f"its dtype {weight.tensor.dtype} is not a real floating-point type"
    if weight.tensor.numel() == 0:
        return "it is empty"
    inputs = weight.tensor.shape[input_dim]
    if isinstance(pattern, NM) and inputs <= pattern.n:
        return f"its input dimension ({inputs}) is too small for {pattern}"
    return None


class DefaultSkips:
    """Reasons that `layers=` overrides."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(named_modules(model))
        self._output_heads = {id(_output_head(module)) for module in model.modules()}

    def reason(self, weight: Weight, input_dim: int, pattern: Pattern) -> str | None:
        for place in weight.places:
            if (role := self._sensitive_role(place)) is not None:
                return role
        if isinstance(pattern, NM):
            inputs, module = weight.tensor.shape[input_dim], weight.places[0].module
            if getattr(module, "transposed", False) is True:
                inputs //= getattr(module, "groups", 1)  # its dim 0 spans all groups
            if inputs % pattern.m:
                return f"its input dimension ({inputs}) is not divisible by {pattern.m}"
        return None

    def _sensitive_role(self, place: Place) -> str | None:
        if isinstance(place.module, (nn.Embedding, nn.EmbeddingBag)):
            return TIED_TO_EMBEDDING
        parent_name, _, own_name = place.module_name.rpartition(".")
        if own_name == "lm_head" or id(place.module) in self._output_heads:
            return "a language model's output head"
        if any(part.startswith("lora_") for part in place.name.split(".")):
            return "a LoRA adapter"
        parent = self._modules[parent_name]
        if (
            _routes(place.module)
            or _routes(parent)
            or (own_name in ("gate", "router", "shared_expert_gate") and hasattr(parent, "experts"))
        ):
            return "a mixture-of-experts router"
        return None


def _routes(module: nn.Module) -> bool:
    is_named_so = _ROUTER_CLASS.search(type(module).__name__) is not None
    return is_named_so and not hasattr(module, "experts") and len(list(module.parameters())) <= 2


def _output_head(module: nn.Module) -> nn.Module | None:
    find = getattr(module, "get_output_embeddings", None)
    try:
        return find() if callable(find) else None
    except (NotImplementedError, AttributeError):
        return None
