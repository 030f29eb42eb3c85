"""Masks PEFT's LoRA adapters, and masks such an adapter again when it is loaded.

A masked adapter changes only the non-zero entries of its base weight. It is implemented as a
*variant*, which is PEFT's plug-in for changing how a LoRA layer computes and merges. A *tuner* is
PEFT's module that wraps a model and injects adapters into it. Its `peft_config` maps each adapter's
name to that adapter's config.

`_inject` and `_load_adapter` wrap methods of PEFT. Each gets `call`, which runs the original
method, then the method's `self`, and then its `arguments` by name.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from asp._compat import peft_hooks
from asp._optional import require
from asp.checkpoint.files import read_optional_json
from asp.distributed.sharding import gather_full
from asp.folders.side_files import ADAPTER_CONFIG
from asp.masks.checks import infer_clear_pattern
from asp.state import model_state
from asp.state.packed import PackedLayerBase, refuse_packed
from asp.state.transaction import Transaction
from asp.state.weights import Model, Weight, named_modules, unwrap, weights_of

# A masked adapter's config has one of these markers as its `init_lora_weights`. If asp is not
# imported, PEFT does not know that value, and raises an error that quotes it. A new config key
# would not do, because PEFT would ignore the key and silently load the adapter unmasked. PEFT
# rejects `lora_bias=True` if `init_lora_weights` is a string, so the second marker stands for that
# setting.
_MARKER = "asp-masked-v1 (import asp.hf to load this adapter)"
_MARKER_WITH_BIAS = "asp-masked-v1-with-bias (import asp.hf to load this adapter)"
_MARKERS = (_MARKER, _MARKER_WITH_BIAS)


def mask_lora(model: Model) -> Model:
    """Confine PEFT's LoRA adapters to the non-zeros of their base weights, and return `model`.

    An adapter then adds `mask * (B @ A)`, so merging it keeps both the pattern and the outputs.
    Adapters of dense layers stay as they are. A masked adapter that is saved is masked again when
    it is loaded. Call `mask_lora` again after adding a new adapter.
    """
    require("peft", "asp.hf.mask_lora")
    root = unwrap(model)
    refuse_packed(root, "adapted")  # Raises after `asp.pack` or `asp.quantize`.
    if not _lora_layers(root):
        raise ValueError(
            f"{type(root).__name__} has no LoRA layer. Call peft.get_peft_model(model, config) "
            "first."
        )
    if not (configs := _config_tables(root)):
        raise ValueError(
            f"{type(root).__name__} has no peft_config to record the masking in. Pass the whole "
            "model that PEFT adapted."
        )
    if not (layers := _layers_to_mask(root)):
        raise ValueError("no LoRA adapter has a sparse base weight. Call asp.prune_model first.")
    for adapter in {adapter for layer in layers for adapter in layer.lora_A}:
        _mask(adapter, layers, configs)
    return model


@functools.cache
def recognize_masked_adapters() -> None:
    """Wrap each way in which PEFT loads an adapter, so that a masked one is masked again."""
    import peft

    tuner = peft_hooks.tuner_class()
    peft_hooks.wrap_method(tuner, "inject_adapter", _inject)
    peft_hooks.wrap_method(peft.PeftModel, "load_adapter", _load_adapter)
    # Record the masked layers in the metadata of a tuner's `state_dict`, and mask them on loading.
    peft_hooks.keep_in_state_dict(tuner, "asp_masked_v1", _masked_layer_names, _mask_named_layers)


def _inject(call: Callable[[], Any], tuner: Any, arguments: dict[str, Any]) -> Any:
    """Inject an adapter whose config has a marker as unmasked LoRA, and then mask it."""
    model, adapter = arguments["model"], arguments["adapter_name"]
    config = tuner.peft_config[adapter]
    if (marker := getattr(config, "init_lora_weights", None)) not in _MARKERS:
        return call()
    config = tuner.peft_config[adapter] = copy.copy(config)
    config.init_lora_weights, config.lora_bias = True, marker == _MARKER_WITH_BIAS
    with Transaction(model):  # Undoes the injection if masking fails.
        result = call()
        _mask_loaded(model, adapter, [tuner.peft_config])
    return result


def _load_adapter(call: Callable[[], Any], model: Any, arguments: dict[str, Any]) -> Any:
    """Mask an existing adapter before the weights of a masked one are loaded into it.

    A `Trainer` that resumes loads weights into an existing adapter. PEFT does not read the saved
    config in that case, so this function looks for the marker itself.
    """
    adapter, folder = arguments["adapter_name"], Path(arguments["model_id"])
    file = folder / (arguments.get("subfolder") or "") / ADAPTER_CONFIG
    is_masked = read_optional_json(file).get("init_lora_weights") in _MARKERS
    if is_masked and adapter in model.peft_config:
        _mask_loaded(model, adapter, [model.peft_config])
    return call()


def _mask_loaded(model: nn.Module, adapter: str, configs: list[dict[str, Any]]) -> None:
    """Mask an adapter that was saved masked. Raises if none of its base weights is sparse."""
    if not (layers := _layers_to_mask(model, adapter)):
        raise ValueError(
            f"the adapter {adapter!r} was trained under asp.hf.mask_lora, but none of its base "
            "weights is sparse. Load it into the pruned model that it was trained on."
        )
    _mask(adapter, layers, configs)


def _masked_layer_names(tuner: nn.Module) -> dict[str, list[str]]:
    """Return the names of the layers in which each adapter is masked, for the `state_dict`."""
    names: dict[str, list[str]] = {}
    for name, layer in _lora_layers(tuner).items():
        for adapter, variant in getattr(layer, "lora_variant", {}).items():
            if getattr(variant, "keeps_zeros", False):  # asp's variant, `MaskedLora`, sets this.
                names.setdefault(adapter, []).append(name)
    return names


def _mask_named_layers(tuner: Any, names: Mapping[str, list[str]]) -> None:
    """Mask the layers that `_masked_layer_names` recorded in a `state_dict`."""
    layers = _lora_layers(tuner)
    for adapter in names.keys() & tuner.peft_config.keys():
        masked = [layers[name] for name in names[adapter] if name in layers]
        _mask(adapter, masked, [tuner.peft_config])


def _mask(adapter: str, layers: Iterable[Any], configs: list[dict[str, Any]]) -> None:
    """Mask the adapter in `layers`, and mark its config in each `peft_config` of `configs`."""
    from asp._compat.peft import variants_of
    from asp.hf.lora_variant import MaskedLora

    for layer in layers:
        if adapter in layer.lora_A:
            variants_of(layer).setdefault(adapter, MaskedLora())
    for table in configs:
        if getattr(table.get(adapter), "init_lora_weights", _MARKER) not in _MARKERS:
            config = table[adapter] = copy.copy(table[adapter])  # The user may reuse the original.
            config.init_lora_weights = _MARKER_WITH_BIAS if config.lora_bias else _MARKER
            config.lora_bias = False


def _config_tables(model: nn.Module) -> list[dict[str, Any]]:
    """Return each `peft_config` in the model. It is a dict from adapter name to config."""
    return [attrs["peft_config"] for attrs in map(vars, model.modules()) if "peft_config" in attrs]


def _lora_layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in named_modules(model) if isinstance(layer, LoraLayer)}


def _layers_to_mask(model: nn.Module, adapter: str | None = None) -> list[Any]:
    """Return the LoRA layers that have a sparse base weight and the adapter named `adapter`.

    If `adapter` is None, any adapter counts. Raises a ValueError if one of those layers cannot be
    masked.
    """
    from asp.hf.lora_variant import unsupported_reason

    layers = []
    for name, layer in _lora_layers(model).items():
        adapters = [key for key in layer.lora_A if adapter in (None, key)]
        if adapters and _has_sparse_base(name, layer):
            if (reason := unsupported_reason(layer, adapters)) is not None:
                raise ValueError(f"the adapter of {name!r} cannot be masked: {reason}.")
            layers.append(layer)
    return layers


def _has_sparse_base(name: str, layer: Any) -> bool:
    """Tell whether the layer that a LoRA layer wraps is pruned. `name` is for error messages."""
    if isinstance(base := layer.get_base_layer(), PackedLayerBase):
        # `asp.pack` or `asp.quantize` has replaced the layer. `kept` is its boolean mask.
        return not base.contents().kept.all()
    return any(_is_sparse(name, weight) for weight in weights_of(base) if weight.tensor.dim() > 1)


def _is_sparse(name: str, weight: Weight) -> bool:
    """Tell whether the weight has a mask that prunes something, or else has at least 10% zeros."""
    if weight.tensor.is_meta:
        return True  # The values are offloaded. If they are dense, masking is harmless.
    if (mask := model_state.mask_of(weight)) is None:
        # Without a mask, judge by the zeros along dimension 1, the inputs. An embedding table never
        # counts as sparse. `slots[0].module` is the layer that holds the weight.
        is_lookup = isinstance(weight.slots[0].module, nn.Embedding)
        return not is_lookup and infer_clear_pattern(gather_full(weight.tensor), 1) is not None
    # `sync_with` updates the mask if other sparse values were loaded into the weight. It returns
    # False if the weight is no longer sparse in the mask's pattern.
    if not mask.sync_with(weight.tensor):
        raise ValueError(
            f"the base weight of {name!r} has lost its {mask.pattern} pattern. Unmerge its "
            "adapters, or call asp.apply_masks(model)."
        )
    return not mask.is_dense
