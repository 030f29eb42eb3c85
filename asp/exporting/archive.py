"""Writes an exported model to a file, which `asp.runtime.archive` reads.

The file is a zip archive in the layout of torch's `.pt2` package. It holds the code and weights
that AOTInductor produced, and *extras*, which are text files such as the tokenizer. One extra is
the *manifest*, a JSON file that says which machines can run the code and how to call the model.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asp._scratch import replacing, reporting_full_disk, scratch_folder
from asp.runtime.archive import (
    CODE_FOLDER,
    EXTRAS_FOLDER,
    MANIFEST,
    describe_machine,
    refuse_folder,
)
from asp.runtime.tokenizer import CHAT_FILE, TOKENIZER_FILE

# torch's own loader recognizes a `.pt2` package by these files.
_PACKAGE_FILES = {"model/archive_format": "pt2", "model/archive_version": "0", "model/version": "1"}


def writable_folder(path: Path) -> Path:
    """Create and return the folder that `path` will be in. Raises if that is not writable."""
    refuse_folder(path)  # Raises if `path` itself is a folder.
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder):  # Creating a temporary subfolder tests for write access.
        return folder


def tokenizer_files(tokenizer: Any) -> dict[str, str]:
    """Return the extras, as text by file name, that store a tokenizer and its chat template."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise TypeError(
            "tokenizer must be a transformers tokenizer that is backed by the tokenizers library "
            f"(a fast tokenizer), got a {type(tokenizer).__name__}."
        )
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    chat = {"template": template, "special_tokens": tokenizer.special_tokens_map}
    return {TOKENIZER_FILE: backend.to_str(), CHAT_FILE: json.dumps(chat)}


def write(
    path: Path, code: Sequence[Path], manifest: Mapping[str, Any], extras: Mapping[str, str]
) -> None:
    """Write AOTInductor's `code` files, the manifest and the `extras` to `path`, atomically.

    `manifest` says how to call the model. This adds the entries that describe the machine.
    """
    # The manifest comes last, so an archive that lists the manifest lists every other member too.
    extras = {**extras, MANIFEST: json.dumps({**describe_machine(), **manifest})}
    with (
        reporting_full_disk(f"writing {path}"),
        replacing(path) as draft,  # A temporary file, which is renamed to `path` on success.
        zipfile.ZipFile(draft, "w") as archive,
    ):
        for name, text in _PACKAGE_FILES.items():
            archive.writestr(name, text)
        for file in code:
            archive.write(file, CODE_FOLDER + file.name)
        for name, text in extras.items():
            archive.writestr(EXTRAS_FOLDER + name, text, zipfile.ZIP_DEFLATED)
