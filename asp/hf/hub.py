"""From a hub name or a folder to local files."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from asp._compat.transformers import cached_file_or_none
from asp.checkpoint.files import weight_map, with_variant
from asp.checkpoint.format import INDEX, WEIGHTS
from asp.checkpoint.side_files import OTHER_WEIGHTS, copy_side_files, has_byte_order_mark

OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)


def fetch(name: str, file: str, options: dict[str, Any]) -> Path | None:
    path = cached_file_or_none(name, file, options)
    return None if path is None else Path(path)


def fetch_weights(name: str, variant: str | None, options: dict[str, Any]) -> None:
    """Bring a hub model's safetensors into the cache, beside its config."""
    if not os.path.isdir(name) and fetch(name, with_variant(WEIGHTS, variant), options) is None:
        index = fetch(name, with_variant(INDEX, variant), options)
        for shard in () if index is None else sorted(set(weight_map(index).values())):
            fetch(name, shard, options)


def download(name: str) -> Path:
    """A hub model's safetensors and companion files."""
    unwanted = [*OTHER_WEIGHTS, "*.safetensors", "onnx/*", "openvino/*", "coreml/*", "runs/*"]
    folder = Path(snapshot_download(name, ignore_patterns=unwanted))
    fetch_weights(name, None, {})
    return folder


@contextlib.contextmanager
def side_files(name: str, subfolder: str) -> Iterator[str]:
    """`name`, or a copy of its small files without the BOMs that transformers refuses in JSON."""
    folder = Path(name, subfolder)
    if not any(map(has_byte_order_mark, folder.glob("*.json"))):
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy_side_files(folder, Path(scratch, "model", subfolder))
        yield str(Path(scratch, "model"))
