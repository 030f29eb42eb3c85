"""Saves and loads any `nn.Module` under the keys of its own `state_dict`.

transformers may store a model under keys that differ from those of its `state_dict`, so `asp.hf`
has separate functions for transformers models.

A *mask* marks the entries of a weight that pruning kept. *Exclusions* are the parameters that are
excluded from pruning, each with the reason. They are saved in the checkpoint's *notes*, which are
JSON in the headers of its safetensors files (its shards).
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from torch import nn

from asp._compat.modules import is_transformers_model, rename_legacy_keys
from asp.checkpoint.files import entry_file, find_shards, open_shard
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.saving import StateToSave
from asp.checkpoint.stored import Stored
from asp.folders.libraries import writing_for_library
from asp.layers import exclusions
from asp.state.weights import named_modules, unwrapped_state_dict


def save_module(
    model: nn.Module,
    folder: Path,
    shard_bytes: int,
    config: dict[str, Any],
    add_files: Callable[[Path], None] = lambda stage: None,
    strip_prefix: str = "",
) -> None:
    """Replace the folder's checkpoint with the model's weights, masks and exclusions.

    Args:
        model: The model. Its weights may be in `asp.pack`'s compact form, or sharded as by FSDP.
        folder: Where to save it.
        shard_bytes: The size limit of one safetensors file.
        config: What to write into config.json, which also gets the measured sparsity. If it is
            empty, config.json is left alone.
        add_files: Is called with a temporary folder, and may put more files for the save there.
        strip_prefix: Is removed from the keys that have it. Loading restores the full names.
    """
    to_save = StateToSave(model)  # Its `state` maps each `state_dict` key to what will be stored.
    # Maps each key to store to the key in the model's `state_dict`.
    names = {name.removeprefix(strip_prefix): name for name in to_save.state}
    if len(names) < len(to_save.state):
        raise ValueError(
            f"{type(model).__name__} and its submodule {strip_prefix.rstrip('.')!r} have keys of "
            f"the same name, so {folder} cannot serve both. Save into an empty folder."
        )

    def write() -> None:
        # This is an atomic save, with the file names that the config's library (such as timm)
        # expects. `writer.stage` is the temporary folder that collects the files.
        with writing_for_library(folder, config, shard_bytes) as writer:
            to_save.write({key: to_save.state[name] for key, name in names.items()}, writer)
            writer.notes.names = {key: name for key, name in names.items() if key != name}
            writer.notes.exclusions = to_save.exclusions
            add_files(writer.stage)

    to_save.save(write)  # For a sharded model, this calls `write` on the first rank only.


def prepare_module(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Restore the model's exclusions, and return the stored tensors under the model's names.

    Each is a `Stored`, which reads the tensor from its file on demand.
    """
    notes = checkpoint.notes
    # `notes.names` undoes `save_module`'s `strip_prefix`. `with_aliases` lists a tied tensor under
    # each of its names. `notes.values` holds the `state_dict` entries that are not tensors.
    sources = {notes.names.get(key, key): value for key, value in checkpoint.with_aliases().items()}
    notes.values = {notes.names.get(key, key): value for key, value in notes.values.items()}
    rename_legacy_keys(model, sources)  # Old diffusers checkpoints have other attention keys.
    exclusions.restore(model, notes.exclusions)
    return sources


def find_wrapped_model(model: nn.Module, folder: Path, config: dict[str, Any]) -> str | None:
    """If the folder holds a transformers model that `model` wraps, return that submodule's name.

    `config` is the content of the folder's config.json.

    Raises:
        ValueError: If the folder holds an unrelated transformers model, which saving would ruin.
    """
    # `entry` is the folder's single safetensors file or the index of several, if it has either.
    entry, has_pickles = entry_file(folder), any(folder.glob("pytorch_model*.bin"))
    if "transformers_version" not in config or not (entry or has_pickles):
        return None
    matches = [
        name
        for name, module in named_modules(model)
        if is_transformers_model(module)
        and cast(Any, module.config).model_type == config.get("model_type")
    ]
    # A model with a head, such as BertForMaskedLM, matches twice: as itself and as its base model.
    # So accept several matches if all of them are inside the first.
    if matches and all(f"{name}.".startswith(f"{matches[0]}.") for name in matches):
        return matches[0]
    # No single submodule matches. Saving is allowed only if `model` shares a key with the folder.
    shards = find_shards(entry) if entry else ()
    stored_keys = {key for shard in shards for key in open_shard(shard).parts}
    if stored_keys.isdisjoint(unwrapped_state_dict(model)):
        raise ValueError(
            f"{folder} holds a {config.get('model_type')} model. If {type(model).__name__}'s "
            "weights replaced its own, transformers would load it with random weights. Save into "
            "another folder."
        )
    return None
