"""The model that a command works on, from whichever library, and the way back into its folder."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from asp.checkpoint.files import entry_file, read_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.saving import Snapshot, save_module
from asp.checkpoint.side_files import TOKENIZER_FILES, copy_side_files
from asp.checkpoint.stored import Stored
from asp.cli.convert import report_saved, size_on_disk
from asp.cli.sources import locate, quieten
from asp.folders.components import components_of, rewrite
from asp.folders.destination import Destination
from asp.folders.libraries import (
    DIFFUSERS,
    SENTENCE_TRANSFORMERS,
    TIMM,
    TRANSFORMERS,
    import_library,
    library_of,
)
from asp.hf.sentence_modules import add_pooling_hook, is_pooled


class NoTokenizerError(ValueError):
    pass


@dataclass
class LoadedModel:
    folder: Path
    library: str
    model: Any  # what is pruned: of a pipeline its denoiser, of a SentenceTransformer its encoder
    component: Path  # the folder of that model
    pipeline: Any = None
    unused_keys: Sequence[str] = ()  # stored, and not part of the model's class
    # Where the user keeps the model. For an adapter, `folder` is a temporary merged copy.
    sources: Sequence[Path] = ()

    @property
    def is_transformer(self) -> bool:
        return self.library in (TRANSFORMERS, SENTENCE_TRANSFORMERS)

    @property
    def kind(self) -> str:
        return type(self.pipeline or self.model).__name__

    @property
    def dtype(self) -> torch.dtype:
        floats = (each.dtype for each in self.model.parameters() if each.is_floating_point())
        return getattr(self.model, "dtype", None) or next(floats, torch.float32)

    def tokenizer(self) -> Any:
        from asp.hf import SparseAutoTokenizer

        try:
            if not any(any(self.component.glob(each)) for each in TOKENIZER_FILES):
                raise FileNotFoundError("no such files")
            return SparseAutoTokenizer.from_pretrained(self.component, trust_remote_code=False)
        except Exception as error:  # tokenizers raises plain ones
            raise NoTokenizerError(
                f"{self.sources[0]} has no tokenizer that opens ({error}). Save one there with "
                "save_pretrained."
            ) from error

    def parameter_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def reopen(self, options: argparse.Namespace) -> LoadedModel:
        """Load a second copy from the files, as a reference for measuring the changed one."""
        reference = _open_folder(self.folder, options.source, options)
        reference.sources = self.sources
        use_final_outputs(reference)
        return reference

    def save(self, destination: Destination, shard_bytes: int, original_bytes: int) -> None:
        """Write the model with its other files, and print its size beside `original_bytes`."""
        write, target = functools.partial(self._write, shard_bytes), destination.folder
        with destination.writing():
            rewrite(self.folder, target, [self.component], write)
        written = target / self.component.relative_to(self.folder)
        report_saved(target, size_on_disk(written), original_bytes)

    def _write(self, shard_bytes: int, source: Path, target: Path) -> None:
        from asp.hf.saving import save

        add_files = functools.partial(copy_side_files, source)
        if self.is_transformer:
            save(self.model, target, shard_bytes, add_files, self._other_heads())
        else:
            config = read_json(source / CONFIG)
            save_module(Snapshot(self.model), target, shard_bytes, config, add_files)

    def _other_heads(self) -> list[Stored]:
        """Such as BERT's pooler in a masked language model, which another class would load."""
        is_readable = self.unused_keys and entry_file(self.component)
        tensors = Checkpoint(self.component).tensors if is_readable else {}
        if lost := [k for k in self.unused_keys if k not in tensors and k.endswith(".weight")]:
            warnings.warn(
                f"{len(lost)} weights that {self.kind} does not use, such as {lost[0]!r}, are left "
                "out. Keep the source if you need them.",
                stacklevel=1,
            )
        stored = (tensors[key] for key in self.unused_keys if key in tensors)
        # Old checkpoints hold attention masks under that name.
        return [each for each in stored if not (each.name.endswith(".bias") and each.shape[2:])]


def open_model(source: str, options: argparse.Namespace) -> LoadedModel:
    located = locate(source, with_pickles=True)
    quieten()
    from asp.hf.adapters import resolve_adapter

    may_densify = options.command in ("prune", "compare")  # Neither saves the dense merge.
    with contextlib.ExitStack() as stack:
        folder, sources = stack.enter_context(resolve_adapter(located, may_densify=may_densify))
        opened = _open_folder(folder, source, options)
        opened.sources = sources
        weakref.finalize(opened, stack.pop_all().close)  # The folder lasts as long as `opened`.
    return opened


def _open_folder(folder: Path, source: str, options: argparse.Namespace) -> LoadedModel:
    from asp.hf import SparseAutoModel, libraries

    library, dtype = library_of(folder), options.dtype and getattr(torch, options.dtype)
    if library in (TIMM, DIFFUSERS):
        import_library(library)
        quieten()
        whole = libraries.load_model(folder, dtype=dtype)
        if isinstance(whole, torch.nn.Module):
            return LoadedModel(folder, library, whole, folder)
        denoisers = libraries.DENOISERS
        name = next((each for each in denoisers if getattr(whole, each, None) is not None), None)
        if name is None:
            raise ValueError(
                f"{type(whole).__name__} has no {' or '.join(denoisers)}. Name the subfolder of "
                "the model that you mean."
            )
        whole.set_progress_bar_config(disable=True)
        component = folder / name if (folder / name).is_dir() else folder
        return LoadedModel(folder, library, getattr(whole, name), component, whole)
    component = components_of(folder)[0]
    config = read_json(component / CONFIG) if (component / CONFIG).is_file() else {}
    if "model_type" not in config:
        raise ValueError(f"{source} holds no transformer. Call asp.prune_model on it in Python.")
    is_embedder = library == SENTENCE_TRANSFORMERS and is_pooled(folder)
    # An embedder's config may still name the class with the head that it was pretrained with.
    named = config.get("architectures") or ()
    bare = [name for name in named if not re.search("For[A-Z]|LMHead", name)]
    more: dict[str, Any] = {"architectures": bare} if is_embedder else {}
    if not is_embedder:
        libraries.require_known_class(folder, named, config)
    model, info = SparseAutoModel.from_pretrained(
        component, dtype=dtype, output_loading_info=True, trust_remote_code=False, **more
    )
    unread = ("pooler.",) if is_embedder else ()
    if missing := [key for key in info["missing_keys"] if not key.startswith(unread)]:
        raise ValueError(f"{folder} lacks {min(missing)!r}, which {type(model).__name__} needs.")
    return LoadedModel(
        folder, library, model, component, unused_keys=sorted(info["unexpected_keys"])
    )


def open_to_measure(source: str, options: argparse.Namespace) -> LoadedModel:
    """Open the model on `--device`, with `use_final_outputs` applied."""
    opened = open_model(source, options)
    (opened.pipeline or opened.model).to(options.device)
    use_final_outputs(opened)
    return opened


def use_final_outputs(opened: LoadedModel) -> RemovableHandle | None:
    """Add a hook that makes the model return what its users read: logits or sentence embeddings."""
    model: torch.nn.Module = opened.model
    if opened.library == TIMM and getattr(model, "num_classes", None):
        return model.register_forward_hook(lambda _, __, logits: {"logits": logits})
    if opened.library == SENTENCE_TRANSFORMERS:
        return add_pooling_hook(model, opened.folder)
    return None


def parse_device(name: str) -> torch.device:
    try:
        return torch.ones(1, device=name).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"--device {name} cannot be used ({cause}). Try --device cpu.") from error
