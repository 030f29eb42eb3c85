"""Save a Hugging Face model compressed, and the methods that loaded models get for it."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from asp import _native
from asp._compat.transformers import as_saved, renamed_keys
from asp.checkpoint import config as configs
from asp.checkpoint.files import read_json, write_json
from asp.checkpoint.metadata import CONFIG, MaskNote
from asp.checkpoint.saving import Snapshot, identity
from asp.checkpoint.side_files import TOKENIZER_FILES, copy_side_files
from asp.checkpoint.staging import staged
from asp.checkpoint.stored import Stored
from asp.checkpoint.writer import SHARD_SIZE, Writer, parse_size
from asp.checkpoint.zero_counts import ZeroCounts
from asp.distributed import fsdp
from asp.distributed.sharding import is_sharded
from asp.hf import hub
from asp.inference.read_only import ReadOnly
from asp.layers import exclusions
from asp.state import model_state
from asp.state.packed import refuse_packed
from asp.state.weights import unwrap

_TAKES_ONLY = "save_pretrained(save_compressed=True) takes only max_shard_size and is_main_process"


def save(
    model: Any,
    folder: Path,
    shard_bytes: int,
    add_files: Callable[[Path], None] = lambda stage: None,
    unused: Iterable[Stored] = (),
) -> None:
    """`unused` are tensors to store beside the model's own, such as another task's head."""
    snapshot = Snapshot(unwrap(model))
    snapshot.save(lambda: _write(model, snapshot, folder, shard_bytes, add_files, unused))


def _write(
    model: Any,
    snapshot: Snapshot,
    folder: Path,
    shard_bytes: int,
    add_files: Callable[[Path], None],
    unused: Iterable[Stored],
) -> None:
    config = copy.deepcopy(model.config)
    vars(config).update(exclusions.config_entry(snapshot.exclusions))
    config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
    configs.require_unquantized(config.to_dict())
    entries, zero_counts = _entries(model, snapshot), ZeroCounts()
    with staged(folder) as stage:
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
        for stored in unused:
            writer.add(stored.name, stored.read())
        writer.finish()

        if model.is_remote_code():
            custom_object_save(model, stage, config=config)
        config.save_pretrained(stage)
        if model.can_generate():
            model.generation_config.save_pretrained(stage)
        written = configs.describing(read_json(stage / CONFIG), zero_counts, writer.needs_asp)
        write_json(stage / CONFIG, written)
        add_files(stage)
    if "sparsity_config" in vars(model):
        model.sparsity_config = configs.SparsityConfig.of(zero_counts) if writer.needs_asp else None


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


def attach_save_methods(model: Any, stored_format: str | None) -> None:
    """Partials, because a copied or unpickled one is bound to the copy."""
    model.save_compressed = functools.partial(save_compressed, model)
    model.save_pretrained = functools.partial(save_pretrained, model)
    model.sparsity_config = None
    if stored_format is not None:
        zero_counts = _count_zeros(Snapshot(model).state.values())
        model.sparsity_config = configs.SparsityConfig.of(zero_counts, stored_format)


def _count_zeros(entries: Iterable[object]) -> ZeroCounts:
    zero_counts = ZeroCounts()
    for tensor in {identity(each): each for each in entries if isinstance(each, Tensor)}.values():
        if not tensor.is_meta and not is_sharded(tensor):
            zero_counts.add(Snapshot.values(tensor))
        if isinstance(tensor, ReadOnly):
            _native.return_freed_memory()
    return zero_counts


def save_compressed(
    model: Any, folder: str | os.PathLike[str] | None = None, **options: Any
) -> None:
    """`save_pretrained(save_compressed=True)`, and the tokenizer too.

    Pickled models name this function, so it must stay here.
    """
    folder = options.pop("save_directory", folder)
    if folder is None:
        raise TypeError("save_compressed needs the folder to save to.")
    _drop_statistics_flags(options)
    options.pop("sparsity_config", None)
    _save_compressed(model, Path(folder), options, functools.partial(_copy_tokenizer, model))


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """transformers' own, unless `save_compressed=True`. Pickled models name this function too."""
    skips_statistics = _drop_statistics_flags(options)
    compresses = options.pop("save_compressed", False)
    if (wanted := options.pop("sparsity_config", None)) is not None:
        fields = dict(wanted if isinstance(wanted, Mapping) else vars(wanted))
        compresses |= configs.is_compressed({"sparsity_config": fields})
    if not options.pop("disable_sparse_compression", False) and compresses:
        if args:
            raise TypeError(f"{_TAKES_ONLY}, got more positional arguments.")
        return _save_compressed(model, Path(save_directory), options)
    refuse_packed(model, "saved dense")
    entries, zero_counts = options.get("state_dict"), ZeroCounts()
    if entries is None and fsdp.any_shard(model) is None:
        entries = model.state_dict()
        for weight, mask in model_state.masked_weights(model):
            if not weight.tensor.is_meta and mask.warn_if_lost(weight.tensor, "is saved dense"):
                break
    if entries and not skips_statistics:
        zero_counts = _count_zeros(entries.values())
    if zero_counts.is_pruned:
        sparsity = configs.SparsityConfig.of(zero_counts, configs.UNCOMPRESSED)
        model.config.sparsity_config = dict(sparsity)
    try:
        exclusions.save_pretrained(model, save_directory, *args, **options)
    finally:
        vars(model.config).pop("sparsity_config", None)  # training would outdate it


def _drop_statistics_flags(options: dict[str, Any]) -> bool:
    """Whether SparseML's flag, or llm-compressor's, asks to skip counting the zeros."""
    names = ("skip_compression_stats", "skip_sparsity_compression_stats")
    flags = [options.pop(name, False) for name in names]
    return any(flags)


def _save_compressed(
    model: Any,
    folder: Path,
    options: dict[str, Any],
    add_files: Callable[[Path], None] = lambda stage: None,
) -> None:
    shard_bytes = parse_size(options.pop("max_shard_size", SHARD_SIZE))
    is_main_process = options.pop("is_main_process", True)
    options.pop("safe_serialization", None)
    if refused := [name for name, value in options.items() if value not in (None, False)]:
        raise TypeError(f"{_TAKES_ONLY}, got {', '.join(refused)}.")
    if is_main_process or fsdp.any_shard(unwrap(model)) is not None:  # gathering takes every rank
        save(model, folder, shard_bytes, add_files)


def _copy_tokenizer(model: Any, stage: Path) -> None:
    """A tokenizer or processor that is in the folder stays: it may have been changed."""
    if not model.name_or_path or any(stage.parent.glob("tokenizer*")):
        return
    try:
        source = hub.tokenizer_folder(
            model.name_or_path, getattr(model.config, "_commit_hash", None)
        )
    except (OSError, ValueError):
        warnings.warn(
            f"{model.name_or_path} cannot be reached, so its tokenizer is not saved. "
            "Call the tokenizer's save_pretrained.",
            stacklevel=2,
        )
        return
    absent = [glob for glob in TOKENIZER_FILES if not any(stage.parent.glob(glob))]
    copy_side_files(source, stage, absent)
