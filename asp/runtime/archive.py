"""Reads an exported file. `asp.exporting.archive` writes it.

An export is a zip archive in the layout of torch's `.pt2` package. It holds the model as a shared
library, its weights, and a *manifest*. That JSON file describes the model's inputs and outputs, and
the machine that the code was compiled for. An export may also hold the model's *side files*, such
as its config and its tokenizer, under the names that they have in a Hugging Face model's folder.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from asp import _native
from asp._compat.ahead_of_time import CompiledModel, open_library
from asp._scratch import reporting_full_disk, scratch_folder

CODE_FOLDER, MANIFEST = "model/data/aotinductor/model/", "model/extra/asp.json"
# These are not in "extra/", because torch's own loader expects every file there to be text.
SIDE_FILES_FOLDER = "model/side_files/"
_FORMAT_VERSION = 3
# The entries of `describe_machine` that must match exactly, with their names in an error message.
_MUST_MATCH = {
    "version": "export format",
    "kernel_interface": "asp's kernel interface",
    "torch": "torch",
    "platform": "the platform",
}
# Checks of the inputs are compiled into the model. This matches the message of one that has failed.
# Its last group states the requirement that the input breaks.
_WRONG_INPUT = re.compile(r"wrong (dtype|shape|layout) for input (\d+): (.*)")


class LoadedExport(NamedTuple):
    """An exported file whose code and weights are in memory."""

    manifest: dict[str, Any]
    side_files: dict[str, bytes]  # By their relative paths.
    run: CompiledModel  # Takes the model's inputs as a flat list of tensors, and returns a list.


def files_in(folder: Path) -> dict[str, bytes]:
    """Return the content of every file under `folder`, by its relative path."""
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@contextlib.contextmanager
def as_folder(side_files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a temporary folder that holds the side files, for a library to load them from."""
    with scratch_folder() as folder:
        for name, content in side_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        yield folder


def refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but an export is a single file.")


def is_export(path: Path) -> bool:
    """Return whether any version of `asp.export` wrote this file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def names_export(name: str | os.PathLike[str]) -> bool:
    """Return whether a model's name stands for an export, which may be missing or damaged."""
    path = Path(name)
    return not path.is_dir() and (path.suffix.lower() == ".pt2" or is_export(path))


def read(path: Path) -> LoadedExport:
    """Load an export. Its code runs only if the file is intact and suits this machine."""
    _native.require("load an export")  # Raises if asp's C++ extension is not available.
    refuse_folder(path)
    with (
        path.open("rb") as file,
        reporting_full_disk(f"unpacking {path} into the temporary folder, which TMPDIR chooses"),
        scratch_folder() as folder,
    ):
        try:
            problem = _extract(file, folder)
        except Exception as error:  # zipfile raises a dozen exception types for a broken file.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # The disk failed, and the file may be fine.
            problem = f"is cut short, damaged or not an export ({error})"
        if problem:
            raise ValueError(f"{path} {problem}. Export the model again.")
        manifest = json.loads((folder / MANIFEST).read_bytes())
        for op in manifest["ops"]:  # These are other libraries' custom ops, as "namespace.name".
            namespace, name = op.split(".")
            if not hasattr(getattr(torch.ops, namespace), name):
                raise RuntimeError(f"the model calls the op {op}. Import its library first.")
        _native.share_symbols()  # The model calls C functions of asp's extension by name.
        (library,) = (folder / CODE_FOLDER).glob("*.so")
        # glibc keeps freed memory only up to twice the largest block that was ever freed. Freeing a
        # large one now stops it from returning the activations to the system after each layer.
        torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
        run = functools.partial(run_model, open_library(library))
        return LoadedExport(manifest, files_in(folder / SIDE_FILES_FOLDER), run)


def run_model(model: CompiledModel, inputs: list[Tensor]) -> list[Tensor]:
    """Call the compiled model, and raise the exception that suits the cause if it fails.

    AOTInductor raises RuntimeError for every failure, and torch 2.11 also drops the message. So
    asp's ops and input checks also store their message in asp's C++ extension, from where
    `take_failure` reads and clears it.
    """
    try:
        _native.extension.allow_releasing_gil(True)
        return model(inputs)
    except RuntimeError:
        if not (cause := _native.extension.take_failure()):
            raise
    finally:
        _native.extension.allow_releasing_gil(False)
    # An op's message starts with "index" if an index, such as a token id, was out of range.
    if not (wrong_input := _WRONG_INPUT.fullmatch(cause)):
        raise (IndexError if cause.startswith("index") else RuntimeError)(cause)
    fault, index, requirement = wrong_input.groups()
    if fault == "dtype":
        raise TypeError(f"{requirement}, got {inputs[int(index)].dtype}.")
    raise ValueError(f"{requirement}, got shape {list(inputs[int(index)].shape)}.")


def describe_machine() -> dict[str, Any]:
    """Return the manifest entries that say where code that is compiled here can run.

    Inductor may use any instruction that this CPU has, so the manifest lists all those instruction
    sets. The make of the CPU does not matter: the code runs on every CPU that has those
    instructions.
    """
    capabilities = torch.cpu.get_capabilities()
    return {
        "version": _FORMAT_VERSION,
        # The version of the calling convention between compiled models and asp's kernels.
        "kernel_interface": _native.extension.kernel_interface(),
        "torch": str(torch.__version__),
        "platform": f"{sys.platform} {capabilities['architecture']}",
        "instructions": sorted(name for name, value in capabilities.items() if value is True),
    }


def _extract(file: BinaryIO, folder: Path) -> str | None:
    """Unpack an export into `folder` and return None, or return why it cannot run on this machine.

    The reason is a clause that follows the file's name in an error message.
    """
    with zipfile.ZipFile(file) as archive:
        if MANIFEST not in archive.namelist():
            return "was not written by asp.export"
        manifest, here = json.loads(archive.read(MANIFEST)), describe_machine()
        for key, label in _MUST_MATCH.items():
            if manifest[key] != here[key]:
                return f"was made for {label} {manifest[key]}, but this machine has {here[key]}"
        if missing := ", ".join(sorted(set(manifest["instructions"]) - set(here["instructions"]))):
            return f"was made for an instruction set with {missing}, which this CPU lacks"
        archive.extractall(folder)  # This also verifies the checksum of each member.
    return None
