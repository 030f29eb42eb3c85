"""Detects a damaged shard, or a shard from another save. docs/formats.md describes the metadata.

A shard is one safetensors file of a checkpoint. Its header holds a checksum of each tensor, the id
of the previous shard, and its own *id*, which is a hash of the rest of the header. The last shard's
id therefore depends on every tensor in the save. Saving the same weights twice gives the same ids.

A `Part` is one tensor of a shard that has not been read yet: its key, dtype, shape and byte count.
A `Shard` is a file's path, its parts by key, and the metadata from its header.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asp.checkpoint.files import Part, Shard, read_json
from asp.checkpoint.metadata import DTYPES, has_checksums

ID, _PREVIOUS_ID, _CHECKSUMS = "asp_id", "asp_previous_id", "asp_checksums"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CHUNK_BYTES = 1 << 20  # Small enough to stay in the CPU's cache between reading and hashing.


def with_checksums(
    tensors: Mapping[str, Tensor], metadata: dict[str, str], previous_id: str
) -> dict[str, str]:
    """Return `metadata` with the checksums and ids for a shard of these contiguous tensors.

    `previous_id` is the id of the shard before this one, or "" for the first shard.
    """
    checksums = {
        key: hash_chunks([tensor.flatten().view(torch.uint8).numpy()] if tensor.numel() else [])
        for key, tensor in tensors.items()
    }
    encoded = json.dumps(checksums, separators=(",", ":"))
    metadata = metadata | {_PREVIOUS_ID: previous_id, _CHECKSUMS: encoded}
    return metadata | {ID: _shard_id(tensors, metadata)}


def verify(shards: Sequence[Shard], entry: Path) -> None:
    """Read every byte, and raise a ValueError unless the shards are intact and from one save.

    `entry` is the JSON index that lists the shards, or the only shard if there is no index.
    Checkpoints from before version 3 of asp's format, and those that other libraries wrote, have no
    checksums and always pass.
    """
    index = read_json(entry).get("metadata") if entry.suffix == ".json" else None
    last_id = index.get(ID) if isinstance(index, dict) else None
    if last_id is None and not any(has_checksums(shard.metadata) for shard in shards):
        return
    shards = sorted(shards, key=lambda shard: shard.file)
    for file, parts, metadata in shards:
        if has_checksums(metadata) and metadata.get(ID) != _shard_id(parts, metadata):
            raise ValueError(f"{file} is damaged: its header does not match its checksum.")
    for before, after in itertools.pairwise(shards):
        if before.metadata.get(ID, "") != after.metadata.get(_PREVIOUS_ID):
            raise ValueError(f"{before.file} and {after.file.name} are not from the same save.")
    if last_id not in (None, shards[-1].metadata.get(ID)):
        raise ValueError(f"{shards[-1].file} and {entry.name} are not from the same save.")
    for shard in shards:
        _verify_tensors(shard)


def hash_chunks(chunks: Iterable[Any]) -> str:
    """Return the XXH3-64 hash, in hexadecimal, of a sequence of bytes-like objects."""
    # Imported late, so that the GPU tests (`make gpu-check`) can run without xxhash installed.
    import xxhash

    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _verify_tensors(shard: Shard) -> None:
    """Hash every tensor of the shard in parallel, and raise if one fails its checksum."""
    checksums, parts = json.loads(shard.metadata[_CHECKSUMS]), list(shard.parts.values())
    sizes = [part.bytes for part in parts]
    # safetensors stores the tensors back to back, up to the end of the file.
    offsets = itertools.accumulate(sizes, initial=shard.file.stat().st_size - sum(sizes))
    # The threads share one iterator, largest tensor first, because submitting a task for each
    # tensor costs more than the hashing.
    queue = iter(sorted(zip(parts, offsets, strict=False), key=lambda pair: -pair[0].bytes))
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        # `list` collects the results, which re-raises any error from the threads.
        list(pool.map(lambda _: _verify_queue(shard.file, queue, checksums), range(threads)))


def _verify_queue(file: Path, queue: Iterator[tuple[Part, int]], checksums: dict[str, str]) -> None:
    """Take tensors and their file offsets from `queue` until it is empty, and verify each."""
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with file.open("rb", buffering=0) as stream:
        for part, offset in queue:
            stream.seek(offset)
            bytes_left = range(part.bytes, 0, -_CHUNK_BYTES)
            chunks = (buffer[: stream.readinto(buffer[:left])] for left in bytes_left)
            if hash_chunks(chunks) != checksums.get(part.key):
                raise ValueError(f"{file}: {part.key!r} is damaged: it fails its checksum.")


def _shard_id(tensors: Mapping[str, Tensor | Part], metadata: dict[str, str]) -> str:
    """Hash the tensors' keys, dtypes and shapes, and all metadata except the id itself."""
    layout = {key: [_DTYPE_NAMES[t.dtype], list(t.shape)] for key, t in tensors.items()}
    header = [layout, {key: value for key, value in metadata.items() if key != ID}]
    return hash_chunks([json.dumps(header, sort_keys=True, separators=(",", ":")).encode()])
