"""Save a Hugging Face model compressed, and the methods that loaded models get for it."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from asp import _native
from asp._compat.transformers import as_saved, renamed_keys
from asp.checkpoint import config as configs
from asp.checkpoint.files import read_json, write_json
from asp.checkpoint.format import CONFIG, MaskNote
from asp.checkpoint.saving import Snapshot, identity
from asp.checkpoint.side_files import copy_side_files
from asp.checkpoint.staging import staged
from asp.checkpoint.writer import SHARD_SIZE, Writer, parse_size
from asp.checkpoint.zero_counts import ZeroCounts
from asp.distributed import fsdp
from asp.inference.read_only import ReadOnly
from asp.model import state
from asp.model.packed import refuse_packed
from asp.model.weights import unwrap


def save(model: Any, folder: Path, shard_bytes: int, side_files: Path | None = None) -> None:
    snapshot = Snapshot(unwrap(model))
    snapshot.save(lambda: _write(model, snapshot, folder, shard_bytes, side_files))


def _write(
    model: Any, snapshot: Snapshot, folder: Path, shard_bytes: int, side_files: Path | None
) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
    configs.require_unquantized(config.to_dict())
    entries, zero_counts = _entries(model, snapshot), ZeroCounts()
    with staged(folder, is_compressed=True) as stage:
        writer = Writer(stage, shard_bytes, compresses=True)
        snapshot.write(entries, writer, zero_counts)
        whole = {identity(each) for each in entries.values() if isinstance(each, Tensor)}
        for name, value in snapshot.state.items():
            is_split = isinstance(value, Tensor) and identity(value) not in whole
            if is_split and snapshot.is_masked(value) and (mask := snapshot.read(name, value)[1]):
                writer.notes.masks.setdefault(name, MaskNote(mask.pattern, mask.input_dim))
            if is_split and snapshot.quantized_layer(value):
                warnings.warn(
                    f"transformers stores {name!r} rearranged, so it is saved as floats. "
                    "Call asp.quantize again after loading.",
                    stacklevel=2,
                )
        writer.finish()

        if model.is_remote_code():
            custom_object_save(model, stage, config=config)
        config.save_pretrained(stage)
        if model.can_generate():
            model.generation_config.save_pretrained(stage)
        sparsity = configs.SparsityConfig.of(zero_counts)
        write_json(stage / CONFIG, configs.with_compression(read_json(stage / CONFIG), sparsity))
        if side_files is not None:
            copy_side_files(side_files, stage)
    if "sparsity_config" in vars(model):
        model.sparsity_config = sparsity


def _entries(model: Any, snapshot: Snapshot) -> dict[str, Any]:
    """transformers stores experts in pieces, which int8 cannot be cut into. It reads stacks too."""
    stacks = [
        name
        for name, each in snapshot.state.items()
        if isinstance(each, Tensor)
        and (layer := snapshot.quantized_layer(each))
        and layer.packing.experts
    ]
    whole = renamed_keys(model, snapshot.state, stacks) if stacks else {}
    others = {name: each for name, each in snapshot.state.items() if whole.get(name) != name}
    return as_saved(model, others, ReadOnly) | {
        name: snapshot.state[name] for name in stacks if name not in others
    }


def equip(model: Any, stored_format: str | None) -> None:
    """Partials, because a copied or unpickled one is bound to the copy."""
    model.save_compressed = functools.partial(save_compressed, model)
    model.save_pretrained = functools.partial(save_pretrained, model)
    model.sparsity_config = None
    if stored_format is not None:
        entries, zero_counts = Snapshot(model).state.values(), ZeroCounts()
        tensors = {identity(each): each for each in entries if isinstance(each, Tensor)}
        for tensor in tensors.values():
            if not tensor.is_meta:
                zero_counts.add(Snapshot.values(tensor))
            if isinstance(tensor, ReadOnly):
                _native.return_freed_memory()
        model.sparsity_config = configs.SparsityConfig.of(zero_counts, stored_format)


def save_compressed(
    model: Any, folder: str | os.PathLike[str], *, max_shard_size: int | str = SHARD_SIZE
) -> None:
    """As `asp.save_compressed`. Pickled models name this function, so it must stay here."""
    save(model, Path(folder), parse_size(max_shard_size))


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """transformers' own, unless `save_compressed=True`. Pickled models name this function too."""
    if not options.pop("save_compressed", False):
        refuse_packed(model, "saved dense")
        if options.get("state_dict") is None and fsdp.any_shard(model) is None:
            for weight, mask in state.masked_weights(model):
                if not weight.tensor.is_meta and mask.warn_if_lost(weight.tensor, "is saved dense"):
                    break
        type(model).save_pretrained(model, save_directory, *args, **options)
        return
    shard_size = options.pop("max_shard_size", SHARD_SIZE)
    is_main_process = options.pop("is_main_process", True)
    options.pop("safe_serialization", None)
    if args or (refused := [name for name, value in options.items() if value not in (None, False)]):
        raise TypeError(
            "save_pretrained(save_compressed=True) takes only max_shard_size and is_main_process, "
            f"got {'more positional arguments' if args else ', '.join(refused)}."
        )
    if is_main_process or fsdp.any_shard(unwrap(model)) is not None:  # gathering takes every rank
        save_compressed(model, save_directory, max_shard_size=shard_size)
