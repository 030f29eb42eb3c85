"""Layers that the user keeps dense, and how they are recorded in checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from asp._compat.modules import is_transformers_model, parameters_in
from asp.layers.selection import Entries, Selector, describe, enclosing_names
from asp.state import model_state
from asp.state.packed import Packed, refuse_packed
from asp.state.weights import named_modules, unwrap, weights_of

CONFIG_KEY, _CONFIG_VERSION = "asp_exclusions", 1


def set_excluded_layers(model: nn.Module, names: Entries) -> None:
    """Keep layers of `model` out of later pruning, and off the sparse kernels. Calls add up.

    Exclusions are saved with the model's checkpoints and with a decorated optimizer's state.

    Args:
        model: The model that the names belong to.
        names: Module or parameter names, globs, or module types. A module covers everything
            below it. An entry that matches nothing raises, and then none is added.
    """
    model = unwrap(model)
    entries = Selector(model).parse(names, "excluded layer")
    model_state.helper_of(model).exclusions.extend(entries)
    model_state.note_change()
    record_on_save(model)


def reset_excluded_layers(model: nn.Module) -> None:
    """Forget the exclusions set on `model` and on its submodules."""
    for module in unwrap(model).modules():
        if is_transformers_model(module):
            vars(module.config).pop(CONFIG_KEY, None)
        if getattr(vars(module).get("save_pretrained"), "func", None) is save_pretrained:
            del vars(module)["save_pretrained"]
        helper = model_state.existing_helper(module)
        if helper is not None:
            helper.exclusions.clear()
            helper.loaded_exclusions.clear()
            if not helper.masks and not helper.findings:
                model_state.drop_helper(module)
    model_state.note_change()


def excluded_parameters() -> dict[int, str]:
    """The reason for each excluded parameter in the process, by `id`.

    Going by parameter lets an exclusion hold when a part or a wrapper of its model is pruned.
    """
    reasons = {}
    for module, helper in model_state.live_helpers():
        if helper.exclusions or helper.loaded_exclusions:
            selector = Selector(module)
            for weight in weights_of(module):
                for name in helper.loaded_exclusions.keys() & enclosing_names(weight):
                    reasons[id(weight.tensor)] = helper.loaded_exclusions[name]
                for entry in helper.exclusions:
                    if selector.covers(entry, weight):
                        reasons[id(weight.tensor)] = f"excluded by {describe(entry)}"
    return reasons


def exclusions_by_name(model: nn.Module) -> dict[str, str]:
    """The stored form: the reason for each of the model's excluded parameters, by its name."""
    load_from_configs(model)
    reasons = excluded_parameters()
    return {
        weight.name: reasons[id(weight.tensor)]
        for weight in weights_of(model)
        # A layer that was packed before it was excluded must load packed again.
        if id(weight.tensor) in reasons and not isinstance(weight.places[0].module, Packed)
    }


def restore(model: nn.Module, reasons: Mapping[str, str]) -> None:
    """Add the exclusions that `exclusions_by_name` gave."""
    modules = dict(named_modules(model)) if reasons else {}
    for name, reason in reasons.items():
        # A whole layer is excluded by its own name, which still holds if it is replaced or wrapped.
        layer_name = name.rpartition(".")[0]
        layer = modules.get(layer_name)
        is_whole_layer = layer is not None and all(
            own in reasons for own, _ in layer.named_parameters(prefix=layer_name)
        )
        model_state.helper_of(model).loaded_exclusions[layer_name if is_whole_layer else name] = (
            reason
        )
    if reasons:
        model_state.note_change()
        record_on_save(model)


def config_entry(reasons: Mapping[str, str]) -> dict[str, Any]:
    """What a transformers model's config.json gains."""
    return {CONFIG_KEY: {"version": _CONFIG_VERSION, "parameters": reasons}} if reasons else {}


def load_from_config(model: Any, config: dict[str, Any]) -> None:
    """Move the exclusions that `config` records to a transformers model.

    Those of parameters that the model lacks, such as a head around it, stay in `config`.
    """
    if (entry := config.get(CONFIG_KEY)) is None:
        return
    if not isinstance(entry, dict) or entry.get("version") != _CONFIG_VERSION:
        raise ValueError(
            f"{CONFIG_KEY} in the model's config is damaged, or is not of version "
            f"{_CONFIG_VERSION}. Upgrade asp, or remove that key."
        )
    prefix, found, others = f"{model.base_model_prefix}.", {}, {}
    names = {
        f"{module_name}.{attribute}".lstrip(".")
        for module_name, module in named_modules(model)
        for attribute in parameters_in(module)
    }
    for stored, reason in entry["parameters"].items():
        spellings = (stored, prefix + stored, stored.removeprefix(prefix))
        # PEFT moves a layer's parameters into its `base_layer`.
        adapted = (".base_layer.".join(name.rsplit(".", 1)) for name in spellings)
        if name := next((each for each in (*spellings, *adapted) if each in names), None):
            found[name] = reason
        else:
            others[stored] = reason
    restore(model, found)
    del config[CONFIG_KEY]
    config.update(config_entry(others))


def load_from_configs(model: nn.Module) -> None:
    """transformers' own loaders leave a checkpoint's exclusions in the model's config."""
    for module in filter(is_transformers_model, model.modules()):
        load_from_config(module, vars(module.config))


def record_on_save(model: nn.Module) -> None:
    """Make transformers' own `save_pretrained` record the exclusions."""
    for module in filter(is_transformers_model, model.modules()):
        # A partial, because a copied or unpickled one is bound to the copy.
        vars(module).setdefault("save_pretrained", functools.partial(save_pretrained, module))


def save_pretrained(model: Any, /, *args: Any, **options: Any) -> Any:
    """Pickled models name this function, so it must stay here."""
    refuse_packed(model, "saved dense")
    # The entry is in the config only during the save, as several models may share one config.
    entry, fields = config_entry(exclusions_by_name(model)), vars(model.config)
    before = {key: fields[key] for key in (CONFIG_KEY,) if key in fields}
    try:
        fields.update(entry)
        return type(model).save_pretrained(model, *args, **options)
    finally:
        fields.pop(CONFIG_KEY, None)
        fields.update(before)
