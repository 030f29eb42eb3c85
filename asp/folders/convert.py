"""Compresses or decompresses a checkpoint one tensor at a time, without building its model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from asp._progress import progress
from asp.checkpoint.files import read_optional_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import Checkpoint
from asp.folders.libraries import writing_for_library
from asp.folders.side_files import copy_side_files


def compress(source: Path, target: Path, shard_bytes: int) -> None:
    """Write the checkpoint in asp's format, with its config, tokenizer and other side files."""
    checkpoint = Checkpoint(source)
    with writing_for_library(target, read_optional_json(source / CONFIG), shard_bytes) as writer:
        writer.metadata |= checkpoint.metadata
        for name, stored in progress(checkpoint.tensors.items(), "Compressing"):
            if stored.packing is not None:
                writer.add_quantized(name, stored.packing, stored.read_packed())
            else:
                writer.add(name, stored.read(), stored.mask, stored.kept() if stored.mask else None)
        # The writer has noted each tensor's mask and format. All other notes go in the last shard.
        notes, noted = checkpoint.notes, writer.notes
        masks = {name: mask for name, mask in notes.masks.items() if name not in checkpoint.tensors}
        writer.notes = replace(notes, masks=noted.masks | masks, quantized=noted.quantized)
        copy_side_files(source, writer.stage)


def decompress(source: Path, target: Path, shard_bytes: int) -> None:
    """Write the checkpoint as plain safetensors, with its side files. Masks are not kept."""
    checkpoint, config = Checkpoint(source), read_optional_json(source / CONFIG)
    if checkpoint.notes.values:
        raise ValueError(
            f"{source} holds {min(checkpoint.notes.values)!r}, which is not a tensor and would be "
            "lost in a plain checkpoint. Open it with asp.load_compressed."
        )
    with writing_for_library(target, config, shard_bytes, compress=False) as writer:
        writer.metadata |= checkpoint.metadata
        for name, stored in progress(checkpoint.with_aliases().items(), "Decompressing"):
            writer.add(name, stored.read())
        copy_side_files(source, writer.stage)
