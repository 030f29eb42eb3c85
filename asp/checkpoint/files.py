"""Find a folder's safetensors files, and open them."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asp.checkpoint.metadata import DTYPES, ENTRIES

Result = TypeVar("Result")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, and holds a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def weight_map(index: Path) -> dict[str, str]:
    """Each tensor's shard."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise ValueError(f'{index} has no "weight_map" from tensor names to file names.')
    for key, name in shards.items():
        path = PureWindowsPath(name)  # knows both kinds of slash
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index} puts {key!r} in {name!r}, which is outside its folder.")
    return shards


def with_variant(name: str, variant: str | None) -> str:
    stem, _, extension = name.rpartition(".")
    return f"{stem}.{variant}.{extension}" if variant else name


def entry_file(folder: Path, variant: str | None = None) -> Path | None:
    for name in ENTRIES:
        path = folder / with_variant(name, variant)
        if path.is_file():
            return path
    return None


def stamp_of(folder: Path) -> list[object]:
    """It changes when a save switches the folder to other files."""
    found: list[object] = []
    for name in ENTRIES:
        with contextlib.suppress(OSError):
            stat = (folder / name).stat()
            found.append((name, stat.st_ino, stat.st_ctime_ns))
    return found


def retry_if_replaced(folder: Path, read: Callable[[], Result]) -> Result:
    """`read` again if it fails during a save."""
    while True:
        before = stamp_of(folder)
        try:
            return read()
        except (OSError, ValueError, RuntimeError):
            if stamp_of(folder) == before:
                raise


def entry_of(path: Path, variant: str | None = None) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}: no such file or folder.")
    entry = entry_file(path, variant) if path.is_dir() else path
    if entry is not None:
        return entry
    others = list(path.glob("*.safetensors"))
    if len(others) != 1 or "-of-" in others[0].name:
        raise FileNotFoundError(f"{path} holds neither {ENTRIES[0]} nor {ENTRIES[1]}.")
    return others[0]


def find_shards(path: Path) -> dict[Path, list[str]]:
    """Each shard, and the tensors that an index expects in it."""
    entry = entry_of(path)
    if entry.suffix != ".json":
        return {entry: []}
    shards: dict[Path, list[str]] = {}
    for key, name in weight_map(entry).items():
        shards.setdefault(entry.parent / name, []).append(key)
    for shard, keys in shards.items():
        if not shard.is_file():
            raise FileNotFoundError(f"the shard {shard}, which holds {keys[0]!r}, is missing.")
    return shards


@dataclass(frozen=True)
class Part:
    """One tensor of a safetensors file."""

    file: Path
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    handle: Any

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        try:
            with torch.device("cpu"):
                return self.handle.get_tensor(self.key)  # type: ignore[no-any-return]
        except SafetensorError as error:
            raise ValueError(f"{self.file}: {self.key!r} cannot be read ({error}).") from error


def open_shard(file: Path) -> tuple[dict[str, Part], dict[str, str]]:
    """The file's tensors, unread, and its metadata."""
    try:
        # Not mapped: what has been read would stay resident, and change with the file.
        handle = safe_open(file, "pt", backend="pread")  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        # It finds that only in a header that it has read and checked.
        if "not fully covered" in str(error) and (key := _cut_tensor(file)) is not None:
            raise ValueError(f"{file} is truncated: it ends inside {key!r}.") from error
        raise ValueError(
            f"{file} is truncated, damaged, or no safetensors file ({error})."
        ) from error
    parts, mapped = {}, None
    for key in handle.offset_keys():  # type: ignore[no-untyped-call]
        header = handle.get_slice(key)  # type: ignore[no-untyped-call]
        if (dtype := DTYPES.get(header.get_dtype())) is None:
            raise ValueError(f"{file}: {key!r} has the unsupported dtype {header.get_dtype()}.")
        shape, own = header.get_shape(), handle
        if dtype is torch.float4_e2m1fn_x2 and shape:
            # The header counts values and torch pairs, which only the mapping reader knows.
            shape[-1] //= 2
            own = mapped = mapped or safe_open(file, "pt")  # type: ignore[no-untyped-call]
        parts[key] = Part(file, key, dtype, tuple(shape), own)
    return parts, handle.metadata() or {}  # type: ignore[no-untyped-call]


def _cut_tensor(file: Path) -> str | None:
    """safetensors says that a file is too short, and not in which tensor it ends."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        room = file.stat().st_size - stream.tell()
    ends = [(each["data_offsets"][1], key) for key, each in header.items() if key != "__metadata__"]
    return min((each for each in ends if each[0] > room), default=(0, None))[1]
