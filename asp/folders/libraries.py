"""Recognizes which library wrote a model's folder, and writes weights the way it expects them."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from asp._optional import require
from asp.checkpoint.files import read_json
from asp.checkpoint.metadata import CONFIG, DIFFUSERS_STEM, STEM
from asp.checkpoint.writer import Writer, writing
from asp.folders.side_files import MODULES, PIPELINE

TRANSFORMERS, TIMM, DIFFUSERS = "transformers", "timm", "diffusers"
SENTENCE_TRANSFORMERS = "sentence_transformers"
_NO_KNOWN_MODEL = (
    "no model of transformers, timm, sentence-transformers or diffusers. For any other model, "
    "build it in Python and call asp.prune_model."
)


def library_of(folder: Path) -> str:
    """Return the import name of the library that wrote the folder, or raise if it is unknown."""
    # These are model_index.json and modules.json. Each is written by only one library.
    if (folder / PIPELINE).is_file():
        return DIFFUSERS
    if (folder / MODULES).is_file():
        return SENTENCE_TRANSFORMERS
    if not (folder / CONFIG).is_file():  # This is config.json.
        raise FileNotFoundError(f"{folder} has no {CONFIG}, so it holds {_NO_KNOWN_MODEL}")
    if (library := library_of_config(read_json(folder / CONFIG))) is None:
        raise ValueError(f"the {CONFIG} in {folder} describes {_NO_KNOWN_MODEL}")
    return library


def library_of_config(config: dict[str, Any]) -> str | None:
    """Return the library that wrote this content of a config.json, or None if it is unknown."""
    if "_class_name" in config and "_diffusers_version" in config:
        return DIFFUSERS
    if "model_type" in config:
        return TRANSFORMERS
    return TIMM if "architecture" in config else None


def import_library(library: str) -> Any:
    """Import the library, or raise an error that says how to install it."""
    return require(library, f"a {library} model")


def weights_stem(config: dict[str, Any]) -> str:
    """Return how weight files' names start: "diffusion_pytorch_model" (diffusers) or "model"."""
    return DIFFUSERS_STEM if library_of_config(config) == DIFFUSERS else STEM


def writing_for_library(
    folder: Path, config: dict[str, Any], shard_bytes: int, *, compress: bool = True
) -> AbstractContextManager[Writer]:
    """Start an atomic save whose files are named and sharded as the config's library expects.

    The result yields a `Writer` to add tensors to. `shard_bytes` is the size limit of one
    safetensors file. `compress` stores sparse weights without their zeros, in a form that needs asp
    to load. With `compress=False`, the library can read the files by itself.
    """
    if library_of_config(config) == TIMM:
        shard_bytes = sys.maxsize  # timm reads only a single file.
    return writing(folder, config, shard_bytes, weights_stem(config), compress=compress)
