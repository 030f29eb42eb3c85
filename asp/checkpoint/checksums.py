"""Notice a damaged shard, or one from another save. docs/formats.md describes the metadata.

A shard's id is the hash of all that it holds, and of the id of the shard before it. So the last id
is the whole save's, and saving the same weights twice gives the same ids.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asp.checkpoint.files import Part, read_json
from asp.checkpoint.metadata import DTYPES, has_checksums

ID, _PREVIOUS, _CHECKSUMS = "asp_id", "asp_previous_id", "asp_checksums"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CHUNK = 1 << 20  # stays in the cache between reading and hashing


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
    for shard in shards:
        _verify_tensors(shard)


def _verify_tensors(shard: Shard) -> None:
    sums, parts = json.loads(shard.metadata[_CHECKSUMS]), list(shard.parts.values())
    sizes = [each.bytes for each in parts]
    starts = itertools.accumulate(sizes, initial=shard.file.stat().st_size - sum(sizes))
    # One task for each thread, as a task for each tensor costs more than the hashing.
    spans = iter(sorted(zip(parts, starts, strict=False), key=lambda span: -span[0].bytes))
    with ThreadPoolExecutor(count := torch.get_num_threads()) as pool:
        shares = pool.map(_hash_stored, [shard.file] * count, [spans] * count)
        found = {key: each for share in shares for key, each in share.items()}
    for part in parts:
        if found[part.key] != sums.get(part.key):
            raise ValueError(f"{part.file}: {part.key!r} is damaged: it fails its checksum.")


def _hash_stored(file: Path, spans: Iterator[tuple[Part, int]]) -> dict[str, str]:
    room, found = memoryview(bytearray(_CHUNK)), {}
    with file.open("rb", buffering=0) as stream:
        for part, start in spans:
            stream.seek(start)
            rest = range(part.bytes, 0, -_CHUNK)
            found[part.key] = _hash(room[: stream.readinto(room[:left])] for left in rest)
    return found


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
