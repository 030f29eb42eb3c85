"""transformers' Auto classes, for dense and compressed checkpoints alike."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import Any

import torch
import transformers

from asp._compat.transformers import from_config
from asp.checkpoint import config as configs
from asp.checkpoint.files import entry_file, entry_of, read_json, retry_if_replaced
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import DENSE, FOREIGN, Checkpoint
from asp.checkpoint.side_files import has_byte_order_mark
from asp.hf import hub, loading
from asp.hf.saving import attach_save_methods

_FOR_THE_MODEL = ("dtype", "torch_dtype", "quantization_config", "generation_config")


class SparseAutoModel:
    """Loads whichever architecture the checkpoint's config names."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *model_args: Any,
        packed: bool = False,
        with_mask: bool = True,
        **options: Any,
    ) -> Any:
        """A model of transformers' own class, with `save_compressed` and `sparsity_config`.

        Args:
            pretrained_model_name_or_path: A hub name or a folder, dense or compressed.
            packed: `asp.pack` each weight as it arrives, for inference in less memory.
            with_mask: Restore the masks, so that a decorated optimizer keeps the zeros.
            **options: As for transformers' `from_pretrained`. The dtype defaults to the stored one.
        """
        name = os.fspath(pretrained_model_name_or_path)
        hub_options = {key: options.pop(key) for key in hub.OPTIONS if key in options}
        wants_info = options.pop("output_loading_info", False)
        checkpoint, stored_format = _open(name, options.get("variant"), hub_options)
        with hub.side_files(name, hub_options.get("subfolder") or "") as readable:
            if checkpoint is None:
                loader = cls._dense_loader(readable, hub_options, options)
                if readable != name:  # hand it the configs, which it could not read itself
                    config, options = _config(readable, hub_options, options)
                    generation = _generation_config(readable, hub_options)
                    generation = generation or transformers.GenerationConfig.from_model_config(
                        config
                    )
                    options = {"generation_config": generation, **options, "config": config}
                model, info = loader.from_pretrained(
                    name, *model_args, output_loading_info=True, **hub_options, **options
                )
                loading.restore(model, None, packed, with_mask)
            else:
                skeleton, options = cls._skeleton(readable, hub_options, options)
                if {options.get("dtype"), options.get("torch_dtype")} <= {None, "auto"}:
                    options["dtype"] = loading.stored_dtype(checkpoint)
                model, info = loading.from_checkpoint(
                    skeleton, checkpoint, model_args, options, packed, with_mask
                )
                if model.can_generate() and options.get("generation_config") is None:
                    stored = _generation_config(readable, hub_options)
                    model.generation_config = stored or model.generation_config
        model.name_or_path = model.config.name_or_path = name
        attach_save_methods(model, stored_format)
        return (model, info) if wants_info else model

    @classmethod
    def _loader(cls, config: Any) -> Any:
        """An Auto class or a model's own."""
        for architecture in config.architectures or ():
            for auto, code in getattr(config, "auto_map", {}).items():
                if str(code).rpartition(".")[2] == architecture and hasattr(transformers, auto):
                    return getattr(transformers, auto)
            own = getattr(transformers, architecture, None)
            if isinstance(own, type) and issubclass(own, transformers.PreTrainedModel):
                return own
        return transformers.AutoModel

    @classmethod
    def _dense_loader(cls, name: str, hub_options: dict[str, Any], options: dict[str, Any]) -> Any:
        return cls._loader(_config(name, hub_options, options)[0])

    @classmethod
    def _skeleton(
        cls, name: str, hub_options: dict[str, Any], options: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The model on the meta device, and the options that its config did not take."""
        config, unused = _config(name, hub_options, options)
        loader = cls._loader(config)
        with torch.device("meta"):
            if issubclass(loader, transformers.PreTrainedModel):
                return from_config(loader, config), unused
            return loader.from_config(config, **_trust(options)), unused


class SparseAutoModelForCausalLM(SparseAutoModel):
    """As `transformers.AutoModelForCausalLM`."""

    @classmethod
    def _loader(cls, config: Any) -> Any:
        return transformers.AutoModelForCausalLM

    @classmethod
    def _dense_loader(cls, name: str, hub_options: dict[str, Any], options: dict[str, Any]) -> Any:
        return transformers.AutoModelForCausalLM  # needs no config, which an adapter's folder lacks


class SparseAutoTokenizer:
    """As `transformers.AutoTokenizer`, and it also opens JSON files that were saved with a BOM."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *inputs: Any, **options: Any
    ) -> Any:
        name = os.fspath(pretrained_model_name_or_path)
        with hub.side_files(name, options.get("subfolder") or "") as readable:
            tokenizer = transformers.AutoTokenizer.from_pretrained(readable, *inputs, **options)
        tokenizer.name_or_path = name
        return tokenizer


def _open(
    name: str, variant: str | None, hub_options: dict[str, Any]
) -> tuple[Checkpoint | None, str | None]:
    """The checkpoint and its format's name; None for one that transformers can load itself."""
    config_file = hub.fetch(name, CONFIG, hub_options)
    if config_file is None:
        return None, None
    config = read_json(config_file)
    stated = configs.stated_format(config)
    if stated is not None:
        hub.fetch_weights(name, variant, hub_options)
    elif config.get("quantization_config") or not os.path.isdir(name):
        return None, None
    folder = config_file.parent

    def read() -> Checkpoint | None:
        is_plain = not configs.is_compressed(config)
        entry = entry_file(folder, variant) if is_plain else entry_of(folder, variant)
        return None if entry is None else Checkpoint(folder, entry)

    if (checkpoint := retry_if_replaced(folder, read)) is None:
        return None, None
    if checkpoint.format == DENSE:
        is_marked = has_byte_order_mark(entry_of(folder, variant))
        recorded = None if configs.is_compressed(config) else stated
        return None if stated is None and not is_marked else checkpoint, recorded
    return checkpoint, stated if checkpoint.format == FOREIGN and stated else checkpoint.format


def _config(
    name: str, hub_options: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config, with no word of compression, and the options that are not for it."""
    unused = dict(options)
    config = unused.pop("config", None) or name
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        held = {key: unused.pop(key) for key in _FOR_THE_MODEL if key in unused}
        config, unused = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **hub_options, **unused
        )
        unused.update(held)
    fields = {key: vars(config).pop(key) for key in configs.KEYS if key in vars(config)}
    vars(config).update(configs.without_compression(fields))
    unused.pop("name_or_path", None)
    return config, unused


def _trust(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("trust_remote_code",) if key in options}


def _generation_config(name: str, hub_options: dict[str, Any]) -> Any:
    """None without the file: the model's config then gives the defaults."""
    with contextlib.suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(name, **hub_options)
    return None
