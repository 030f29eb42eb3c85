"""Wraps the private parts of transformers that deal with files, configs and checkpoint keys.

A checkpoint's keys can differ from the names in the model's `state_dict`. As transformers loads
them, it *renames* some, and *converts* others by fusing, splitting or transposing their tensors.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import conversion_mapping, modeling_utils
from transformers import core_model_loading as core
from transformers.utils.hub import cached_file

from asp._compat.modules import unsaved_keys


def renamed_keys(
    model: Any,
    entries: dict[str, Any],
    keys: Iterable[str],
    key_mapping: dict[str, str] | None = None,
) -> dict[str, str]:
    """Map the checkpoint's `keys` to names in the model's `state_dict`, which is `entries`.

    Keys that transformers would convert or ignore are left out. `key_mapping` is the argument of
    that name to `from_pretrained`, with the user's own renamings.
    """
    found = _conversions(model, entries, keys, key_mapping)
    return {key: name for key, name, is_converted in found if name in entries and not is_converted}


def converts_any(model: Any, keys: Iterable[str]) -> bool:
    """Return whether any checkpoint key is converted, or renamed in more than its prefix."""
    return any(
        is_converted or not (name.endswith(key) or key.endswith(name))
        for key, name, is_converted in _conversions(model, model.state_dict(), keys)
    )


def _conversions(
    model: Any,
    entries: dict[str, Any],
    keys: Iterable[str],
    key_mapping: dict[str, str] | None = None,
) -> Iterator[tuple[str, str, bool]]:
    """Yield each checkpoint key, the name that it loads into, and whether it is converted."""
    transforms = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [step for step in transforms if isinstance(step, core.WeightRenaming)]
    converters = [step for step in transforms if isinstance(step, core.WeightConverter)]
    prefix = model.base_model_prefix
    for key in sorted(keys, key=core.dot_natural_key):  # Some renamings depend on earlier keys.
        name, converter = core.rename_source_key(key, renamings, converters, prefix, entries)
        if name not in entries and key in entries:
            name, converter = key, None
        yield key, name, converter is not None


@torch.no_grad()
def as_saved(model: Any, state: dict[str, Any], storageless: type[Any]) -> dict[str, Any]:
    """Return the entries of `state` that `save_pretrained` would write, under its keys.

    `save_pretrained` writes tied weights only once, and recognizes them by their shared memory.
    That fails for instances of `storageless`, the tensor subclass without memory that stands in for
    asp's packed (compressed) weights. Two of those count as tied only if they are the same object.
    """
    ignored = unsaved_keys(model)  # The keys that the model's class leaves out of its checkpoints.
    packed = {name: value for name, value in state.items() if isinstance(value, storageless)}
    plain = {name: state[name] for name in state if name not in packed and name not in ignored}
    for tied, source in model.all_tied_weights_keys.items():
        if tied in packed and packed[tied] is packed.get(source):
            del packed[tied]
    untied = modeling_utils.remove_tied_weights_from_state_dict(plain, model)
    return core.revert_weight_conversion(model, {**untied, **packed})


def from_config(model_class: Any, config: Any) -> Any:
    """Build a model of a concrete class from its config, without loading weights."""
    return model_class._from_config(config)


def fetch_file(name: str, file: str, options: dict[str, Any]) -> Path | None:
    """Return the local path of `file` in the folder or hub model `name`, or None if it is absent.

    A file on the hub is downloaded first, unless it is cached.
    """
    path = cached_file(name, file, **options, _raise_exceptions_for_missing_entries=False)
    return None if path is None else Path(path)


def use_attention(model: Any, name: str) -> None:
    """Make the model use the attention implementation that is registered under `name`.

    The public `set_attn_implementation` may decline after reading the model's source code, and then
    only warns.
    """
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = name  # type: ignore[union-attr]
