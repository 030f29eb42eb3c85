"""`save_compressed` and `load_compressed`, which hand Hugging Face models on to `asp.hf`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from asp.checkpoint import loading
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.saving import Snapshot
from asp.checkpoint.staging import staged
from asp.checkpoint.writer import SHARD_SIZE, Writer, parse_size
from asp.distributed import fsdp
from asp.model.packed import refuse_packed
from asp.model.weights import unwrap

Model = TypeVar("Model", bound=nn.Module)


def save_compressed(
    model: nn.Module, path: str | os.PathLike[str], *, max_shard_size: int | str = SHARD_SIZE
) -> None:
    """Write the model's `state_dict` and masks to a folder of safetensors, without the zeros.

    A save that fails or is killed leaves the folder's previous checkpoint whole. For a sharded
    model, call it on every rank: the first gathers the weights on its CPU, and writes.

    Args:
        model: Any module, packed or not. A Hugging Face model gets its config.json too.
        path: The folder. Its previous checkpoint is replaced, and its other files stay.
        max_shard_size: In bytes, or like "2GB". Saving holds one shard in memory.
    """
    model, shard_bytes = unwrap(model), parse_size(max_shard_size)
    if _is_pretrained(model):
        from asp.hf.saving import save

        return save(model, Path(path), shard_bytes)
    snapshot = Snapshot(model)

    def write() -> None:
        with staged(Path(path), is_compressed=True) as stage:
            writer = Writer(stage, shard_bytes, compresses=True)
            snapshot.write(snapshot.state, writer, zero_counts=None)
            writer.finish()

    snapshot.save(write)


def load_compressed(
    model: Model, path: str | os.PathLike[str], *, packed: bool = False, with_mask: bool = True
) -> Model:
    """Fill `model` from a safetensors checkpoint, compressed or not, and return it.

    The files are checked first, so a damaged or mismatched checkpoint changes nothing.

    Args:
        model: A module with the checkpoint's names and shapes. It keeps its devices and dtypes;
            tensors on the meta device come to the CPU, in the stored dtype.
        path: The checkpoint's folder.
        packed: `pack` each weight as it arrives. A model on the meta device is then never dense.
        with_mask: Restore the masks, so that a decorated optimizer keeps the zeros.
    """
    root = unwrap(model)
    refuse_packed(root, "loaded into")
    if packed:
        fsdp.refuse_sharded(root, "packed")
    checkpoint = Checkpoint(Path(path))
    with torch.device("cpu"), torch.inference_mode(False):
        sources = loading.sources_of(checkpoint)
        if _is_pretrained(root):
            from asp.hf.loading import sources_for

            sources = sources_for(root, checkpoint)
        loading.load(root, checkpoint, sources, packed, with_mask)
    return model


def _is_pretrained(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)
