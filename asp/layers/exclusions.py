"""Exclusions: the layers that the user wants to keep dense, and how checkpoints record them.

On a model, an exclusion is a name, a glob or a module type. A checkpoint instead stores "reasons":
a mapping from the name of each excluded parameter to the text that `asp.summary` shows for it.

Both forms live on the module's "helper", the object that holds asp's state for a module. The user's
own are in `helper.exclusions`, and those from a checkpoint in `helper.loaded_exclusions`.

A weight's `slots` are the module attributes that hold it; a tied weight has several. `unwrap`
strips wrappers such as DDP and torch.compile from a model.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from asp._compat.modules import is_transformers_model
from asp.layers.selection import Entries, Selector, describe, enclosing_names
from asp.state import model_state
from asp.state.packed import PackedLayerBase, refuse_packed
from asp.state.weights import named_modules, unwrap, weights_of

CONFIG_KEY, _CONFIG_VERSION = "asp_exclusions", 1


def set_excluded_layers(model: nn.Module, names: Entries) -> None:
    """Exclude layers of `model` from later pruning and from the sparse kernels.

    Each call adds to the earlier exclusions. They are saved with the model's checkpoints and with
    the state of an optimizer that was passed to `asp.decorate` (which keeps pruned entries zero).

    Args:
        model: The model that the names belong to.
        names: Module or parameter names, globs, or module types. Excluding a module excludes its
            submodules too. If any entry matches nothing, the call raises and adds no exclusion.
    """
    model = unwrap(model)
    entries = Selector(model).parse(names, role="excluded layer")
    model_state.helper_of(model).exclusions.extend(entries)
    model_state.invalidate_caches()  # Compiled graphs then check again which layers are excluded.
    record_on_save(model)


def reset_excluded_layers(model: nn.Module) -> None:
    """Remove the exclusions set on `model` and on its submodules."""
    for module in unwrap(model).modules():
        if is_transformers_model(module):
            vars(module.config).pop(CONFIG_KEY, None)
        # Undo `record_on_save`.
        if getattr(vars(module).get("save_pretrained"), "func", None) is save_pretrained:
            del vars(module)["save_pretrained"]
        if (helper := model_state.existing_helper(module)) is not None:
            helper.exclusions.clear()
            helper.loaded_exclusions.clear()
            # Drop the helper unless it still has masks, or records ("findings") of a pruning call.
            if not helper.masks and not helper.findings:
                model_state.drop_helper(module)
    model_state.invalidate_caches()


def excluded_parameters() -> dict[int, str]:
    """Return the reason for every excluded parameter in the process, keyed by the parameter's `id`.

    The result is process-wide so that an exclusion still applies when the user prunes only a
    submodule of the model, or a wrapper around it.
    """
    reasons = {}
    for module, helper in model_state.live_helpers():
        if helper.exclusions or helper.loaded_exclusions:
            selector = Selector(module)
            for weight in weights_of(module):
                # An exclusion applies if it names the weight, or any module that contains it.
                for name in helper.loaded_exclusions.keys() & enclosing_names(weight):
                    reasons[id(weight.tensor)] = helper.loaded_exclusions[name]
                for entry in helper.exclusions:
                    if selector.covers(entry, weight):
                        reasons[id(weight.tensor)] = f"excluded by {describe(entry)}"
    return reasons


def exclusions_by_name(model: nn.Module) -> dict[str, str]:
    """Return the reasons to store in a checkpoint of `model`, keyed by parameter name."""
    load_from_configs(model)
    reasons = excluded_parameters()
    return {
        weight.name: reasons[id(weight.tensor)]
        for weight in weights_of(model)
        # Leave out a layer that `asp.pack` had converted to compact form before the user excluded
        # it. Loading does not pack excluded layers, so it would come back dense.
        if id(weight.tensor) in reasons and not isinstance(weight.slots[0].module, PackedLayerBase)
    }


def restore(model: nn.Module, reasons: Mapping[str, str]) -> None:
    """Add exclusions from a checkpoint, in the form that `exclusions_by_name` returns."""
    if not reasons:
        return
    modules, loaded = dict(named_modules(model)), model_state.helper_of(model).loaded_exclusions
    for name, reason in reasons.items():
        # If all of a layer's parameters are excluded, exclude the layer by its own name. That name
        # stays valid when the layer is replaced or wrapped.
        layer_name = name.rpartition(".")[0]
        is_whole_layer = layer_name in modules and all(
            key in reasons for key, _ in modules[layer_name].named_parameters(prefix=layer_name)
        )
        loaded[layer_name if is_whole_layer else name] = reason
    model_state.invalidate_caches()
    record_on_save(model)


def config_entry(reasons: Mapping[str, str]) -> dict[str, Any]:
    """Return the items that record `reasons` in a config.json or an optimizer's param group."""
    return {CONFIG_KEY: {"version": _CONFIG_VERSION, "parameters": reasons}} if reasons else {}


def stored_reasons(config: Mapping[str, Any], where: str) -> Mapping[str, str]:
    """Return the reasons that `config_entry` added to `config`. Errors call it `where`."""
    if (entry := config.get(CONFIG_KEY)) is None:
        return {}
    if not isinstance(entry, dict) or entry.get("version") != _CONFIG_VERSION:
        raise ValueError(
            f"{CONFIG_KEY} in {where} is damaged, or is not of version {_CONFIG_VERSION}. "
            "Upgrade asp, or remove that key."
        )
    return entry["parameters"]  # type: ignore[no-any-return]


def load_from_config(model: Any, config: dict[str, Any]) -> None:
    """Move the exclusions that `config` records out of it, and onto a transformers model.

    Exclusions of parameters that the model lacks stay in `config`. For example, a base model lacks
    the task head, but shares its config with the model that has the head.
    """
    if not (reasons := stored_reasons(config, "the model's config")):
        return
    prefix, found, others = f"{model.base_model_prefix}.", {}, {}
    names = {slot.name for weight in weights_of(model) for slot in weight.slots}
    for stored, reason in reasons.items():
        # A model with a task head puts `prefix` before the names that its base model uses.
        spellings = (stored, prefix + stored, stored.removeprefix(prefix))
        # PEFT moves a layer's parameters into its `base_layer`.
        adapted = (".base_layer.".join(name.rsplit(".", 1)) for name in spellings)
        if name := next(filter(names.__contains__, (*spellings, *adapted)), None):
            found[name] = reason
        else:
            others[stored] = reason
    restore(model, found)
    del config[CONFIG_KEY]
    config.update(config_entry(others))


def load_from_configs(model: nn.Module) -> None:
    """Apply any exclusions that transformers' `from_pretrained` left in the model's configs."""
    for module in filter(is_transformers_model, model.modules()):
        load_from_config(module, vars(module.config))


def record_on_save(model: nn.Module) -> None:
    """Make transformers' own `save_pretrained` record the exclusions."""
    for module in filter(is_transformers_model, model.modules()):
        # This is a partial so that, in a copy or a pickle of the model, it is bound to the copy.
        vars(module).setdefault("save_pretrained", functools.partial(save_pretrained, module))


def save_pretrained(model: Any, /, *args: Any, **options: Any) -> Any:
    """Call transformers' `save_pretrained`, with the model's exclusions added to its config.

    Pickled models name this function, so it must stay here.
    """
    # Raise if `asp.pack` or `asp.quantize` has replaced dense weights by compact ones.
    refuse_packed(model, "saved dense")
    # The entry is in the config only during the save, as several models may share one config.
    entry, fields = config_entry(exclusions_by_name(model)), vars(model.config)
    before = {CONFIG_KEY: fields[CONFIG_KEY]} if CONFIG_KEY in fields else {}
    try:
        fields.update(entry)
        return type(model).save_pretrained(model, *args, **options)
    finally:
        fields.pop(CONFIG_KEY, None)
        fields.update(before)
