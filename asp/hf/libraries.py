"""Open a model as an object of the library that wrote it."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import torch

from asp.checkpoint import config as configs
from asp.checkpoint.api import load_compressed
from asp.checkpoint.components import PIPELINE, components_of
from asp.checkpoint.files import entry_file, read_json
from asp.checkpoint.format import CONFIG
from asp.checkpoint.reader import DENSE, Checkpoint
from asp.checkpoint.side_files import MODULES
from asp.hf import hub
from asp.hf.auto import SparseAutoModel
from asp.hf.loading import stored_dtype
from asp.inference.pack import pack

TRANSFORMERS, TIMM, DIFFUSERS = "transformers", "timm", "diffusers"
SENTENCE_TRANSFORMERS = "sentence_transformers"
DENOISERS = ("unet", "transformer", "prior")
_KNOWN = (
    "of transformers, timm, sentence-transformers or diffusers. For another kind, build it in "
    "Python and call asp.prune_model."
)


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
        model = require(library).SentenceTransformer(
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
    return require(DIFFUSERS).DiffusionPipeline.from_pretrained(folder, dtype=dtype, **loaded)


def library_of(folder: Path) -> str:
    if (folder / PIPELINE).is_file():
        return DIFFUSERS
    if (folder / MODULES).is_file():
        return SENTENCE_TRANSFORMERS
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}, so it is no model {_KNOWN}")
    config = read_json(folder / CONFIG)
    if configs.is_diffusers(config):
        return DIFFUSERS
    if configs.is_timm(config):
        return TIMM
    if "model_type" not in config:
        raise ValueError(f"the {CONFIG} in {folder} describes no model {_KNOWN}")
    return TRANSFORMERS


def require(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this is a {library} model: pip install {(error.name or library).replace('_', '-')}"
        ) from error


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
    is_plain = checkpoint is None or checkpoint.format == DENSE
    if dtype is None and checkpoint and isinstance(stored := stored_dtype(checkpoint), torch.dtype):
        dtype = stored
    if configs.is_timm(config):
        model = require(TIMM).create_model(f"local-dir:{folder}", pretrained=is_plain).to(dtype)
    else:
        kind = getattr(require(DIFFUSERS), str(config["_class_name"]), None)
        if not (isinstance(kind, type) and issubclass(kind, require(DIFFUSERS).ModelMixin)):
            raise ValueError(f"diffusers has no model {config['_class_name']!r}. Upgrade it.")
        own: Any = kind
        if is_plain:
            model = own.from_pretrained(folder, dtype=dtype)
        else:
            model = own.from_config(configs.without_compression(config)).to(dtype)
    return (model if is_plain else load_compressed(model, folder, packed=packed)).eval()
