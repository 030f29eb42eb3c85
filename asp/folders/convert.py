"""Compress or decompress a checkpoint, a tensor at a time and without its model."""

from __future__ import annotations

from pathlib import Path

from asp._progress import progress
from asp.checkpoint import config as configs
from asp.checkpoint.files import read_json, write_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.quantized import Quantized
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.side_files import copy_side_files
from asp.checkpoint.staging import staged
from asp.checkpoint.writer import Writer
from asp.checkpoint.zero_counts import ZeroCounts


def compress(source: Path, target: Path, shard_bytes: int) -> None:
    checkpoint, zero_counts = Checkpoint(source), ZeroCounts()
    config = read_json(source / CONFIG) if (source / CONFIG).is_file() else None
    configs.require_unquantized(config or {})
    with staged(target) as stage:
        writer = Writer(stage, shard_bytes, compresses=True, config=config)
        masks = dict(checkpoint.notes.masks)
        writer.metadata |= checkpoint.metadata
        for name, stored in progress(checkpoint.tensors.items(), "Compressing"):
            tensor, mask = stored.read(), masks.pop(name, None)
            if config is not None:
                zero_counts.add(tensor)
            if isinstance(stored, Quantized):
                writer.add_int8(name, stored.packing, stored.weight())
            else:
                writer.add(name, tensor, mask, None if mask is None else stored.bitmask())
            del tensor
        writer.notes.masks.update(masks)
        writer.notes.names = checkpoint.notes.names
        writer.notes.exclusions = checkpoint.notes.exclusions
        writer.notes.aliases, writer.notes.values = (
            checkpoint.notes.aliases,
            checkpoint.notes.values,
        )
        writer.finish()
        if config is not None:
            write_json(stage / CONFIG, configs.describing(config, zero_counts, writer.needs_asp))
        copy_side_files(source, stage)


def decompress(source: Path, target: Path, shard_bytes: int) -> None:
    checkpoint = Checkpoint(source)
    config = read_json(source / CONFIG) if (source / CONFIG).is_file() else None
    if checkpoint.notes.values:
        raise ValueError(
            f"{source} holds {min(checkpoint.notes.values)!r}, which is no tensor and would be "
            "lost in a plain checkpoint. Open it with asp.load_compressed."
        )
    with staged(target) as stage:
        writer = Writer(stage, shard_bytes, compresses=False, config=config)
        writer.metadata |= checkpoint.metadata
        for name, stored in progress(checkpoint.with_aliases().items(), "Decompressing"):
            writer.add(name, stored.read())
        writer.finish()
        if config is not None:
            write_json(stage / CONFIG, configs.without_compression(config))
        copy_side_files(source, stage)
