"""Replace a folder's checkpoint so that, at every moment, one whole set of weights is in force.

Everything is written into a hidden folder first. New shards then move in beside the old ones,
under names of their own, and one rename or removal switches readers over.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from asp.checkpoint.config import is_compressed
from asp.checkpoint.files import entry_file, read_json, weight_map
from asp.checkpoint.metadata import CONFIG, DIFFUSERS_STEM, ENTRIES, INDEX_END, STEM, WEIGHTS_END

_STAGE = ".asp-saving"
_SHARD = re.compile(rf"({STEM}|{DIFFUSERS_STEM})(-asp\d+)?-\d{{5}}-of-\d{{5}}\.safetensors")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose content moves into `folder` if the block succeeds."""
    nearest_folder(folder)
    is_new, stage = not folder.exists(), folder / _STAGE
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        shutil.rmtree(stage, ignore_errors=True)  # left by a save that was killed
        stage.mkdir()
        try:
            yield stage
            _commit(stage, folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def nearest_folder(folder: Path) -> Path:
    """`folder`, or the one that it would be made in. Raises where a file is in the way."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and a checkpoint is a folder.")
    return nearest


def free_shard_names(folder: Path, stem: str, count: int) -> list[str]:
    """Names that no file in `folder` has; but a single shard replaces its namesake in one step."""
    if count == 1:
        return [stem + WEIGHTS_END]
    for attempt in itertools.count():
        own = f"{stem}-asp{attempt}" if attempt else stem
        names = [f"{own}-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
        if not any(os.path.lexists(folder / name) for name in names):
            break
    return names


def _commit(stage: Path, folder: Path) -> None:
    entry = next((name for name in ENTRIES if (stage / name).exists()), ENTRIES[0])
    names = [path.relative_to(stage) for path in sorted(stage.rglob("*")) if path.is_file()]
    stale = _weight_files(folder) - {str(name) for name in names}
    if entry_file(folder) is not None:  # the old weights must not go before the new are on disk
        for name in names:
            with (stage / name).open("rb+") as file:
                os.fsync(file.fileno())
    for name in names:
        is_weights = str(name) in ENTRIES or _SHARD.fullmatch(str(name))
        forerunners = (folder / each for each in (name, *(sorted(stale) if is_weights else ())))
        if (forerunner := next(filter(Path.is_file, forerunners), None)) is not None:
            shutil.copymode(forerunner, stage / name)

    def move_in(name: str | Path) -> None:
        if (stage / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(stage / name, folder / name)

    for name in names:
        if str(name) not in (entry, CONFIG):
            move_in(name)
    # A config that announces compression also opens dense weights, but not the other way round.
    if (stage / CONFIG).is_file() and is_compressed(read_json(stage / CONFIG)):
        move_in(CONFIG)
    move_in(entry)
    for old in sorted(stale, key=lambda name: name not in ENTRIES):
        (folder / old).unlink(missing_ok=True)
    move_in(CONFIG)


def _weight_files(folder: Path) -> set[str]:
    """The present checkpoint's files, and shards that an interrupted save left."""
    listed: set[str] = set()
    for stem in (STEM, DIFFUSERS_STEM):
        with contextlib.suppress(OSError, ValueError):
            listed.update(weight_map(folder / (stem + INDEX_END)).values())
    return {*ENTRIES} | {
        path.name
        for path in folder.glob("*.safetensors")
        if path.name in listed or _SHARD.fullmatch(path.name)
    }


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Processes that save to one folder take turns, where the system has locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
