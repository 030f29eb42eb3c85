"""Folders that hold a model in several subfolders, as a diffusers pipeline does."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from asp.checkpoint.files import entry_file
from asp.checkpoint.format import CONFIG, ENTRIES
from asp.checkpoint.side_files import MODULES, OTHER_WEIGHTS, TOKENIZER_FILES, copy_side_files
from asp.checkpoint.staging import staged

PIPELINE = "model_index.json"


def components_of(source: Path) -> list[Path]:
    """The checkpoints in `source`; for most models, itself alone."""
    if source.name in ENTRIES and source.is_file():
        # In a model's own folder it stands for that. Elsewhere its neighbours are strangers.
        is_at_home = any(any(source.parent.glob(each)) for each in (CONFIG, *TOKENIZER_FILES))
        return [source.parent if is_at_home else source]
    is_split = (source / PIPELINE).is_file() or (
        (source / MODULES).is_file() and not (source / CONFIG).is_file()
    )
    inside = [each for each in _subfolders(source) if entry_file(each)] if is_split else []
    return inside or [source]


def warn_of_other_model(source: Path, target: Path) -> None:
    own = source if source.is_dir() else source.parent
    for name in (PIPELINE, MODULES):
        if (target / name).exists() and not (own / name).exists():
            warnings.warn(
                f"{target / name} is another model's, and decides how this folder opens. "
                "Delete it, or name another folder.",
                stacklevel=1,
            )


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
        for other in _subfolders(source):
            if other not in components and not target.resolve().is_relative_to(other.resolve()):
                twins = OTHER_WEIGHTS if entry_file(other) else ()
                ignore = shutil.ignore_patterns(".*", *twins)
                shutil.copytree(
                    other, stage / other.name, ignore=ignore, copy_function=shutil.copyfile
                )
        copy_side_files(source, stage, with_subfolders=False)


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.glob("[!.]*")) if each.is_dir()]
