"""Finds a folder's safetensors files, and opens them.

A checkpoint is one safetensors file, or several *shards* with a JSON *index* that says which shard
holds each tensor. A checkpoint's *entry file* is the file that a reader opens first: the index if
there is one, and otherwise the single safetensors file.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asp.checkpoint.metadata import DTYPES, ENTRY_FILES

Result = TypeVar("Result")


class Part(NamedTuple):
    """One tensor of a safetensors file, not yet read.

    A sparse weight that asp has compressed has several parts, such as its values and their indices.
    """

    file: Path
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # Reads the tensor from the file, onto the CPU.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shard(NamedTuple):
    """An open safetensors file."""

    file: Path
    parts: dict[str, Part]  # By key, in the order of their bytes in the file.
    metadata: dict[str, str]  # The free-form metadata in the file's header.


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. The file may have a byte order mark or be UTF-16, as on Windows."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or return an empty one if the file does not exist."""
    return read_json(path) if path.is_file() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def weight_map(index: Path) -> dict[str, str]:
    """Read an index, and return the file name of the shard that holds each tensor."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ValueError(f'{index} has no "weight_map" from tensor names to file names.')
    for key, name in shards.items():
        path = PureWindowsPath(name)  # This class treats both kinds of slash as separators.
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index} puts {key!r} in {name!r}, which is outside its folder.")
    return shards


def with_variant(name: str, variant: str | None) -> str:
    """Put a Hugging Face variant such as "fp16" before the extension: model.fp16.safetensors."""
    stem, _, extension = name.rpartition(".")
    return f"{stem}.{variant}.{extension}" if variant else name


def entry_file(folder: Path, variant: str | None = None) -> Path | None:
    """Return the entry file if it has a standard name such as model.safetensors, or else None."""
    paths = (folder / with_variant(name, variant) for name in ENTRY_FILES)
    return next(filter(Path.is_file, paths), None)


def require_entry_file(path: Path, variant: str | None = None) -> Path:
    """Return the entry file for a path that the user gave, or raise a FileNotFoundError.

    If `path` is a file, it is returned. If a folder has no entry file with a standard name, its
    only safetensors file is returned, unless that is named like one shard of several.
    """
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}: no such file or folder.")
    if entry := entry_file(path, variant) if path.is_dir() else path:
        return entry
    others = list(path.glob("*.safetensors"))
    if len(others) != 1 or "-of-" in others[0].name:
        raise FileNotFoundError(f"{path} holds neither {ENTRY_FILES[0]} nor {ENTRY_FILES[1]}.")
    return others[0]


def find_shards(path: Path) -> dict[Path, list[str]]:
    """Return each shard of a checkpoint, with the keys that the index, if any, lists for it."""
    entry = require_entry_file(path)
    if entry.suffix != ".json":
        return {entry: []}
    shards: dict[Path, list[str]] = {}
    for key, name in weight_map(entry).items():
        shards.setdefault(entry.parent / name, []).append(key)
    for shard, keys in shards.items():
        if not shard.is_file():
            raise FileNotFoundError(f"the shard {shard}, which holds {keys[0]!r}, is missing.")
    return shards


def save_fingerprint(folder: Path) -> list[tuple[str, int, int]]:
    """Return a value that changes whenever a save replaces the folder's checkpoint."""
    fingerprint = []
    for name in ENTRY_FILES:
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            fingerprint.append((name, status.st_ino, status.st_ctime_ns))
    return fingerprint


def retry_if_replaced(folder: Path, read: Callable[[], Result]) -> Result:
    """Call `read`, and call it again if it failed while a concurrent save replaced the files."""
    while True:
        before = save_fingerprint(folder)
        try:
            return read()
        except (OSError, ValueError, RuntimeError):
            if save_fingerprint(folder) == before:
                raise


def open_shard(file: Path) -> Shard:
    """Open a safetensors file, and read only its header."""
    try:
        # Avoid the default backend, which maps the file into memory. Pages that were read would
        # then stay resident, and loaded tensors would change if the file did.
        handle: Any = safe_open(file, "pt", backend="pread")  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise ValueError(
            f"{file} is truncated, damaged, or not a safetensors file ({error})."
        ) from error
    parts, mapped_handle = {}, None
    for key in handle.offset_keys():
        header = handle.get_slice(key)
        if (dtype := DTYPES.get(header.get_dtype())) is None:
            raise ValueError(f"{file}: {key!r} has the unsupported dtype {header.get_dtype()}.")
        shape, reader = header.get_shape(), handle
        if dtype is torch.float4_e2m1fn_x2 and shape:
            # The header counts 4-bit values, but torch counts pairs of them. Only the default
            # (memory-mapped) backend converts between those shapes.
            shape[-1] //= 2
            reader = mapped_handle = mapped_handle or safe_open(file, "pt")  # type: ignore[no-untyped-call]
        read = functools.partial(_read_tensor, reader, file, key)
        parts[key] = Part(file, key, dtype, tuple(shape), read)
    return Shard(file, parts, handle.metadata() or {})


def _read_tensor(handle: Any, file: Path, key: str) -> Tensor:
    try:
        with torch.device("cpu"):
            return handle.get_tensor(key)  # type: ignore[no-any-return]
    except SafetensorError as error:
        raise ValueError(f"{file}: {key!r} cannot be read ({error}).") from error
