"""The exported file: torch's `.pt2` package, with asp's manifest and the tokenizer as extras."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from asp import _native
from asp._compat.ahead_of_time import Run, open_library
from asp._scratch import scratch_folder
from asp.runtime.disk_space import reporting_full_disk

_VERSION = 2
_CODE, _EXTRA = "model/data/aotinductor/model/", "model/extra/"
_MANIFEST = "asp.json"
_PACKAGE_FILES = {"model/archive_format": "pt2", "model/archive_version": "0", "model/version": "1"}
_AGAIN = "Export the model again."


class Contents(NamedTuple):
    manifest: dict[str, Any]
    extras: dict[str, str]
    run: Run


def refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder, such as a checkpoint, and an export is one file."
        )


def is_export(path: Path) -> bool:
    """Whether `asp.export` wrote this file, in any version."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _EXTRA + _MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def writable_folder(path: Path) -> Path:
    """Create the folder that `path` is written in, and raise if it cannot be written to."""
    refuse_folder(path)
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder):
        return folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only if the block succeeds."""
    with reporting_full_disk(f"writing {path}"), scratch_folder(writable_folder(path)) as folder:
        yield (draft := folder / "draft")
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path.resolve())


def write(
    path: Path, code: Sequence[Path], manifest: Mapping[str, Any], extras: Mapping[str, str]
) -> None:
    # The manifest comes last, so that a list of members which has it has them all.
    extras = {**extras, _MANIFEST: json.dumps({**_machine(), **manifest})}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in _PACKAGE_FILES.items():
            archive.writestr(name, text)
        for file in code:
            archive.write(file, _CODE + file.name)
        for name, text in extras.items():
            archive.writestr(_EXTRA + name, text, zipfile.ZIP_DEFLATED)


def read(path: Path) -> Contents:
    """None of the file's code runs until it is known to be whole, and made for this machine."""
    if _native.missing is not None:
        raise RuntimeError(f"cannot load an export: {_native.missing}.")
    refuse_folder(path)
    with (
        path.open("rb") as file,
        reporting_full_disk(f"unpacking {path} into the temporary folder, which TMPDIR chooses"),
        scratch_folder() as folder,
    ):
        try:
            manifest = _extract(file, folder)
        except _Refusal as refusal:
            raise ValueError(f"{path} {refusal}. {_AGAIN}") from None
        except Exception as error:  # zipfile has a dozen kinds for a broken file
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise ValueError(
                f"{path} is cut short, damaged or no export ({error}). {_AGAIN}"
            ) from error
        _require_ops(manifest["ops"])
        _native.share_symbols()
        extras = {each.name: each.read_text("utf-8") for each in Path(folder, _EXTRA).iterdir()}
        (library,) = Path(folder, _CODE).glob("*.so")
        return Contents(manifest, extras, functools.partial(_run, open_library(library)))


def _run(model: Run, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Call the model. AOTInductor raises one RuntimeError for all failures, so add the cause."""
    try:
        return model(inputs)
    except RuntimeError:
        if not (cause := _native.extension.take_failure()):
            raise
        raise (IndexError if cause.startswith("index") else RuntimeError)(cause) from None


def _extract(file: BinaryIO, folder: Path) -> Any:
    """Gives the manifest."""
    with zipfile.ZipFile(file) as archive:
        if _EXTRA + _MANIFEST not in archive.namelist():
            raise _Refusal("was not written by asp.export")
        _require_this_machine(manifest := json.loads(archive.read(_EXTRA + _MANIFEST)))
        archive.extractall(folder)  # which checks each member's CRC
    return manifest


class _Refusal(Exception):
    """Its message follows the file's name."""


def _machine() -> dict[str, Any]:
    """Inductor compiles for all the instructions that the processor has."""
    processor = torch.cpu.get_capabilities()
    return {
        "version": _VERSION,
        "kernel_interface": _native.extension.kernel_interface(),
        "torch": str(torch.__version__),
        "platform": f"{sys.platform} {processor['architecture']}",
        "instructions": sorted(name for name, has in processor.items() if has is True),
    }


def _require_this_machine(manifest: Mapping[str, Any]) -> None:
    here = _machine()
    for key, noun in (
        ("version", "export format"),
        ("kernel_interface", "asp's kernel interface"),
        ("torch", "torch"),
        ("platform", "the platform"),
    ):
        if manifest[key] != here[key]:
            raise _Refusal(f"was made for {noun} {manifest[key]}, and this is {here[key]}")
    if lacking := sorted(set(manifest["instructions"]) - set(here["instructions"])):
        raise _Refusal(
            f"was made for an instruction set with {', '.join(lacking)}, unlike this CPU's"
        )


def _require_ops(names: Sequence[str]) -> None:
    for name in names:
        namespace, own = name.split(".")
        if not hasattr(getattr(torch.ops, namespace), own):
            raise RuntimeError(f"the model calls the op {name}. Import its library first.")
