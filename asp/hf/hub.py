"""Downloads the files of a model on the Hugging Face hub, and no more of them than asp needs.

A diffusers pipeline or a sentence-transformers model has *components*: models in subfolders, each
with its own config. Such a repository is recognized by the file that lists them, which is
`PIPELINE` (model_index.json) or `MODULES` (modules.json).
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from asp._compat.transformers import fetch_file
from asp.checkpoint.files import entry_file, read_optional_json, weight_map, with_variant
from asp.checkpoint.metadata import CONFIG, INDEX_END, STEM, WEIGHTS_END
from asp.folders import side_files
from asp.folders.libraries import weights_stem
from asp.folders.side_files import ADAPTER_CONFIG, MODULE_FOLDERS, MODULES, PIPELINE

# The options of `from_pretrained` that say where its files come from.
OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
# `download` first fetches all files but these and the weights in formats other than safetensors.
_LARGE_FILES = ("*.safetensors", "onnx/*", "openvino/*", "coreml/*", "runs/*")
# Offline, a cached copy must have each of these files that the repository has. Without one, the
# model would silently open as a different kind of model or with different settings.
# `MODULE_FOLDERS` is a glob for the subfolders of sentence-transformers, such as 1_Pooling.
_ESSENTIAL_FILES = (
    *(CONFIG, "generation_config.json", ADAPTER_CONFIG, PIPELINE),
    *(MODULES, f"{MODULE_FOLDERS}/{CONFIG}"),
)


def download(name: str, *, with_pickles: bool = False, revision: str | None = None) -> Path:
    """Download a model's small files and one copy of its weights, and return its cached folder.

    Many repositories hold the same weights several times: as safetensors, as pickles, in float16
    and for other runtimes. So the small files come first, and their configs and indexes then name
    the weight files.

    Args:
        name: The model's name on the hub, or a local folder, which is returned as it is.
        with_pickles: Download pickled weights if there are no safetensors. Components in subfolders
            fall back to pickles even if this is False.
        revision: A branch, tag or commit.
    """
    if os.path.isdir(name):
        return Path(name)
    root = _snapshot(name, revision, ignore_patterns=[*side_files.OTHER_WEIGHTS, *_LARGE_FILES])
    # The files still to fetch. A PEFT adapter, such as LoRA, has its own config and weight files.
    remaining = list(side_files.ADAPTER_FILES) if (root / ADAPTER_CONFIG).is_file() else []
    has_components = (root / PIPELINE).is_file() or (root / MODULES).is_file()
    for subfolder in ("", *(f.parent.name for f in root.glob(f"*/{CONFIG}") if has_components)):
        folder = root / subfolder
        # The stem starts the weight files' names: `STEM` ("model"), or diffusers' own.
        stem = weights_stem(read_optional_json(folder / CONFIG))
        # None asks for the main weights, and not for a variant such as "fp16".
        fetch_weights(name, None, {"revision": revision, "subfolder": subfolder}, stem)
        # `entry_file` returns None if the folder has neither a safetensors file nor an index.
        if (with_pickles or subfolder) and not entry_file(folder) and (folder / CONFIG).is_file():
            pickle = "pytorch_model" if stem == STEM else stem
            # The hub's client complains if no pattern matches, as for a pooling module, which has
            # no weights. So the config, which always exists, is listed too.
            wanted = (f"{pickle}.bin", f"{pickle}-?????-of-?????.bin", CONFIG)
            remaining += [Path(subfolder, file).as_posix() for file in wanted]
    if remaining:
        _snapshot(name, revision, allow_patterns=remaining)
    return root


def fetch_weights(
    name: str, variant: str | None, options: dict[str, Any], stem: str = STEM
) -> None:
    """Download a hub model's safetensors, if it has any, into the cached folder of its config.

    The files are named `<stem>[.<variant>].safetensors`, where a variant is a label such as "fp16",
    or are listed in the index of that stem and variant. `options` holds any of the `OPTIONS` above.
    """
    # `fetch_file` downloads one file and returns its path, or None if the repository lacks it.
    only_shard, index_file = (with_variant(stem + end, variant) for end in (WEIGHTS_END, INDEX_END))
    if not os.path.isdir(name) and fetch_file(name, only_shard, options) is None:
        index = fetch_file(name, index_file, options)
        for shard in sorted(set(weight_map(index).values())) if index else ():
            fetch_file(name, shard, options)


def tokenizer_folder(name: str, revision: str | None) -> Path:
    """Return a local folder with the model's tokenizer and processor files, if it has any."""
    if os.path.isdir(name):
        return Path(name)
    return _snapshot(name, revision, allow_patterns=[*side_files.TOKENIZER_FILES])


def _snapshot(name: str, revision: str | None, **patterns: Any) -> Path:
    """Download the files that match `patterns`, and return the repository's cached folder.

    Offline, an incomplete cached copy is accepted if it has the `_ESSENTIAL_FILES`. transformers
    caches only the files that it reads, so the model card, for example, is often missing from the
    cache.
    """
    try:
        return Path(snapshot_download(name, revision=revision, **patterns))
    except LocalEntryNotFoundError as error:
        if not hasattr(error, "snapshot_path"):  # Only the error for an incomplete copy has it.
            raise
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*_ESSENTIAL_FILES]))
