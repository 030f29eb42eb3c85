"""Finds the checkpoints in a model's folder, and copies the folder with new ones in their place.

A *component* is one checkpoint. Most folders are a single component, but diffusers pipelines and
some sentence-transformers models have one in each of several subfolders.

A checkpoint's *entry file* is its single safetensors file, or the JSON index of several. *Side
files* are a model's other files, such as its tokenizer and model card.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from asp.checkpoint.files import entry_file
from asp.checkpoint.metadata import CONFIG, ENTRY_FILES
from asp.checkpoint.staging import staged
from asp.folders import side_files
from asp.folders.side_files import MODULES, OTHER_WEIGHTS, PIPELINE, TOKENIZER_FILES


def components_of(source: Path) -> list[Path]:
    """Return the path of each component of a folder or weights file. Usually it is `[source]`."""
    # `ENTRY_FILES` are the standard names of entry files, such as model.safetensors.
    if source.name in ENTRY_FILES and source.is_file():
        # If a config or a tokenizer is beside the file, take the whole folder; otherwise the file.
        is_model_folder = any(any(source.parent.glob(glob)) for glob in (CONFIG, *TOKENIZER_FILES))
        return [source.parent if is_model_folder else source]
    return list(filter(entry_file, _component_subfolders(source))) or [source]


def rewrite_folder(
    source: Path, target: Path, components: Sequence[Path], write: Callable[[Path, Path], None]
) -> None:
    """Call `write(component, its folder in target)` for each component, and copy the other files.

    `write` must copy the files that are in the component's own folder.
    """
    # Unless the components are subfolders of `source`, there is just one, and it fills `target`.
    if components[0].parent != source or components[0] == source:
        return write(components[0], target)
    for component in components:
        write(component, target / component.name)
    if source.samefile(target):
        return
    # `stage` is a temporary subfolder, whose files move into `target` if the block succeeds.
    with staged(target) as stage:
        for name, file in copied_files(source, target).items():
            if source / name.parts[0] not in components:
                side_files.copy_to_stage(file, stage, name)


def copied_files(source: Path, target: Path) -> dict[Path, Path]:
    """Map each relative path that `rewrite_folder` may copy into `target` to its source file."""
    if source.is_file():
        (source,) = components_of(source)
    if not source.is_dir():
        return {}
    files = list(side_files.side_files(source, target))
    for subfolder in _component_subfolders(source):
        if not target.resolve().is_relative_to(subfolder.resolve()):
            files += _files_to_copy(subfolder)
    return {file.relative_to(source): file for file in files}


def _files_to_copy(folder: Path) -> Iterator[Path]:
    """Yield a subfolder's files, except hidden ones.

    If the subfolder has safetensors weights, weights in other formats such as .bin are skipped too.
    """
    skipped = (".*", *(OTHER_WEIGHTS if entry_file(folder) else ()))
    for file in filter(Path.is_file, sorted(folder.rglob("*"))):
        names = file.relative_to(folder).parts
        if not any(side_files.matches_any(name, skipped) for name in names):
            yield file


def _component_subfolders(source: Path) -> list[Path]:
    """Return the subfolders if the model is spread over them, and otherwise an empty list."""
    # `MODULES` (modules.json) marks a sentence-transformers folder, and `PIPELINE`
    # (model_index.json) a diffusers pipeline. `CONFIG` is config.json.
    has_no_main_model = (source / MODULES).is_file() and not (source / CONFIG).is_file()
    is_spread = (source / PIPELINE).is_file() or has_no_main_model
    return list(filter(Path.is_dir, sorted(source.glob("[!.]*")))) if is_spread else []
