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

from asp.checkpoint.files import entry_file, weight_map
from asp.checkpoint.format import CONFIG, INDEX, WEIGHTS

_STAGE = ".asp-saving"
_SHARD = re.compile(r"model(-asp\d+)?-\d{5}-of-\d{5}\.safetensors")


@contextlib.contextmanager
def staged(folder: Path, *, is_compressed: bool) -> Iterator[Path]:
    """Yields an empty folder, whose content moves into `folder` if the block succeeds."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a checkpoint is a folder.")
    is_new, stage = not folder.exists(), folder / _STAGE
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        shutil.rmtree(stage, ignore_errors=True)  # left by a save that was killed
        stage.mkdir()
        try:
            yield stage
            _commit(stage, folder, is_compressed)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def free_shard_names(folder: Path, count: int) -> list[str]:
    """Names that no file in `folder` has; but a single shard replaces its namesake in one step."""
    if count == 1:
        return [WEIGHTS]
    for attempt in itertools.count():
        stem = f"model-asp{attempt}" if attempt else "model"
        names = [f"{stem}-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
        if not any(os.path.lexists(folder / name) for name in names):
            break
    return names


def _commit(stage: Path, folder: Path, is_compressed: bool) -> None:
    entry = WEIGHTS if (stage / WEIGHTS).exists() else INDEX
    names = [path.relative_to(stage) for path in sorted(stage.rglob("*")) if path.is_file()]
    stale = _weight_files(folder) - {str(name) for name in names}
    if entry_file(folder) is not None:  # the old weights must not go before the new are on disk
        for name in names:
            with (stage / name).open("rb+") as file:
                os.fsync(file.fileno())
    for name in names:
        is_weights = str(name) in (WEIGHTS, INDEX) or _SHARD.fullmatch(str(name))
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
    if is_compressed:
        move_in(CONFIG)
    move_in(entry)
    for old in sorted(stale, key=lambda name: name not in (WEIGHTS, INDEX)):
        (folder / old).unlink(missing_ok=True)
    move_in(CONFIG)


def _weight_files(folder: Path) -> set[str]:
    """The present checkpoint's files, and shards that an interrupted save left."""
    listed: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        listed = {name for name in weight_map(folder / INDEX).values() if Path(name).name == name}
    return {WEIGHTS, INDEX} | {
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
