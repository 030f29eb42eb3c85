"""Loads a model folder of any supported library, and saves the changed model in the same layout.

The libraries are transformers, timm, sentence-transformers and diffusers. The `asp` command works
on all of them through `LoadedModel`, so loading here also silences the libraries' own logging.

A folder may hold several models in subfolders, as a diffusers pipeline does. Each is a *component*.
A pipeline's *denoiser* is its U-Net or transformer. An *embedder* is a sentence-transformers model
that pools the output of a transformers *encoder* into one vector. *Side files* are all of a
folder's files but the weights.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from torch import nn
from torch.utils.hooks import RemovableHandle

from asp._text import first_line
from asp.checkpoint.files import entry_file, read_json, read_optional_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.stored import Stored
from asp.folders.components import components_of, rewrite_folder
from asp.folders.destination import Destination
from asp.folders.libraries import DIFFUSERS, SENTENCE_TRANSFORMERS, TIMM, import_library, library_of
from asp.folders.modules import save_module
from asp.folders.side_files import TOKENIZER_FILES, copy_side_files
from asp.hf import hub, libraries, saving
from asp.hf.adapters import resolve_adapter
from asp.hf.auto import SparseAutoModel, SparseAutoTokenizer
from asp.hf.sentence_modules import add_pooling_hook, is_pooled
from asp.hf.stand_in import stand_in_for
from asp.runtime import archive

_HAS_HEAD = re.compile("For[A-Z]|LMHead")  # As in BertForMaskedLM and GPT2LMHeadModel.


class NoTokenizerError(ValueError):
    """The model's folder has no tokenizer, or one that fails to load."""


@dataclass
class LoadedModel:
    """A model, and what is needed to feed it data and to save it again."""

    folder: Path  # The folder that was loaded. For a PEFT adapter, a temporary merged copy.
    library: str
    # The module to prune: the whole model, a pipeline's denoiser, or an embedder's encoder.
    model: Any
    component: Path  # The folder with that module's files: `folder`, or one of its subfolders.
    pipeline: Any = None  # The diffusers pipeline that contains `model`, if there is one.
    unused_keys: Sequence[str] = ()  # Tensors in the checkpoint that the model's class lacks.
    sources: Sequence[Path] = ()  # The user's folders: the model's, or an adapter's and its base's.
    requested_dtype: torch.dtype | None = None  # None means the checkpoint's own dtype.

    @property
    def is_transformer(self) -> bool:
        """Whether `model` is a `transformers.PreTrainedModel`."""
        return self.library not in (TIMM, DIFFUSERS)

    @property
    def class_name(self) -> str:
        return type(self.pipeline or self.model).__name__

    @property
    def dtype(self) -> torch.dtype:
        floats = (tensor.dtype for tensor in self.model.parameters() if tensor.is_floating_point())
        return getattr(self.model, "dtype", None) or next(floats, torch.float32)

    def tokenizer(self) -> Any:
        """Load the model's tokenizer, or raise a `NoTokenizerError`."""
        try:
            # Without any files, transformers may build an empty tokenizer instead of failing.
            if not any(any(self.component.glob(pattern)) for pattern in TOKENIZER_FILES):
                raise FileNotFoundError("no tokenizer files")
            return SparseAutoTokenizer.from_pretrained(self.component, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises bare `Exception`s.
            raise NoTokenizerError(
                f"{self.sources[0]} has no tokenizer that loads ({error}). Save one there with "
                "save_pretrained."
            ) from error

    def add_output_hook(self) -> RemovableHandle | None:
        """Make `model` return the output that its users read.

        `asp.compare`, which measures how far two models' outputs differ, then measures that output.

        A timm model's bare tensor gets the name "logits", or "image_embeds" if it has no
        classifier. A sentence embedder's encoder returns the pooled embeddings. Other models need
        no hook, and the result is then None.
        """
        model: nn.Module = self.model
        if self.library == TIMM:
            name = "logits" if getattr(model, "num_classes", None) else "image_embeds"
            return model.register_forward_hook(lambda _, __, output: {name: output})
        if self.library == SENTENCE_TRANSFORMERS:
            return add_pooling_hook(model, self.folder)
        return None

    def for_measuring(self, device: torch.device | str) -> LoadedModel:
        """Move the model or its pipeline to `device`, add the output hook, and return self."""
        (self.pipeline or self.model).to(device)
        self.add_output_hook()
        return self

    def reload(self) -> nn.Module:
        """Load a fresh copy of `model` from its files to the CPU, and call `add_output_hook`."""
        copy: nn.Module = _load(self.folder, self.requested_dtype).for_measuring("cpu").model
        return copy

    def save(self, destination: Destination, shard_bytes: int) -> Path:
        """Save `model` compressed, copy the folder's other files, and return `model`'s folder.

        Compressed means that sparse weights are stored without their zeros. `destination.folder`
        receives the files. `shard_bytes` is the largest size of a weights file.
        """

        def write(source: Path, target: Path) -> None:
            """Save `model` to `target`, with the side files of its original folder, `source`."""
            add_files = functools.partial(copy_side_files, source)
            if self.is_transformer:
                saving.save(self.model, target, shard_bytes, add_files, self._unused_tensors())
            else:
                save_module(self.model, target, shard_bytes, read_json(source / CONFIG), add_files)

        # After a successful save, `writing` deletes what is left of an older model in that folder.
        with destination.writing():
            # This calls `write` for the one component, and copies the rest of the folder.
            rewrite_folder(self.folder, destination.folder, [self.component], write)
        return destination.folder / self.component.relative_to(self.folder)

    def _unused_tensors(self) -> list[Stored]:
        """Return the stored tensors that the model's class lacks, so that saving keeps them.

        For example, a masked language model does not use BERT's pooler, but a classifier that is
        loaded from the same checkpoint does. Only tensors in safetensors files can be copied.
        Unused weights in a pickled checkpoint are lost, with a warning.
        """
        # `entry_file` finds the safetensors file or index. It returns None if there is neither.
        is_readable = self.unused_keys and entry_file(self.component)
        tensors = Checkpoint(self.component).tensors if is_readable else {}
        lost = [key for key in self.unused_keys if key not in tensors and key.endswith(".weight")]
        if lost:
            warnings.warn(
                f"{len(lost)} weights that {self.class_name} does not use, such as {lost[0]!r}, "
                "are not saved. Keep the source model if you need them.",
                stacklevel=1,
            )
        unused = (tensors[key] for key in self.unused_keys if key in tensors)
        # In old checkpoints such as GPT-2's, a "bias" of over two dimensions is an attention mask.
        # It is not learned, so it is dropped.
        return [t for t in unused if not (t.name.endswith(".bias") and len(t.shape) > 2)]


def open_folder(
    folder: Path, *, dtype: torch.dtype | None = None, may_densify: bool = False
) -> LoadedModel:
    """Load the model in `folder` on the CPU. A PEFT adapter is merged into its base model.

    Args:
        folder: A model's or an adapter's folder.
        dtype: The dtype to load the model in. The default is the checkpoint's own.
        may_densify: Allow a merge in which the adapter's update fills the zeros of pruned weights.
    """
    _silence_libraries()
    with contextlib.ExitStack() as stack:
        merged, sources = stack.enter_context(resolve_adapter(folder, may_densify=may_densify))
        loaded = _load(merged, dtype)
        loaded.sources, loaded.requested_dtype = sources, dtype
        # `reload` and `save` read the merged folder, so keep that folder as long as `loaded`.
        weakref.finalize(loaded, stack.pop_all().close)
    return loaded


def open_export_file(path: Path) -> LoadedModel:
    """Load a file from `asp.export`. Its `model` can be run, but it has no layers to change."""
    _silence_libraries()
    model = stand_in_for(archive.read(path), path)
    return LoadedModel(model.folder, library_of(model.folder), model, model.folder, sources=[path])


def download_model(name: str, *, with_pickles: bool) -> Path:
    """Download a model from the hub without logging, and return its cached folder.

    The user may have mistyped a folder's name, so the error mentions both possibilities.
    `with_pickles` allows pickled weights if the model has no safetensors.
    """
    _silence_libraries()
    try:
        return hub.download(name, with_pickles=with_pickles)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{name!r} is not a folder, and could not be downloaded from the hub "
            f"({first_line(error)})"
        ) from error


def _silence_libraries() -> None:
    """Hide the warnings of transformers and diffusers, and their progress bars in log files."""
    for library in filter(None, (transformers, sys.modules.get("diffusers"))):
        library.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            library.logging.disable_progress_bar()


def _load(folder: Path, dtype: torch.dtype | None) -> LoadedModel:
    """Load a folder that holds no adapter, and pick the module to prune."""
    library = library_of(folder)
    if library not in (TIMM, DIFFUSERS):
        return _load_transformer(folder, library, dtype)
    import_library(library)
    _silence_libraries()  # Again, because diffusers has been imported only now.
    whole = libraries.load_model(folder, dtype=dtype)  # A single model, or a pipeline.
    if isinstance(whole, nn.Module):
        return LoadedModel(folder, library, whole, folder)
    whole.set_progress_bar_config(disable=True)
    for name in libraries.DENOISERS:
        if (denoiser := getattr(whole, name, None)) is not None:
            component = folder / name if (folder / name).is_dir() else folder
            return LoadedModel(folder, library, denoiser, component, pipeline=whole)
    raise ValueError(
        f"{type(whole).__name__} has no {' or '.join(libraries.DENOISERS)}. Name the subfolder of "
        "the model that you mean."
    )


def _load_transformer(folder: Path, library: str, dtype: torch.dtype | None) -> LoadedModel:
    """Load a transformers model, or the encoder inside a sentence-transformers model."""
    component = components_of(folder)[0]
    config = read_optional_json(component / CONFIG)
    if "model_type" not in config:
        raise ValueError(f"{folder} holds no transformer. Call asp.prune_model on it in Python.")
    is_embedder = library == SENTENCE_TRANSFORMERS and is_pooled(folder)
    overrides: dict[str, Any] = {}
    if is_embedder:
        # An embedder has no task head, but its config may name a class with one, from pretraining.
        # Drop such names, so that the bare encoder is loaded.
        classes = config.get("architectures") or ()
        overrides["architectures"] = [name for name in classes if not _HAS_HEAD.search(name)]
    else:
        # Raises if transformers lacks the class, as the model would then load without its head.
        libraries.require_known_class(folder, config)
    # `SparseAutoModel` loads the class that the config names, from a dense or compressed
    # checkpoint.
    model, info = SparseAutoModel.from_pretrained(
        component, dtype=dtype, output_loading_info=True, trust_remote_code=False, **overrides
    )
    optional = ("pooler.",) if is_embedder else ()  # An embedder never calls BERT's own pooler.
    if missing := [key for key in info["missing_keys"] if not key.startswith(optional)]:
        raise ValueError(f"{folder} lacks {min(missing)!r}, which {type(model).__name__} needs.")
    unused_keys = sorted(info["unexpected_keys"])
    return LoadedModel(folder, library, model, component, unused_keys=unused_keys)
