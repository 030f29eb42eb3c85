"""Replaces a folder's checkpoint atomically: a reader always finds one whole set of weights.

A save writes all its files into a hidden subfolder, the *stage*. The new shards (safetensors files)
then move in beside the old ones, under names that are not yet taken. Readers start from the *entry
file*, which is the JSON index of the shards, or the only shard. Moving the new entry file in
therefore switches readers to the new weights. Readers try the names in `ENTRY_FILES` in order. If
an old entry file has an earlier name than the new one, the switch comes when the old file is
deleted.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from asp._scratch import flush_to_disk, locked
from asp.checkpoint.config import is_compressed
from asp.checkpoint.files import entry_file, read_optional_json, weight_map
from asp.checkpoint.metadata import CONFIG, ENTRY_FILES, INDEX_END, STEMS, WEIGHTS_END

_STAGE = ".asp-saving"
# A stem is the start of a weights file's name, such as "model" in "model.safetensors".
_SHARD_NAME = re.compile(rf"({'|'.join(STEMS)})(-asp\d+)?-\d{{5}}-of-\d{{5}}\.safetensors")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty subfolder of `folder`, whose files move into `folder` if the block succeeds.

    Concurrent saves into one folder wait for each other, if the file system supports locks.
    """
    nearest_existing_folder(folder)  # Raises a clear error if a file is in the way.
    is_new, stage = not folder.exists(), folder / _STAGE
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder.resolve()):
        shutil.rmtree(stage, ignore_errors=True)  # A save that was killed leaves its stage behind.
        stage.mkdir()
        try:
            yield stage
            _commit(stage, folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def nearest_existing_folder(folder: Path) -> Path:
    """Return `folder` or its closest ancestor that exists, and raise if that is a file."""
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, but a checkpoint must be a folder.")
    return nearest


def unused_shard_names(folder: Path, stem: str, count: int) -> list[str]:
    """Return file names for `count` new shards that overwrite none of the old shards in `folder`.

    A single shard always gets the standard name, because one rename replaces that file atomically.
    """
    if count == 1:
        return [stem + WEIGHTS_END]
    for attempt in itertools.count():
        start = f"{stem}-asp{attempt}" if attempt else stem
        names = [f"{start}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        if not any(os.path.lexists(folder / name) for name in names):
            break
    return names


def _commit(stage: Path, folder: Path) -> None:
    """Move the staged files into `folder`, in an order that may be interrupted at any step."""
    entry = next((name for name in ENTRY_FILES if (stage / name).exists()), ENTRY_FILES[0])
    names = [str(path.relative_to(stage)) for path in sorted(stage.rglob("*")) if path.is_file()]
    stale = _old_weight_files(folder) - set(names)
    has_old_weights = entry_file(folder) is not None
    for name in names:
        if has_old_weights:  # The new files must be safely on disk before the old ones are deleted.
            flush_to_disk(stage / name)
        # A new file inherits the permissions of the old file of the same name. A weights file with
        # a new name inherits those of an old weights file.
        is_weights = name in ENTRY_FILES or _SHARD_NAME.fullmatch(name)
        replaced = (folder / old for old in (name, *(sorted(stale) if is_weights else ())))
        if predecessor := next(filter(Path.is_file, replaced), None):
            shutil.copymode(predecessor, stage / name)

    def move_in(name: str) -> None:
        if (stage / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(stage / name, folder / name)

    for name in names:
        if name not in (entry, CONFIG):
            move_in(name)
    # config.json says whether the weights are compressed, that is, stored without their zeros.
    # Dense weights load under either kind of config, but compressed weights need one that says so.
    # Such a config therefore moves in before the weights, and any other moves in last.
    if is_compressed(read_optional_json(stage / CONFIG)):
        move_in(CONFIG)
    move_in(entry)
    # Readers may prefer an old entry file with another name to the new one. Delete old entry files
    # first, so that no reader finds an index whose shards are gone.
    for old in sorted(stale, key=lambda name: name not in ENTRY_FILES):
        (folder / old).unlink(missing_ok=True)
    move_in(CONFIG)


def _old_weight_files(folder: Path) -> set[str]:
    """Return the file names of the current checkpoint, and of shards from an interrupted save."""
    listed: set[str] = set()
    for stem in STEMS:
        with contextlib.suppress(OSError, ValueError):
            listed.update(weight_map(folder / (stem + INDEX_END)).values())
    present = (path.name for path in folder.glob("*.safetensors"))
    shards = (name for name in present if name in listed or _SHARD_NAME.fullmatch(name))
    return {*ENTRY_FILES, *shards}
