"""Writes an exported model to a file, which `asp.runtime.archive` reads.

The file is a zip archive in the layout of torch's `.pt2` package. It holds the code and weights
that AOTInductor produced, any *side files* such as the tokenizer's, and the *manifest*. That JSON
file says which machines can run the code and how to call the model.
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
    MANIFEST,
    SIDE_FILES_FOLDER,
    describe_machine,
    refuse_folder,
)

# torch's own loader recognizes a `.pt2` package by these files.
_PACKAGE_FILES = {"model/archive_format": "pt2", "model/archive_version": "0", "model/version": "1"}


def writable_folder(path: Path) -> Path:
    """Create and return the folder that `path` will be in. Raises if that is not writable."""
    refuse_folder(path)  # Raises if `path` itself is a folder.
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder):  # Creating a temporary subfolder tests for write access.
        return folder


def write(
    path: Path, code: Sequence[Path], manifest: Mapping[str, Any], side_files: Mapping[str, bytes]
) -> None:
    """Write AOTInductor's `code` files, the manifest and the side files to `path`, atomically.

    `manifest` says how to call the model. This adds the entries that describe the machine.
    """
    with (
        reporting_full_disk(f"writing {path}"),
        replacing(path) as draft,  # A temporary file, which is renamed to `path` on success.
        zipfile.ZipFile(draft, "w") as archive,
    ):
        for name, text in _PACKAGE_FILES.items():
            archive.writestr(name, text)
        for file in code:
            archive.write(file, CODE_FOLDER + file.name)
        for name, content in side_files.items():
            archive.writestr(SIDE_FILES_FOLDER + name, content, zipfile.ZIP_DEFLATED)
        # The manifest comes last, so an archive that lists it lists every other member too.
        text = json.dumps({**describe_machine(), **manifest})
        archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED)
