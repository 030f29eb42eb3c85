"""Open a model as an object of the library that wrote it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from asp._api.checkpoints import fill
from asp.checkpoint import config as configs
from asp.checkpoint.files import entry_file, read_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import DENSE, Checkpoint
from asp.checkpoint.side_files import PIPELINE, SENTENCE_CONFIG
from asp.folders.components import components_of
from asp.folders.libraries import (
    DIFFUSERS,
    SENTENCE_TRANSFORMERS,
    TIMM,
    import_library,
    library_of,
)
from asp.hf import hub
from asp.hf.adapters import resolve_adapter
from asp.hf.auto import SparseAutoModel
from asp.hf.loading import stored_dtype
from asp.inference.pack import pack

DENOISERS = ("unet", "transformer", "prior")
_SENTENCE_CLASSES = ("CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


def load_model(
    name: str | os.PathLike[str], *, packed: bool = False, dtype: torch.dtype | None = None
) -> Any:
    """Open a model of transformers, timm, sentence-transformers or diffusers as its own class.

    It is on the CPU, in evaluation mode, and has its masks. A PEFT adapter is merged into its base
    model. A model's own code is never run.

    Args:
        name: A folder or a hub name, dense or compressed.
        packed: `asp.pack` the pruned weights, for inference in less memory.
        dtype: The default is the stored one; for a pipeline, that of its denoiser.
    """
    folder = Path(name) if os.path.isdir(name) else hub.download(os.fspath(name), with_pickles=True)
    with resolve_adapter(folder) as (readable, sources):
        model = _load_folder(readable, packed, dtype)
    if readable != folder and isinstance(model, transformers.PreTrainedModel):
        # Saving the model copies its tokenizer from this path.
        home = next((each for each in sources if any(each.glob("tokenizer*"))), folder)
        model.name_or_path = model.config.name_or_path = str(home)
    return model


def require_known_class(folder: Path, architectures: Sequence[str], config: dict[str, Any]) -> None:
    """Raise if transformers would open the bare encoder in place of a class that it lacks."""
    mapped = [str(path).rpartition(".")[2] for path in config.get("auto_map", {}).values()]
    if architectures and not any(
        hasattr(transformers, name) or name in mapped for name in architectures
    ):
        raise ValueError(
            f"{folder} holds a {architectures[0]}, which transformers lacks, so the model would "
            f'lose its head. Name its class under "architectures" in {CONFIG}, upgrade '
            "transformers, or build the model in Python."
        )


def _load_folder(folder: Path, packed: bool, dtype: torch.dtype | None) -> Any:
    if library_of(folder) == SENTENCE_TRANSFORMERS:
        model = _sentence_class(folder)(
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


def _sentence_class(folder: Path) -> Any:
    """The class that saved the model. Any other one would replace the model's head."""
    settings = read_json(folder / SENTENCE_CONFIG) if (folder / SENTENCE_CONFIG).is_file() else {}
    name, library = settings.get("model_type"), import_library(SENTENCE_TRANSFORMERS)
    if name in (None, "SentenceTransformer"):
        return library.SentenceTransformer
    name = "MultiVectorEncoder" if name == "ColBERT" else name  # PyLate's name for that class.
    if name not in _SENTENCE_CLASSES or not hasattr(library, name):
        raise ValueError(f"{folder} holds a {name}, which this sentence-transformers cannot open.")
    return getattr(library, name)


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
        require_known_class(folder, config.get("architectures") or (), config)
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
