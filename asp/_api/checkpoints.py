"""`save_compressed` and `load_compressed`. They pass transformers models on to `asp.hf`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from torch import nn

from asp._compat.modules import is_transformers_model
from asp.checkpoint.files import read_json
from asp.checkpoint.loading import load
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.writer import SHARD_SIZE, parse_size
from asp.distributed import fsdp
from asp.folders.libraries import DIFFUSERS, TIMM, library_of_config
from asp.folders.modules import find_wrapped_model, prepare_module, save_module
from asp.state.packed import refuse_packed
from asp.state.weights import Model, unwrap


def save_compressed(
    model: nn.Module, path: str | os.PathLike[str], *, max_shard_size: int | str = SHARD_SIZE
) -> None:
    """Save the model's `state_dict`, masks and exclusions as safetensors, without the zeros.

    Masks say which entries of each weight asp has pruned. Exclusions are the layers that
    `asp.set_excluded_layers` keeps out of pruning.

    If the save fails or is killed, the folder's previous checkpoint stays intact. For a model that
    is sharded over ranks, as by FSDP, call this on every rank. The first rank gathers the weights
    on its CPU and writes them.

    Args:
        model: Any module, even one whose weights `asp.pack` has compressed for inference. A
            transformers model also gets its config.json.
        path: The folder. Its previous checkpoint is replaced, and its other files stay.
        max_shard_size: The size limit of one safetensors file, as a number of bytes or a string
            such as "2GB". Saving holds one file's tensors in memory at a time.
    """
    model, folder, shard_bytes = unwrap(model), Path(path), parse_size(max_shard_size)
    if is_transformers_model(model):
        from asp.hf.saving import save

        return save(model, folder, shard_bytes)
    config = {}
    with contextlib.suppress(OSError, ValueError):
        config = read_json(folder / CONFIG)
    # The folder may hold a transformers model that `model` wraps, as a SentenceTransformer does.
    # The weights must then be saved under the inner model's keys, or transformers would miss them.
    if (inner_name := find_wrapped_model(model, folder, config)) is not None:
        from asp.hf.saving import save_wrapper

        return save_wrapper(model, inner_name, folder, shard_bytes, config)
    # Only a config.json from timm or diffusers is updated. Any other may be the user's own file.
    updates_config = library_of_config(config) in (TIMM, DIFFUSERS)
    save_module(model, folder, shard_bytes, config if updates_config else {})


def load_compressed(
    model: Model, path: str | os.PathLike[str], *, packed: bool = False, with_mask: bool = True
) -> Model:
    """Load a safetensors checkpoint, compressed or not, into `model`, and return the model.

    The files are checked first, so a damaged or mismatched checkpoint changes nothing. Once weights
    are being overwritten, Ctrl-C takes effect only after all of them are loaded.

    Args:
        model: A module with the checkpoint's names and shapes. It keeps its devices and dtypes,
            except that tensors on the meta device are created on the CPU, in the stored dtype.
        path: The checkpoint's folder.
        packed: Convert each sparse weight to the compact form of `asp.pack` as it is loaded. A
            model that starts on the meta device is then never wholly dense in memory.
        with_mask: Restore the masks, so that training keeps the pruned entries at zero.
    """
    root = unwrap(model)  # The module inside wrappers such as DDP and `torch.compile`.
    # These raise if the model is already packed, or is sharded by FSDP. Their second argument
    # completes the message, as in "a packed model cannot be loaded into".
    refuse_packed(root, "loaded into")
    if packed:
        fsdp.refuse_sharded(root, "packed")
    # `prepare` maps the checkpoint's keys to the model's own.
    prepare = prepare_module
    if is_transformers_model(root):
        from asp.hf.loading import prepare_transformers_model as prepare
    load(root, Checkpoint(Path(path)), prepare, packed=packed, with_mask=with_mask)
    return model
