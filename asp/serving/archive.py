"""The exported file: torch's `.pt2` package, with asp's manifest and the tokenizer as extras."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asp import _native
from asp._compat.ahead_of_time import Run, open_library

_VERSION = 1
_CODE, _EXTRA = "model/data/aotinductor/model/", "model/extra/"
_MANIFEST = "asp.json"
_PACKAGE_FILES = {"model/archive_format": "pt2", "model/archive_version": "0", "model/version": "1"}
_AGAIN = "Export the model again."
_MOST_INSTANCES = 8


class Contents(NamedTuple):
    manifest: dict[str, Any]
    extras: dict[str, str]
    run: Run


def refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder, such as a checkpoint, and an export is one file."
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only if the block succeeds."""
    refuse_folder(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".asp-exporting-{uuid.uuid4().hex}")
    draft.touch()  # before the minutes of compiling: the folder may be read-only
    draft.unlink()
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(
    path: Path, code: Sequence[Path], manifest: Mapping[str, Any], extras: Mapping[str, str]
) -> None:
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
    with path.open("rb") as file, tempfile.TemporaryDirectory(prefix="asp-") as folder:
        try:
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                if _EXTRA + _MANIFEST not in names:
                    raise _Refusal("was not written by asp.export")
                extras = {
                    name.removeprefix(_EXTRA): archive.read(name).decode()
                    for name in names
                    if name.startswith(_EXTRA)
                }
                _require_this_machine(manifest := json.loads(extras.pop(_MANIFEST)))
                # Extracting checks each file's CRC.
                code = [archive.extract(name, folder) for name in names if name.startswith(_CODE)]
                (library,) = (Path(each) for each in code if each.endswith(".so"))
        except _Refusal as refusal:
            raise ValueError(f"{path} {refusal}. {_AGAIN}") from None
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ValueError(
                f"{path} is cut short, damaged or no export ({error}). {_AGAIN}"
            ) from error
        _require_ops(manifest["ops"])
        _native.share_symbols()
        return Contents(manifest, extras, open_library(library, _MOST_INSTANCES))


class _Refusal(Exception):
    """Its message follows the file's name."""


def _machine() -> dict[str, Any]:
    """Inductor compiles for all the instructions that the processor has."""
    processor = torch.cpu.get_capabilities()
    return {
        "version": _VERSION,
        "kernel_interface": _native.extension.kernel_interface(),
        "torch": torch.__version__.partition("+")[0],  # its CPU and CUDA builds share their ABI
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
