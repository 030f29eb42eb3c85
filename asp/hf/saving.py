"""Saves a transformers model compressed, and defines the save methods that loaded models get.

A *compressed* save stores only the entries that pruning kept, and keeps quantized weights
quantized. It builds its files in the *stage*, a temporary subfolder of the destination, and moves
them up when all are written. *Exclusions* are the weights that the user keeps out of pruning, and
config.json records them.

A model is *packed* if `asp.pack` or `asp.quantize` has replaced weights by the compact form that
asp's kernels read. In the state to save, such a weight is a `ReadOnly` tensor, which is unpacked
only when it is read.
"""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save

from asp import _native
from asp._compat.transformers import as_saved, renamed_keys
from asp.checkpoint.config import UNCOMPRESSED, SparsityConfig, is_compressed
from asp.checkpoint.files import read_json
from asp.checkpoint.metadata import CONFIG, MaskNote
from asp.checkpoint.saving import StateToSave, dense_values, tensor_identity
from asp.checkpoint.stored import Stored
from asp.checkpoint.writer import SHARD_SIZE, Writer, parse_size, writing
from asp.checkpoint.zero_counts import ZeroCounts
from asp.distributed import fsdp
from asp.distributed.sharding import is_sharded
from asp.folders.modules import save_module
from asp.folders.side_files import MODULES, TOKENIZER_FILES, copy_side_files
from asp.hf import hub
from asp.inference.pack import unpack
from asp.inference.read_only import ReadOnly
from asp.layers import exclusions
from asp.state import model_state
from asp.state.packed import refuse_packed
from asp.state.weights import unwrap

_OPTIONS_ERROR = "a compressed save takes only the options max_shard_size and is_main_process"


def save(
    model: Any,
    folder: Path,
    shard_bytes: int,
    add_files: Callable[[Path], None] = lambda stage: None,
    extra_tensors: Iterable[Stored] = (),
) -> None:
    """Save a transformers model compressed, with the keys and configs of `save_pretrained`.

    Args:
        model: The model, which may be packed or sharded.
        folder: The folder whose checkpoint is replaced.
        shard_bytes: The largest size of a shard.
        add_files: Is called with a temporary folder, and may put more files for the save there.
        extra_tensors: Tensors to store beside the model's own, such as another task's head.
    """
    to_save = StateToSave(unwrap(model))  # The `state_dict`, with the masks and exclusions.

    def write() -> None:
        config = copy.deepcopy(model.config)
        vars(config).update(exclusions.config_entry(to_save.exclusions))
        config.dtype = model.dtype
        config.architectures = [type(model).__name__.removeprefix("FSDP")]  # FSDP renames classes.
        with writing(folder, config.to_dict(), shard_bytes) as writer:
            _write_tensors(model, to_save, writer)
            for stored in extra_tensors:
                writer.add(stored.name, stored.read())
            if model.is_remote_code():
                custom_object_save(model, writer.stage, config=config)
            config.save_pretrained(writer.stage)
            # The writer adds the sparsity entries to this config, and writes it again at the end.
            writer.config = read_json(writer.stage / CONFIG)
            if model.can_generate():
                model.generation_config.save_pretrained(writer.stage)
            add_files(writer.stage)
        # A model that asp loaded has this attribute, which gives its checkpoint's format,
        # percentage of zeros and sparsity pattern. Update it to describe this save.
        if "sparsity_config" in vars(model):
            sparsity = SparsityConfig.of(writer.zero_counts)
            # `needs_asp` is False if the save turned out as plain files that any library can read.
            model.sparsity_config = sparsity if writer.needs_asp else None

    # This calls `write`. For a sharded model, it gathers the weights and only the first rank
    # writes.
    to_save.save(write)


def save_wrapper(
    model: nn.Module, inner_name: str, folder: Path, shard_bytes: int, config: dict[str, Any]
) -> None:
    """Save a wrapper of a transformers model, such as a `SentenceTransformer`, in its own folder.

    `config` is that folder's config.json, and describes the submodule `inner_name`. The wrapper's
    library loads the folder's weights into that submodule. So the weights are stored without the
    `inner_name` prefix. With the prefix, the library would find no matching keys, and would
    silently keep random weights.
    """
    prefix, reasons = f"{inner_name}.", exclusions.exclusions_by_name(model)
    config.pop(exclusions.CONFIG_KEY, None)
    config |= exclusions.config_entry({k.removeprefix(prefix): v for k, v in reasons.items()})
    add_files = functools.partial(_save_sentence_modules, model, folder)
    save_module(model, folder, shard_bytes, config, add_files, strip_prefix=prefix)


def attach_save_methods(model: Any, stored_format: str | None) -> None:
    """Give a loaded model `save_compressed`, asp's `save_pretrained`, and `sparsity_config`.

    `sparsity_config` describes the checkpoint's sparsity and storage format. `stored_format` is
    that format's name, such as "sparse-bitmask". If it is None, so is `sparsity_config`.
    """
    # Copying or unpickling a model also copies a partial's arguments. So the methods of a copy save
    # that copy, and not the original model.
    model.save_compressed = functools.partial(save_compressed, model)
    model.save_pretrained = functools.partial(save_pretrained, model)
    model.sparsity_config = None
    if stored_format is not None:
        zero_counts = _count_zeros(StateToSave(model).state.values())
        model.sparsity_config = SparsityConfig.of(zero_counts, stored_format)


def save_compressed(
    model: Any, folder: str | os.PathLike[str] | None = None, **options: Any
) -> None:
    """Save as `save_pretrained(save_compressed=True)` does, and copy the model's tokenizer too.

    Pickled models name this function, so it must stay here.
    """
    folder = options.pop("save_directory", folder)
    if folder is None:
        raise TypeError("save_compressed needs the folder to save to.")
    _save_compressed(model, Path(folder), options, functools.partial(_copy_tokenizer, model))


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """Save uncompressed weights with transformers, and record their sparsity in config.json.

    The weights are compressed instead with `save_compressed=True`, or with a `sparsity_config` that
    names a compressed format. `skip_compression_stats=True` leaves the sparsity of uncompressed
    weights unrecorded. Pickled models name this function, so it must stay here.
    """
    requested = options.pop("sparsity_config", None) or {"format": UNCOMPRESSED}
    fields = dict(requested if isinstance(requested, Mapping) else vars(requested))
    if options.pop("save_compressed", False) or is_compressed({"sparsity_config": fields}):
        if args:
            raise TypeError(f"{_OPTIONS_ERROR}, but got more positional arguments.")
        return _save_compressed(model, Path(save_directory), options)
    refuse_packed(model, "saved dense")  # Raises if the model is packed.
    state = options.get("state_dict")
    if state is None and fsdp.any_shard(model) is None:  # FSDP does not shard the model.
        state = model.state_dict()
        for weight, mask in model_state.masked_weights(model):
            # Warn once if a weight no longer has the zeros that its mask asks for.
            if not weight.tensor.is_meta and mask.warn_if_lost(weight.tensor, "is saved dense"):
                break
    if not options.pop("skip_compression_stats", False) and state:
        zero_counts = _count_zeros(state.values())
        if zero_counts.patterns:  # Some weight looks pruned: at least 10% of it is zero.
            model.config.sparsity_config = dict(SparsityConfig.of(zero_counts, UNCOMPRESSED))
    try:
        # This is transformers' `save_pretrained`, with the exclusions added to the config.
        exclusions.save_pretrained(model, save_directory, *args, **options)
    finally:
        vars(model.config).pop("sparsity_config", None)  # Training would make the figures stale.


def _save_compressed(
    model: Any,
    folder: Path,
    options: dict[str, Any],
    add_files: Callable[[Path], None] = lambda stage: None,
) -> None:
    """Check the options of `save_pretrained`, and save compressed."""
    shard_bytes = parse_size(options.pop("max_shard_size", SHARD_SIZE))
    is_main_process = options.pop("is_main_process", True)
    for ignored in ("safe_serialization", "skip_compression_stats", "sparsity_config"):
        options.pop(ignored, None)
    if refused := [name for name, value in options.items() if value not in (None, False)]:
        raise TypeError(f"{_OPTIONS_ERROR}, but got {', '.join(refused)}.")
    # Every rank of a sharded model must take part in gathering its weights.
    if is_main_process or fsdp.any_shard(unwrap(model)) is not None:
        save(model, folder, shard_bytes, add_files)


def _write_tensors(model: Any, to_save: StateToSave, writer: Writer) -> None:
    """Write the model's state under the keys that `save_pretrained` would use."""
    # A *stack* is one weight that holds all the experts of an MoE layer. transformers stores a
    # stack as one tensor per expert, but a quantized stack cannot be split. So a quantized stack is
    # stored whole, provided that transformers can load it whole under the same name.
    state = to_save.state
    # The layer of each quantized weight, and None for other values. `packing.experts` is the number
    # of experts in a stack, and 0 for other weights.
    layers = {name: to_save.quantized_layer(value) for name, value in state.items()}
    stacks = [name for name, layer in layers.items() if layer and layer.packing.experts]
    loaded_as = renamed_keys(model, state, stacks) if stacks else {}
    whole = {name: state[name] for name in stacks if loaded_as.get(name) == name}
    # `as_saved` renames, splits and transposes tensors as `save_pretrained` would.
    entries = as_saved(model, {k: v for k, v in state.items() if k not in whole}, ReadOnly) | whole
    to_save.write(entries, writer)

    # A weight that transformers split or transposed was written without its mask or quantized form.
    # Record the mask's pattern in the file's header (`notes`), under the model's name for it.
    written = {tensor_identity(value) for value in entries.values() if isinstance(value, Tensor)}
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta or tensor_identity(value) in written:
            continue
        if mask := to_save.checked_mask(name, value):
            writer.notes.masks.setdefault(name, MaskNote(mask.pattern, mask.input_dim))
        if layers[name]:
            warnings.warn(
                f"transformers rearranges {name!r} for storage, so it is saved as floats. "
                "Call asp.quantize again after loading.",
                stacklevel=2,
            )


def _count_zeros(values: Iterable[object]) -> ZeroCounts:
    """Count the zeros in a `state_dict`'s values. Tied tensors count once."""
    zero_counts = ZeroCounts()
    for tensor in {tensor_identity(v): v for v in values if isinstance(v, Tensor)}.values():
        if not tensor.is_meta and not is_sharded(tensor):
            zero_counts.add(dense_values(tensor))
        if isinstance(tensor, ReadOnly):  # Release the memory of the weight that was just unpacked.
            _native.return_freed_memory()
    return zero_counts


def _copy_tokenizer(model: Any, stage: Path) -> None:
    """Add the tokenizer and processor that the model came with to a save's temporary folder.

    Files that are already in the destination stay, because the user may have changed them.
    """
    destination, revision = stage.parent, getattr(model.config, "_commit_hash", None)
    if not model.name_or_path or any(destination.glob("tokenizer*")):
        return
    try:
        source = hub.tokenizer_folder(model.name_or_path, revision)
    except (OSError, ValueError):
        warnings.warn(
            f"{model.name_or_path} cannot be reached, so its tokenizer is not saved. "
            "Call the tokenizer's save_pretrained.",
            stacklevel=2,
        )
        return
    absent = [glob for glob in TOKENIZER_FILES if not any(destination.glob(glob))]
    copy_side_files(source, stage, absent)


def _save_sentence_modules(model: nn.Module, folder: Path, stage: Path) -> None:
    """Save the modules, such as 2_Dense, that sentence-transformers reads from subfolders.

    Only modules with parameters are saved, and only if `folder` already has their subfolder. They
    are saved dense, because sentence-transformers reads them without asp.
    """
    module: Any
    for position, module in enumerate(model.children() if (folder / MODULES).is_file() else ()):
        name = f"{position}_{type(module).__name__}"
        if (folder / name).is_dir() and list(module.parameters()):
            (stage / name).mkdir()
            unpack(copy.deepcopy(module)).save(str(stage / name))
