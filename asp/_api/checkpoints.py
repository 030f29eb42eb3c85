"""`save_compressed` and `load_compressed`, which hand Hugging Face models on to `asp.hf`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn

from asp._compat.modules import is_transformers_model, rename_legacy_keys
from asp.checkpoint import loading
from asp.checkpoint.files import entry_file, find_shards, open_shard, read_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.saving import Snapshot, save_module
from asp.checkpoint.writer import SHARD_SIZE, parse_size
from asp.distributed import fsdp
from asp.layers import exclusions
from asp.state.packed import refuse_packed
from asp.state.transaction import Transaction
from asp.state.weights import named_modules, unwrap

Model = TypeVar("Model", bound=nn.Module)


def save_compressed(
    model: nn.Module, path: str | os.PathLike[str], *, max_shard_size: int | str = SHARD_SIZE
) -> None:
    """Write the model's `state_dict`, masks and exclusions to safetensors, without the zeros.

    A save that fails or is killed leaves the folder's previous checkpoint whole. For a sharded
    model, call it on every rank: the first gathers the weights on its CPU, and writes.

    Args:
        model: Any module, packed or not. A Hugging Face model gets its config.json too.
        path: The folder. Its previous checkpoint is replaced, and its other files stay.
        max_shard_size: In bytes, or like "2GB". Saving holds one shard in memory.
    """
    model, shard_bytes = unwrap(model), parse_size(max_shard_size)
    if is_transformers_model(model):
        from asp.hf.saving import save

        return save(model, Path(path), shard_bytes)
    snapshot, config = Snapshot(model), {}
    with contextlib.suppress(OSError, ValueError):
        config = read_json(Path(path) / CONFIG)
    if (inner := _described_by(Path(path), config, model, snapshot.state)) is not None:
        from asp.hf import wrapping

        return wrapping.save(model, inner, Path(path), shard_bytes)
    save_module(snapshot, Path(path), shard_bytes, config)


def load_compressed(
    model: Model, path: str | os.PathLike[str], *, packed: bool = False, with_mask: bool = True
) -> Model:
    """Fill `model` from a safetensors checkpoint, compressed or not, and return it.

    The files are checked first, so a damaged or mismatched checkpoint changes nothing. An
    interrupt that comes once weights are being overwritten is raised when all are loaded.

    Args:
        model: A module with the checkpoint's names and shapes. It keeps its devices and dtypes;
            tensors on the meta device come to the CPU, in the stored dtype.
        path: The checkpoint's folder.
        packed: `pack` each weight as it arrives. A model on the meta device is then never dense.
        with_mask: Restore the masks, so that a decorated optimizer keeps the zeros.
    """
    root = unwrap(model)
    refuse_packed(root, "loaded into")
    if packed:
        fsdp.refuse_sharded(root, "packed")
    fill(root, Checkpoint(Path(path)), packed=packed, with_mask=with_mask)
    return model


def fill(root: nn.Module, checkpoint: Checkpoint, *, packed: bool, with_mask: bool = True) -> None:
    with torch.device("cpu"), torch.inference_mode(False), Transaction(root) as change:
        sources = loading.sources_of(checkpoint)
        if is_transformers_model(root):
            from asp.hf.loading import sources_for

            sources = sources_for(root, checkpoint)
            if (config_file := checkpoint.path / CONFIG).is_file():
                exclusions.load_from_config(root, read_json(config_file))
        else:
            names, notes = checkpoint.notes.names, checkpoint.notes
            sources = {names.get(key, key): each for key, each in sources.items()}
            rename_legacy_keys(root, sources)
            notes.values = {names.get(key, key): each for key, each in notes.values.items()}
            exclusions.restore(root, notes.exclusions)
        loading.load(root, checkpoint, sources, packed, with_mask, change)


def _described_by(
    folder: Path, config: dict[str, Any], model: nn.Module, keys: Collection[str]
) -> str | None:
    """The name of the transformers model inside `model` whose config the folder holds."""
    entry, has_pickles = entry_file(folder), any(folder.glob("pytorch_model*.bin"))
    if "transformers_version" not in config or not (entry or has_pickles):
        return None
    inner = [
        name
        for name, each in named_modules(model)
        if is_transformers_model(each)
        and cast(Any, each.config).model_type == config.get("model_type")
    ]
    if inner and all(f"{name}.".startswith(f"{inner[0]}.") for name in inner):
        return inner[0]
    stored = (
        key for shard in (find_shards(entry) if entry else ()) for key in open_shard(shard)[0]
    )
    if not any(key in keys for key in stored):
        raise ValueError(
            f"{folder} holds a {config.get('model_type')} model, which transformers would load "
            f"with random weights once {type(model).__name__}'s replace them. Use another folder."
        )
    return None
