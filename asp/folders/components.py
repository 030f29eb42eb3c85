"""Folders that hold a model in several subfolders, as a diffusers pipeline does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from asp.checkpoint.files import entry_file
from asp.checkpoint.metadata import CONFIG, ENTRIES
from asp.checkpoint.side_files import (
    MODULES,
    OTHER_WEIGHTS,
    PIPELINE,
    TOKENIZER_FILES,
    side_files,
    stage_copy,
)
from asp.checkpoint.staging import staged


def components_of(source: Path) -> list[Path]:
    """The checkpoints in `source`; for most models, itself alone."""
    if source.name in ENTRIES and source.is_file():
        # If a config or a tokenizer is beside the file, take the whole folder; otherwise only it.
        is_at_home = any(any(source.parent.glob(each)) for each in (CONFIG, *TOKENIZER_FILES))
        return [source.parent if is_at_home else source]
    inside = [each for each in _subfolders(source) if entry_file(each)] if _is_split(source) else []
    return inside or [source]


def rewrite(
    source: Path, target: Path, components: Sequence[Path], write: Callable[[Path, Path], None]
) -> None:
    """`write(component, folder)` for each of `components`, and copy the rest of `source`."""
    if components[0].parent != source or components[0] == source:
        return write(components[0], target)
    for component in components:
        write(component, target / component.name)
    if source.samefile(target):
        return
    with staged(target) as stage:
        for name, file in copied_files(source, target).items():
            if source / name.parts[0] not in components:
                stage_copy(file, stage, name)


def copied_files(source: Path, target: Path) -> dict[Path, Path]:
    """The files that `rewrite` may copy from `source`, by their paths relative to `target`."""
    if source.is_file():
        (source,) = components_of(source)
    if not source.is_dir():
        return {}
    files = list(side_files(source, target))
    if _is_split(source):
        for subfolder in _subfolders(source):
            if not target.resolve().is_relative_to(subfolder.resolve()):
                files += _component_files(subfolder)
    return {file.relative_to(source): file for file in files}


def _component_files(folder: Path) -> Iterator[Path]:
    """All but hidden files, and weights in other formats where there are safetensors."""
    skipped = (".*", *(OTHER_WEIGHTS if entry_file(folder) else ()))
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).parts
        if file.is_file() and not any(fnmatch(part, glob) for part in parts for glob in skipped):
            yield file


def _is_split(source: Path) -> bool:
    return (source / PIPELINE).is_file() or (
        (source / MODULES).is_file() and not (source / CONFIG).is_file()
    )


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.glob("[!.]*")) if each.is_dir()]
