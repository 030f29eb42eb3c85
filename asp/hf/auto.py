"""Replacements for transformers' Auto classes, which open dense and compressed checkpoints.

A *compressed* checkpoint stores only the entries that pruning kept, or quantized weights. asp's
reader (`Checkpoint`) opens those that asp wrote, and those of SparseML and compressed-tensors,
whose format, "sparse-bitmask", is the constant `FOREIGN`. transformers itself loads ordinary,
`DENSE` checkpoints.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from asp._compat.transformers import fetch_file, from_config
from asp._scratch import scratch_folder
from asp.checkpoint import config as configs
from asp.checkpoint.files import entry_file, read_json, require_entry_file, retry_if_replaced
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import DENSE, FOREIGN, Checkpoint
from asp.folders.side_files import copy_side_files, has_byte_order_mark
from asp.hf import hub, loading
from asp.hf.saving import attach_save_methods

# `AutoConfig` would consume these options, but they are meant for the model's `from_pretrained`.
_MODEL_OPTIONS = ("dtype", "torch_dtype", "quantization_config", "generation_config")


class SparseAutoModel:
    """Loads whichever architecture the checkpoint's config names."""

    _AUTO_CLASS = ""  # A subclass names the Auto class of transformers that it replaces.

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *model_args: Any,
        packed: bool = False,
        with_mask: bool = True,
        **options: Any,
    ) -> Any:
        """Load a model of transformers' own class, and add `save_compressed` and `sparsity_config`.

        The model's `save_compressed` method writes a compressed checkpoint. Its `sparsity_config`
        describes the sparsity and the storage format, and is None for an ordinary checkpoint.

        Args:
            pretrained_model_name_or_path: A hub name or a folder, dense or compressed.
            packed: Apply `asp.pack` to each weight as it is loaded. That keeps sparse weights in a
                compact form, for inference in less memory.
            with_mask: Restore the masks, which record the pruned entries, so that training keeps
                those entries at zero.
            **options: As for transformers' `from_pretrained`. The dtype defaults to the stored one.
        """
        name = os.fspath(pretrained_model_name_or_path)
        hub_options = {key: options.pop(key) for key in hub.OPTIONS if key in options}
        wants_info = options.pop("output_loading_info", False)
        checkpoint, stored_format = _open_checkpoint(name, options.get("variant"), hub_options)
        loader = getattr(transformers, cls._AUTO_CLASS) if cls._AUTO_CLASS else None
        # `readable` is `name`, or a temporary copy of its small files that transformers can parse.
        with _without_byte_order_marks(name, hub_options.get("subfolder") or "") as readable:
            if checkpoint is None:  # transformers can load the weights itself.
                # An Auto class must not read a config here, because a PEFT adapter's folder has
                # none. So the config is read only if no Auto class was given.
                loader = loader or _class_named_in(_read_config(readable, hub_options, options)[0])
                if readable != name:  # The original configs do not parse, so pass in the copies.
                    config, options = _read_config(readable, hub_options, options)
                    stored = _read_generation_config(readable, hub_options)
                    generation = stored or transformers.GenerationConfig.from_model_config(config)
                    options = {"generation_config": generation, **options, "config": config}
                model, info = loader.from_pretrained(
                    name, *model_args, output_loading_info=True, **hub_options, **options
                )
                # With None as the checkpoint, masks are inferred from the weights' zeros.
                loading.restore_state(model, None, packed, with_mask)
            else:
                skeleton, options = _build_on_meta(loader, readable, hub_options, options)
                model, info = loading.from_checkpoint(
                    skeleton, checkpoint, model_args, options, packed, with_mask
                )
                if model.can_generate() and options.get("generation_config") is None:
                    stored = _read_generation_config(readable, hub_options)
                    model.generation_config = stored or model.generation_config
        model.name_or_path = model.config.name_or_path = name
        attach_save_methods(model, stored_format)
        return (model, info) if wants_info else model


class SparseAutoModelForCausalLM(SparseAutoModel):
    """Works like `transformers.AutoModelForCausalLM`, and also opens compressed checkpoints."""

    _AUTO_CLASS = "AutoModelForCausalLM"


class SparseAutoTokenizer:
    """Works like `transformers.AutoTokenizer`, and also opens JSON files with a byte order mark."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *inputs: Any, **options: Any
    ) -> Any:
        name = os.fspath(pretrained_model_name_or_path)
        with _without_byte_order_marks(name, options.get("subfolder") or "") as readable:
            tokenizer = transformers.AutoTokenizer.from_pretrained(readable, *inputs, **options)
        tokenizer.name_or_path = name
        return tokenizer


def _open_checkpoint(
    name: str, variant: str | None, hub_options: dict[str, Any]
) -> tuple[Checkpoint | None, str | None]:
    """Open the model's weights with asp's reader, unless transformers can load them itself.

    Returns:
        The open checkpoint, or None if transformers should load the weights. The second item is
        the storage format to report in `model.sparsity_config`, or None if there is none.
    """
    if (config_file := fetch_file(name, CONFIG, hub_options)) is None:  # There is no config.json.
        return None, None
    config, folder = read_json(config_file), config_file.parent
    # `stated` is the format that config.json names for pruned weights, if it names one.
    if (stated := configs.stated_format(config)) is not None:
        hub.fetch_weights(name, variant, hub_options)
    elif config.get("quantization_config") or not os.path.isdir(name):
        return None, None

    # A local folder is opened even if its config mentions no compression, because its weights may
    # be compressed anyway. The *entry file* is the only safetensors file, or the shards' index.
    def read() -> Checkpoint | None:
        find_entry = require_entry_file if configs.is_compressed(config) else entry_file
        return Checkpoint(folder, entry) if (entry := find_entry(folder, variant)) else None

    # Read again if another process saved over the checkpoint meanwhile.
    if (checkpoint := retry_if_replaced(folder, read)) is None:
        return None, None
    if checkpoint.format != DENSE:
        return checkpoint, stated if checkpoint.format == FOREIGN and stated else checkpoint.format
    # The weights are dense. asp still reads them itself if the config has a sparsity entry, or if
    # the index has a byte order mark, which transformers refuses.
    if stated is None and not has_byte_order_mark(require_entry_file(folder, variant)):
        return None, None
    return checkpoint, None if configs.is_compressed(config) else stated


@contextlib.contextmanager
def _without_byte_order_marks(name: str, subfolder: str) -> Iterator[str]:
    """Yield a name or a path from which transformers can read the model's configs and tokenizer.

    transformers refuses JSON with a byte order mark, which Windows editors add. If a file has one,
    this yields a temporary, re-encoded copy of the folder without its weights.
    """
    folder = Path(name, subfolder)
    if not any(map(has_byte_order_mark, folder.glob("*.json"))):
        yield name
        return
    with scratch_folder() as scratch:
        (scratch / "model" / subfolder).mkdir(parents=True)
        copy_side_files(folder, scratch / "model" / subfolder)
        yield str(scratch / "model")


def _class_named_in(config: Any) -> Any:
    """Return the config's model class, or the Auto class that loads its custom code."""
    for architecture in config.architectures or ():
        for auto_class, code in getattr(config, "auto_map", {}).items():
            if str(code).rpartition(".")[2] == architecture and hasattr(transformers, auto_class):
                return getattr(transformers, auto_class)
        model_class = getattr(transformers, architecture, None)
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    return transformers.AutoModel


def _build_on_meta(
    loader: Any, name: str, hub_options: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the model on the meta device, and the options that its config did not consume.

    `loader` is an Auto class of transformers, or None for the class that the config names.
    """
    config, unused = _read_config(name, hub_options, options)
    loader = loader or _class_named_in(config)
    with torch.device("meta"):
        if issubclass(loader, transformers.PreTrainedModel):
            return from_config(loader, config), unused
        trust = options.get("trust_remote_code")
        return loader.from_config(config, trust_remote_code=trust), unused


def _read_config(
    name: str, hub_options: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the config without its compression entries, and the options that it did not use."""
    unused = dict(options)
    config = unused.pop("config", None) or name
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        model_options = {key: unused.pop(key) for key in _MODEL_OPTIONS if key in unused}
        config, unused = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **hub_options, **unused
        )
        unused.update(model_options)
    # Remove the entries about sparsity, and put back any about another library's quantization.
    fields = {key: vars(config).pop(key) for key in configs.COMPRESSION_KEYS if key in vars(config)}
    vars(config).update(configs.without_compression(fields))
    unused.pop("name_or_path", None)
    return config, unused


def _read_generation_config(name: str, hub_options: dict[str, Any]) -> Any:
    """Return the saved generation settings, or None if there is no generation_config.json."""
    with contextlib.suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(name, **hub_options)
    return None
