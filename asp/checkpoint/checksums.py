"""Notice a damaged shard, or one from another save. docs/formats.md describes the metadata.

A shard's id is the hash of all that it holds, and of the id of the shard before it. So the last id
is the whole save's, and saving the same weights twice gives the same ids.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asp.checkpoint.files import Part, read_json
from asp.checkpoint.format import DTYPES, has_checksums

ID, _PREVIOUS, _CHECKSUMS = "asp_id", "asp_previous_id", "asp_checksums"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CHUNK = 1 << 18  # stays in the cache between reading and hashing


class Shard(NamedTuple):
    file: Path
    parts: dict[str, Part]  # in the file's order
    metadata: dict[str, str]


def sealed(
    tensors: Mapping[str, Tensor], metadata: dict[str, str], previous: str
) -> dict[str, str]:
    """The metadata for a shard of these contiguous tensors."""
    sums = {
        key: _hash([each.flatten().view(torch.uint8).numpy()] if each.numel() else [])
        for key, each in tensors.items()
    }
    metadata = metadata | {_PREVIOUS: previous, _CHECKSUMS: json.dumps(sums, separators=(",", ":"))}
    return metadata | {ID: _id_of(tensors, metadata)}


def verify(shards: Sequence[Shard], entry: Path) -> None:
    """It reads every byte. Checkpoints from before version 3, and other writers', pass."""
    index = read_json(entry).get("metadata") if entry.suffix == ".json" else None
    last_id = index.get(ID) if isinstance(index, dict) else None
    if last_id is None and not any(has_checksums(each.metadata) for each in shards):
        return
    shards = sorted(shards, key=lambda each: each.file)
    for file, parts, metadata in shards:
        if has_checksums(metadata) and metadata.get(ID) != _id_of(parts, metadata):
            raise ValueError(f"{file} is damaged: its names and notes do not match their checksum.")
    for before, after in itertools.pairwise(shards):
        if before.metadata.get(ID, "") != after.metadata.get(_PREVIOUS):
            raise ValueError(f"{before.file} and {after.file.name} are not from the same save.")
    if last_id not in (None, shards[-1].metadata.get(ID)):
        raise ValueError(f"{shards[-1].file} and {entry.name} are not from the same save.")
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for shard in shards:
            _verify_tensors(shard, pool)


def _verify_tensors(shard: Shard, pool: ThreadPoolExecutor) -> None:
    sums, parts = json.loads(shard.metadata[_CHECKSUMS]), list(shard.parts.values())
    sizes = [each.bytes for each in parts]
    starts = itertools.accumulate(sizes, initial=shard.file.stat().st_size - sum(sizes))
    for part, found in zip(parts, pool.map(_hash_stored, parts, starts), strict=True):
        if found != sums.get(part.key):
            raise ValueError(f"{part.file}: {part.key!r} is damaged: it fails its checksum.")


def _hash_stored(part: Part, start: int) -> str:
    room = memoryview(bytearray(min(part.bytes, _CHUNK)))
    with part.file.open("rb", buffering=0) as stream:
        stream.seek(start)
        return _hash(room[: stream.readinto(room[:left])] for left in range(part.bytes, 0, -_CHUNK))


def _id_of(tensors: Mapping[str, Tensor | Part], metadata: dict[str, str]) -> str:
    layout = {key: [_DTYPE_NAMES[each.dtype], list(each.shape)] for key, each in tensors.items()}
    notes = {key: each for key, each in metadata.items() if key != ID}
    return _hash([json.dumps([layout, notes], sort_keys=True, separators=(",", ":")).encode()])


def _hash(chunks: Iterable[Any]) -> str:
    import xxhash  # late, so that `make gpu-check` needs only what comes with torch

    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
