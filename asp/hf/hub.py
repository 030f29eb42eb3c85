"""From a hub name or a folder to local files."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from asp._compat.transformers import cached_file_or_none
from asp.checkpoint.config import stem_for
from asp.checkpoint.files import entry_file, read_json, weight_map, with_variant
from asp.checkpoint.metadata import CONFIG, INDEX_END, STEM, WEIGHTS_END
from asp.checkpoint.side_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    MODULES,
    OTHER_WEIGHTS,
    PIPELINE,
    TOKENIZER_FILES,
    copy_side_files,
    has_byte_order_mark,
)

OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
# If the repository has one of these, the model would open as something else without it.
_ESSENTIAL_FILES = (
    *(CONFIG, "generation_config.json", ADAPTER_CONFIG, PIPELINE),
    *(MODULES, f"[0-9]*_*/{CONFIG}"),
)


def fetch(name: str, file: str, options: dict[str, Any]) -> Path | None:
    path = cached_file_or_none(name, file, options)
    return None if path is None else Path(path)


def fetch_weights(
    name: str, variant: str | None, options: dict[str, Any], stem: str = STEM
) -> None:
    """Bring a hub model's safetensors into the cache, beside its config."""
    only, listing = (with_variant(stem + end, variant) for end in (WEIGHTS_END, INDEX_END))
    if not os.path.isdir(name) and fetch(name, only, options) is None:
        index = fetch(name, listing, options)
        for shard in () if index is None else sorted(set(weight_map(index).values())):
            fetch(name, shard, options)


def download(name: str, *, with_pickles: bool = False, revision: str | None = None) -> Path:
    """A hub model's safetensors and companion files, and those of its components.

    `with_pickles` takes pickled weights where there are no safetensors; a component's always come.
    """
    unwanted = [*OTHER_WEIGHTS, "*.safetensors", "onnx/*", "openvino/*", "coreml/*", "runs/*"]
    folder = _snapshot(name, revision, ignore_patterns=unwanted)
    if (folder / ADAPTER_CONFIG).is_file():
        _snapshot(name, revision, allow_patterns=[*ADAPTER_FILES])
    is_split = (folder / PIPELINE).is_file() or (folder / MODULES).is_file()
    for each in (folder, *(file.parent for file in folder.glob(f"*/{CONFIG}") if is_split)):
        options = {"revision": revision, "subfolder": "" if each == folder else each.name}
        has_config = (each / CONFIG).is_file()
        stem = stem_for(read_json(each / CONFIG)) if has_config else STEM
        fetch_weights(name, None, options, stem)
        if (with_pickles or each != folder) and entry_file(each) is None and has_config:
            start = each.relative_to(folder) / ("pytorch_model" if stem == STEM else stem)
            pickles = [start.as_posix() + end for end in (".bin", "-?????-of-?????.bin")]
            # The client complains if nothing matches, and a pooling module has no weights.
            _snapshot(name, revision, allow_patterns=[*pickles, start.with_name(CONFIG).as_posix()])
    return folder


def _snapshot(name: str, revision: str | None, **patterns: Any) -> Path:
    """Download the matching files. Offline, accept a cached copy that lacks only inessential ones.

    transformers caches only the files that it reads, so a model card, for one, is often missing.
    """
    try:
        return Path(snapshot_download(name, revision=revision, **patterns))
    except LocalEntryNotFoundError as error:
        if not hasattr(error, "snapshot_path"):  # Only the error for an incomplete copy has it.
            raise
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*_ESSENTIAL_FILES]))


def tokenizer_folder(name: str, revision: str | None) -> Path:
    """Where a model's tokenizer and processor lie, if it has any."""
    if os.path.isdir(name):
        return Path(name)
    return _snapshot(name, revision, allow_patterns=[*TOKENIZER_FILES])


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
