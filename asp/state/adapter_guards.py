"""Makes PEFT raise an error before it adds a dense update to a masked weight.

Merging an ordinary LoRA adapter would fill in the pruned entries. Masking the update during the
merge is no solution, because that would change the outputs of the trained model.

`_merge_model`, `_merge_layer` and `_inject` each wrap a PEFT method. They receive `call`, which
runs the original method, the method's `self`, and its `arguments` by name. In PEFT's terms, a
"tuner" (such as `LoraModel`) wraps the whole model, and a "tuner layer" wraps one adapted layer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from asp._compat import peft_hooks
from asp.state import model_state
from asp.state.weights import Weight, named_modules

# Merging one of these PEFT layers scales the weight or changes only the bias, so zeros stay zero.
_ZERO_PRESERVING_LAYERS = {"IA3Layer", "HiraLayer", "BeftLayer"}
# These values of `init_lora_weights` subtract the new adapter from the base weight.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@functools.cache
def guard_peft() -> None:
    """Wrap the PEFT methods that write to base weights. PEFT must be imported already."""
    tuner, layer = peft_hooks.tuner_class(), peft_hooks.tuner_layer_class()
    peft_hooks.wrap_method(tuner, "inject_adapter", _inject)
    for name in ("merge_adapter", "merge_and_unload"):
        for cls in peft_hooks.classes_defining(tuner, name):
            peft_hooks.wrap_method(cls, name, _merge_model)
    for cls in peft_hooks.classes_defining(layer, "merge"):
        peft_hooks.wrap_method(cls, "merge", _merge_layer)


def is_adapter_layer(layer: nn.Module) -> bool:
    """Return whether the layer is one of PEFT's, which wraps a layer of the base model."""
    return hasattr(type(layer), "get_base_layer")


def find_unmergeable_layer(model: nn.Module, adapters: Iterable[str] | None = None) -> str | None:
    """Return the name of a layer whose zeros would be filled by merging `adapters`, if any.

    By default this checks the active adapters.
    """
    for name, layer in named_modules(model):
        if is_adapter_layer(layer) and _fills_zeros(layer, adapters):
            return name
    return None


def _fills_zeros(layer: Any, adapters: Iterable[str] | None) -> bool:
    """Return whether merging `adapters` into this PEFT layer would fill in pruned entries."""
    if _ZERO_PRESERVING_LAYERS & {cls.__name__ for cls in type(layer).__mro__}:
        return False
    # PEFT sets `parameter_name` if the adapter applies to just one parameter of the base layer,
    # such as a weight that stacks the experts of a mixture-of-experts layer.
    target = getattr(layer, "parameter_name", None)
    weights = _pruned_weights(layer.get_base_layer())
    if not any(target in (None, weight.name) for weight in weights):
        return False
    # Merging an adapter fills zeros if it is not merged yet and this layer has weights for it. The
    # exception is an adapter from `asp.hf.mask_lora`, whose update is masked in training too. Its
    # PEFT "variant" object sets `keeps_zeros`.
    variants = getattr(layer, "lora_variant", {})
    return any(
        adapter not in layer.merged_adapters
        and any(adapter in getattr(layer, name, ()) for name in layer.adapter_layer_names)
        and not getattr(variants.get(adapter), "keeps_zeros", False)
        for adapter in (layer.active_adapters if adapters is None else adapters)
    )


def _pruned_weights(model: nn.Module) -> list[Weight]:
    """Return the weights whose masks prune anything. Gradual pruning starts from all-True masks."""
    return [weight for weight, mask in model_state.masked_weights(model) if not mask.is_dense]


def _merge_model(call: Callable[[], Any], tuner: Any, arguments: dict[str, Any]) -> Any:
    """Check every layer first, so that an error leaves the whole model unmerged."""
    if (name := find_unmergeable_layer(tuner.model, arguments.get("adapter_names"))) is not None:
        raise _merge_error(repr(name))
    return call()


def _merge_layer(call: Callable[[], Any], layer: Any, arguments: dict[str, Any]) -> Any:
    """Check one layer, for callers that merge it directly and not through the tuner."""
    # For nn.MultiheadAttention and its out_proj, PEFT merges the adapter before every forward pass
    # and unmerges it afterwards. Such a merge leaves the weight as it was, so it is allowed.
    is_temporary = isinstance(
        layer.get_base_layer(), (nn.MultiheadAttention, NonDynamicallyQuantizableLinear)
    )
    if not is_temporary and _fills_zeros(layer, arguments.get("adapter_names")):
        raise _merge_error(f"a {type(layer.get_base_layer()).__name__}")
    return call()


def _merge_error(layer: str) -> ValueError:
    return ValueError(
        f"the adapter of {layer} is dense, so merging it would fill the zeros of the pruned "
        "weight. Leave it unmerged, or call asp.remove_masks(model) to merge it into dense "
        "weights. To get a LoRA adapter that keeps the zeros when merged, call "
        "asp.hf.mask_lora(model) before training it."
    )


def _inject(call: Callable[[], Any], tuner: Any, arguments: dict[str, Any]) -> Any:
    """Reject a LoRA initialization that would rewrite a pruned base weight."""
    config = tuner.peft_config[arguments["adapter_name"]]
    method = str(getattr(config, "init_lora_weights", "")).lower()
    if method.startswith(_REWRITING_INITS):
        for weight in _pruned_weights(arguments["model"]):
            # Find the name that the weight's module had before PEFT wrapped it. `slots` lists the
            # module attributes that hold the weight.
            name = weight.slots[0].module_name.removesuffix(".base_layer")
            if peft_hooks.is_targeted(tuner, config, name):
                raise ValueError(
                    f"init_lora_weights={method!r} rewrites the base weights, which would fill the "
                    f"zeros of {name!r}. Use the default, or call asp.remove_masks(model) first."
                )
    return call()
