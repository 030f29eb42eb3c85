"""Opens a model as an object of the library that wrote its folder.

The libraries are transformers, timm, sentence-transformers and diffusers. A diffusers pipeline
consists of *components*, which are models with a folder each. Its *denoiser* is the component that
runs at every step. A *compressed* checkpoint stores only the entries that pruning kept, or
quantized weights. *Packing* (`asp.pack`) replaces a sparse weight by the compact form that asp's
kernels read.
"""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from asp._compat.sentence_transformers import load_with_encoder
from asp.checkpoint.config import without_compression
from asp.checkpoint.files import entry_file, read_json, read_optional_json
from asp.checkpoint.loading import load
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import DENSE, Checkpoint
from asp.folders import libraries
from asp.folders.components import components_of
from asp.folders.libraries import DIFFUSERS, TIMM, import_library, library_of_config
from asp.folders.modules import prepare_module
from asp.folders.side_files import MODULES, PIPELINE, SENTENCE_CONFIG
from asp.hf import hub
from asp.hf.adapters import resolve_adapter
from asp.hf.auto import SparseAutoModel
from asp.hf.loading import stored_dtype
from asp.hf.stand_in import stand_in_for
from asp.inference.pack import pack
from asp.runtime import archive

DENOISERS = ("unet", "transformer", "prior")  # The names that a pipeline's main model can have.
_SENTENCE_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
# Before a `CrossEncoder` had modules.json, it marked its config with one of these.
_CROSS_ENCODER_SETTINGS = ("sentence_transformers", "sbert_ce_default_activation_function")


def load_model(
    name: str | os.PathLike[str], *, packed: bool = False, dtype: torch.dtype | None = None
) -> Any:
    """Open a model of transformers, timm, sentence-transformers or diffusers as its own class.

    The model is on the CPU and in evaluation mode. Its pruned weights have their masks, which mark
    the kept entries. A PEFT adapter is merged into its base model. Custom code that comes with a
    model is never run.

    Args:
        name: A folder or a hub name, dense or compressed. It may also be a file from `asp.export`,
            which the result then runs. Open only exports that you trust, as they hold machine code.
            For `transformers.pipeline`, also pass the result's `tokenizer` or its `processor`.
        packed: Apply `asp.pack` to the pruned weights, for inference in less memory.
        dtype: Defaults to the stored dtype. For a pipeline, that is the dtype of its denoiser.
    """
    if archive.names_export(name):
        if packed or dtype:
            raise ValueError("packed and dtype do not apply to an export, which is compiled.")
        return open_export(archive.read(Path(name)), Path(name))
    # `with_pickles` downloads PyTorch's pickled weights if the model has no safetensors.
    folder = hub.download(os.fspath(name), with_pickles=True)
    # `readable` is `folder`, or a temporary folder with the whole model and no adapter files.
    # `sources` lists `folder`, and then the base model's folder if an adapter was merged.
    with resolve_adapter(folder) as (readable, sources):
        model = _load_folder(readable, packed, dtype)
    if readable != folder and isinstance(model, transformers.PreTrainedModel):
        # `name_or_path` names the temporary folder of the merged adapter, which is now deleted. A
        # later save copies the tokenizer from that path, so name a folder that has one.
        with_tokenizer = (source for source in sources if any(source.glob("tokenizer*")))
        model.name_or_path = model.config.name_or_path = str(next(with_tokenizer, folder))
    return model


def open_export(export: archive.LoadedExport, path: Path, ranks: bool = False) -> Any:
    """Return an object of the model's own library, which runs the export.

    A classifier becomes a `CrossEncoder` if sentence-transformers saved it, or with `ranks`.
    """
    encoder = stand_in_for(export, path)
    if MODULES in export.side_files:
        model_class = _sentence_class(encoder.folder)
    elif ranks or (
        type(encoder).__name__.endswith("ForSequenceClassification")
        and any(hasattr(encoder.config, key) for key in _CROSS_ENCODER_SETTINGS)
    ):
        model_class = import_library(libraries.SENTENCE_TRANSFORMERS).CrossEncoder
    else:
        return encoder
    model = load_with_encoder(model_class, encoder.folder, encoder).eval()
    model.save = encoder.save_pretrained  # Refuse before any file is written.
    if (text := export.manifest.get("text")) is not None:
        model.max_seq_length = min(model.max_seq_length, text["max_tokens"] or math.inf)
        if text["skips_padding"]:  # Only padding on the right is free.
            model.tokenizer.padding_side = "right"
    return model


def require_known_class(folder: Path, config: dict[str, Any]) -> None:
    """Raise if transformers lacks the model's class, as it would then load it without its head."""
    architectures = config.get("architectures") or ()
    custom = [str(path).rpartition(".")[2] for path in config.get("auto_map", {}).values()]
    is_known = any(hasattr(transformers, name) or name in custom for name in architectures)
    if architectures and not is_known:
        raise ValueError(
            f"{folder} holds a {architectures[0]}, which transformers lacks, so the model would "
            f'lose its head. Name its class under "architectures" in {CONFIG}, upgrade '
            "transformers, or build the model in Python."
        )


def _load_folder(folder: Path, packed: bool, dtype: torch.dtype | None) -> Any:
    """Load a folder without an adapter: an embedding model, a pipeline, or a single model."""
    if libraries.library_of(folder) == libraries.SENTENCE_TRANSFORMERS:
        options = {"dtype": dtype or "auto"}
        model = _sentence_class(folder)(str(folder), device="cpu", model_kwargs=options).eval()
        return pack(model) if packed else model
    if not (folder / PIPELINE).is_file():  # model_index.json, which lists a pipeline's components.
        return _load_component(folder, packed, dtype)
    loaded = {}
    # The denoiser comes first, because its dtype is the default for the other components.
    for component in sorted(components_of(folder), key=lambda path: path.name not in DENOISERS):
        # Only diffusers' own models are loaded here. The pipeline loads its transformers models
        # itself, also compressed ones, as asp registers its own loader with `from_pretrained`.
        if library_of_config(read_optional_json(component / CONFIG)) == DIFFUSERS:
            model = _load_component(component, packed, dtype)
            loaded[_name_in_pipeline(component, folder)], dtype = model, dtype or model.dtype
    pipeline_class = import_library(DIFFUSERS).DiffusionPipeline
    return pipeline_class.from_pretrained(folder, dtype=dtype, **loaded)


def _sentence_class(folder: Path) -> Any:
    """Return the sentence-transformers class that saved the model, as only it keeps the head."""
    library = import_library(libraries.SENTENCE_TRANSFORMERS)
    name = read_optional_json(folder / SENTENCE_CONFIG).get("model_type") or "SentenceTransformer"
    name = "MultiVectorEncoder" if name == "ColBERT" else name  # PyLate's name for that class.
    if name not in _SENTENCE_CLASSES or not hasattr(library, name):
        raise ValueError(f"{folder} holds a {name}, which this sentence-transformers cannot open.")
    return getattr(library, name)


def _name_in_pipeline(component: Path, folder: Path) -> str:
    """Return the name under which the pipeline in `folder` takes this component as an argument."""
    if component != folder:
        return component.name
    # An old pipeline keeps its only model in the top folder, so the name is looked up by class.
    wanted = [DIFFUSERS, read_json(folder / CONFIG).get("_class_name")]
    listed = read_json(folder / PIPELINE).items()
    return next((name for name, library_and_class in listed if library_and_class == wanted), "unet")


def _load_component(folder: Path, packed: bool, dtype: torch.dtype | None) -> Any:
    """Load a single model of transformers, timm or diffusers."""
    config = read_json(folder / CONFIG)
    if (library := library_of_config(config)) not in (TIMM, DIFFUSERS):
        require_known_class(folder, config)
        # This is asp's loader for transformers models, dense or compressed.
        return SparseAutoModel.from_pretrained(
            folder, packed=packed, dtype=dtype, trust_remote_code=False
        )
    # `entry_file` finds the safetensors file or index. It returns None for pickled weights.
    checkpoint = Checkpoint(folder) if entry_file(folder) else None
    compressed = checkpoint if checkpoint and checkpoint.format != DENSE else None
    if dtype is None and checkpoint is not None:
        dtype = stored_dtype(checkpoint)  # The commonest, if that is a float of 16 bits or more.
    if library == TIMM:
        timm = import_library(TIMM)
        model = timm.create_model(f"local-dir:{folder}", pretrained=not compressed).to(dtype)
    elif compressed:
        model = _diffusers_class(config).from_config(without_compression(config)).to(dtype)
    else:
        model = _diffusers_class(config).from_pretrained(folder, dtype=dtype)
    if compressed:
        # The model has random weights so far. `prepare_module` matches the stored tensors to its
        # parameters, and `load` fills those in.
        load(model, compressed, prepare_module, packed=packed)
    return model.eval()


def _diffusers_class(config: dict[str, Any]) -> Any:
    """Return the diffusers model class that the config names."""
    diffusers = import_library(DIFFUSERS)
    model_class = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise ValueError(f"diffusers has no model {config['_class_name']!r}. Upgrade diffusers.")
    return model_class
