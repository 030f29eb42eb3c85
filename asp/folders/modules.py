"""Save any `nn.Module` under its own keys."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from asp.checkpoint import saving


def save_module(
    model: nn.Module,
    folder: Path,
    shard_bytes: int,
    config: dict[str, Any],
    add_files: Callable[[Path], None] = lambda stage: None,
) -> None:
    saving.save_module(saving.Snapshot(model), folder, shard_bytes, config, add_files)
