"""Open a model as an object of the library that wrote it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from asp.checkpoint import config as configs
from asp.checkpoint.api import fill
from asp.checkpoint.components import PIPELINE, components_of
from asp.checkpoint.files import entry_file, read_json
from asp.checkpoint.format import CONFIG
from asp.checkpoint.libraries import (
    DIFFUSERS,
    SENTENCE_TRANSFORMERS,
    TIMM,
    import_library,
    library_of,
)
from asp.checkpoint.reader import DENSE, Checkpoint
from asp.hf import hub
from asp.hf.auto import SparseAutoModel
from asp.hf.loading import stored_dtype
from asp.inference.pack import pack

DENOISERS = ("unet", "transformer", "prior")


def load_model(
    name: str | os.PathLike[str], *, packed: bool = False, dtype: torch.dtype | None = None
) -> Any:
    """A transformers, timm or diffusers model, a SentenceTransformer or a diffusers pipeline.

    It is on the CPU, in evaluation mode, and has its masks. A model's own code is never run.

    Args:
        name: A folder or a hub name, dense or compressed.
        packed: `asp.pack` the pruned weights, for inference in less memory.
        dtype: The default is the stored one; for a pipeline, that of its denoiser.
    """
    folder = Path(name) if os.path.isdir(name) else hub.download(os.fspath(name), with_pickles=True)
    library = library_of(folder)
    if library == SENTENCE_TRANSFORMERS:
        model = import_library(library).SentenceTransformer(
            str(folder), device="cpu", model_kwargs={"dtype": dtype or "auto"}
        )
        return pack(model.eval()) if packed else model.eval()
    if not (folder / PIPELINE).is_file():
        return _load_component(folder, packed, dtype)
    loaded = {}
    for each in sorted(components_of(folder), key=lambda each: each.name not in DENOISERS):
        # The pipeline opens its transformers models itself, compressed ones too.
        if (each / CONFIG).is_file() and configs.is_diffusers(read_json(each / CONFIG)):
            loaded[_name_in_pipeline(each, folder)] = model = _load_component(each, packed, dtype)
            dtype = dtype or model.dtype
    return import_library(DIFFUSERS).DiffusionPipeline.from_pretrained(
        folder, dtype=dtype, **loaded
    )


def _name_in_pipeline(component: Path, folder: Path) -> str:
    """An old pipeline keeps its only model beside its index."""
    if component != folder:
        return component.name
    entry = [DIFFUSERS, read_json(folder / CONFIG).get("_class_name")]
    listed = read_json(folder / PIPELINE).items()
    return next((name for name, each in listed if each == entry), "unet")


def _load_component(folder: Path, packed: bool, dtype: torch.dtype | None) -> Any:
    config = read_json(folder / CONFIG)
    if not (configs.is_timm(config) or configs.is_diffusers(config)):
        return SparseAutoModel.from_pretrained(
            folder, packed=packed, dtype=dtype, trust_remote_code=False
        )
    checkpoint = Checkpoint(folder) if entry_file(folder) else None
    compressed = checkpoint if checkpoint and checkpoint.format != DENSE else None
    if dtype is None and checkpoint and isinstance(stored := stored_dtype(checkpoint), torch.dtype):
        dtype = stored
    if configs.is_timm(config):
        timm = import_library(TIMM)
        model = timm.create_model(f"local-dir:{folder}", pretrained=not compressed).to(dtype)
    else:
        diffusers = import_library(DIFFUSERS)
        kind = getattr(diffusers, str(config["_class_name"]), None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
            raise ValueError(f"diffusers has no model {config['_class_name']!r}. Upgrade it.")
        own: Any = kind
        if compressed:
            model = own.from_config(configs.without_compression(config)).to(dtype)
        else:
            model = own.from_pretrained(folder, dtype=dtype)
    if compressed:
        fill(model, compressed, packed=packed)
    return model.eval()
