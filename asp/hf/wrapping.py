"""Saves a wrapper of a transformers model, such as a `SentenceTransformer`, into its own folder.

The wrapper's library reads the weights in that folder as those of the inner model. So they must be
stored under the inner model's keys, or the library would silently keep random weights.
"""

from __future__ import annotations

import copy
import functools
from pathlib import Path
from typing import Any

from torch import nn

from asp.folders.modules import save_module
from asp.folders.side_files import MODULES
from asp.inference.pack import unpack
from asp.layers import exclusions


def save_wrapper(
    model: nn.Module, inner_name: str, folder: Path, shard_bytes: int, config: dict[str, Any]
) -> None:
    """Save `model`, whose submodule `inner_name` is described by the folder's `config`."""
    prefix, reasons = f"{inner_name}.", exclusions.exclusions_by_name(model)
    config.pop(exclusions.CONFIG_KEY, None)
    config |= exclusions.config_entry({k.removeprefix(prefix): v for k, v in reasons.items()})
    add_files = functools.partial(_save_sentence_modules, model, folder)
    save_module(model, folder, shard_bytes, config, add_files, strip_prefix=prefix)


def _save_sentence_modules(model: nn.Module, folder: Path, stage: Path) -> None:
    """Save the modules, such as 2_Dense, that sentence-transformers reads from subfolders."""
    module: Any
    for position, module in enumerate(model.children() if (folder / MODULES).is_file() else ()):
        name = f"{position}_{type(module).__name__}"
        if (folder / name).is_dir() and list(module.parameters()):
            (stage / name).mkdir()
            unpack(copy.deepcopy(module)).save(str(stage / name))
