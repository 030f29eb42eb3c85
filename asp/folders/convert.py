"""Compresses or decompresses a checkpoint one tensor at a time, without building its model.

A *compressed* checkpoint is in asp's format: a sparse tensor is a bitmask and its kept values.

A checkpoint's *notes* are the JSON in its files' headers: mask patterns, quantized formats, tied
names, and `state_dict` values that are not tensors. *Side files* are the model's other files, such
as its tokenizer. They are copied into `writer.stage`, a temporary folder whose files move into the
target when the save succeeds. `shard_bytes` is the size limit of one safetensors file (a shard).

`writing_for_library` starts an atomic save, whose files are named and sharded as the model's
library (transformers, diffusers or timm) expects. `checkpoint.metadata` holds the entries of the
headers' metadata that are not asp's own.
"""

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
            if stored.packing is not None:  # The weight is quantized, so copy it unchanged.
                writer.add_quantized(name, stored.packing, stored.read_packed())
            else:
                # `stored.mask` is the pattern of the tensor's pruning mask, or None if it has no
                # mask. `stored.kept()` is the boolean mask itself.
                writer.add(name, stored.read(), stored.mask, stored.kept() if stored.mask else None)
        # The writer records each tensor's mask and format in the shard that holds the tensor. Add
        # the source's remaining notes to the last shard, which has not been written yet.
        old, new = checkpoint.notes, writer.notes
        masks = {name: mask for name, mask in old.masks.items() if name not in checkpoint.tensors}
        writer.notes = replace(old, masks=new.masks | masks, quantized=new.quantized)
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
        # Plain safetensors cannot express ties, so a tied weight is written under each name.
        for name, stored in progress(checkpoint.with_aliases().items(), "Decompressing"):
            writer.add(name, stored.read())
        copy_side_files(source, writer.stage)
