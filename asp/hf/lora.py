"""`mask_lora`."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from asp._optional import require
from asp.distributed.sharding import whole
from asp.masks.checks import evident_pattern
from asp.model import state
from asp.model.packed import refuse_packed
from asp.model.weights import Weight, named_modules, unwrap, weights_of

Model = TypeVar("Model", bound=nn.Module)


def mask_lora(model: Model) -> Model:
    """Confine PEFT's LoRA adapters to the non-zeros of their base weights, and return `model`.

    An adapter then adds `mask * (B @ A)`, so merging it keeps both the pattern and the outputs.
    Adapters of dense layers stay as they are. Call it again after adding or loading an adapter.
    """
    require("peft", "asp.hf.mask_lora")
    from peft.tuners.lora import LoraLayer

    from asp._compat.peft import variants_of
    from asp.hf.lora_variant import MaskedLora, obstacle

    root = unwrap(model)
    refuse_packed(root, "adapted")
    layers: dict[str, Any] = {
        name: each for name, each in named_modules(root) if isinstance(each, LoraLayer)
    }
    if not layers:
        raise ValueError(
            f"{type(root).__name__} has no LoRA layer. Call peft.get_peft_model(model, config) "
            "first."
        )
    sparse = {name: layer for name, layer in layers.items() if _has_sparse_base(name, layer)}
    if not sparse:
        raise ValueError("no LoRA adapter lies on a sparse weight. Call asp.prune_model first.")
    for name, layer in sparse.items():
        if (reason := obstacle(layer)) is not None:
            raise ValueError(f"the adapter of {name!r} cannot be masked: {reason}.")
    for layer in sparse.values():
        for adapter in layer.lora_A:
            variants_of(layer).setdefault(adapter, MaskedLora())
    return model


def unmasked_adapter(model: nn.Module) -> str | None:
    """A layer whose plain adapter lies on a masked weight."""
    for name, layer in named_modules(model):
        adapters, variants = getattr(layer, "lora_A", ()), getattr(layer, "lora_variant", None)
        if variants is not None and set(adapters) - set(variants) and state.masked_weights(layer):
            return name
    return None


def _has_sparse_base(name: str, layer: Any) -> bool:
    weights = [each for each in weights_of(layer.get_base_layer()) if each.tensor.dim() > 1]
    return any(_is_sparse(name, weight) for weight in weights)


def _is_sparse(name: str, weight: Weight) -> bool:
    mask = state.mask_of(weight)
    if mask is None:
        is_table = isinstance(weight.places[0].module, nn.Embedding)
        return not is_table and evident_pattern(whole(weight.tensor), input_dim=1) is not None
    if not mask.follow(weight.tensor):
        raise ValueError(
            f"the base weight of {name!r} has lost its {mask.pattern} pattern. Unmerge its "
            "adapters, or call asp.apply_masks(model)."
        )
    return not mask.is_dense
