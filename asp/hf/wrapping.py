"""Save a model that wraps a transformers model into a folder that its own library wrote.

That library reads the folder's weights as the inner model's, and under other keys it would keep
its random ones.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from torch import nn

from asp.checkpoint import config as configs
from asp.checkpoint.files import read_json, write_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.saving import Snapshot
from asp.checkpoint.side_files import MODULES
from asp.checkpoint.staging import staged
from asp.checkpoint.writer import Writer
from asp.checkpoint.zero_counts import ZeroCounts
from asp.inference.pack import unpack
from asp.layers import exclusions


def save(model: nn.Module, inner_name: str, folder: Path, shard_bytes: int) -> None:
    snapshot, config = Snapshot(model), read_json(folder / CONFIG)
    configs.require_unquantized(config)
    names = {name.removeprefix(f"{inner_name}."): name for name in snapshot.state}
    if len(names) < len(snapshot.state):
        raise ValueError(
            f"{type(model).__name__} has keys that {inner_name!r} has too, so {folder} cannot "
            "serve both. Save into an empty folder."
        )

    config.pop(exclusions.CONFIG_KEY, None)
    config |= exclusions.config_entry(
        {
            key: snapshot.exclusions[name]
            for key, name in names.items()
            if name in snapshot.exclusions
        }
    )

    def write() -> None:
        with staged(folder) as stage:
            writer, zero_counts = Writer(stage, shard_bytes, compresses=True), ZeroCounts()
            snapshot.write(
                {k: snapshot.state[name] for k, name in names.items()}, writer, zero_counts
            )
            writer.notes.names = {key: name for key, name in names.items() if key != name}
            writer.notes.exclusions = snapshot.exclusions
            writer.finish()
            write_json(stage / CONFIG, configs.describing(config, zero_counts, writer.needs_asp))
            if (folder / MODULES).is_file():
                _save_later_modules(model, folder, stage)

    snapshot.save(write)


def _save_later_modules(model: nn.Module, folder: Path, stage: Path) -> None:
    """sentence-transformers reads each from a subfolder of its own."""
    module: Any
    for at, module in enumerate(model.children()):
        own = folder / f"{at}_{type(module).__name__}"
        if own.is_dir() and any(True for _ in module.parameters()):
            (stage / own.name).mkdir()
            unpack(copy.deepcopy(module)).save(str(stage / own.name))
