"""The folder that a command writes, and the rules that keep it from destroying other files.

Each command lists the files that it wrote, with their checksums, in a hidden file in the folder.
A later command replaces or deletes a file only if that list still describes it, or if the user
gave `--overwrite`.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from asp.checkpoint.files import entry_of, find_shards, read_json, write_json
from asp.checkpoint.side_files import ADAPTER_FILES, is_prose, model_files
from asp.checkpoint.staging import nearest_folder
from asp.folders.components import components_of, copied_files

RECORD, _RECORD_VERSION = ".asp-files.json", 1


def require_writable(folder: Path) -> None:
    if not os.access(nearest := nearest_folder(folder), os.W_OK):
        raise PermissionError(f"{nearest} cannot be written to. Name another folder.")


class Destination:
    """Creating one raises if writing the model there would destroy files without permission.

    Args:
        folder: Where the command writes.
        model: The folder or weights file that the result is made from.
        sources: Where the user keeps that model. This differs from `model` for an adapter.
        is_lossless: Whether the source can be recovered from the result.
        overwrite: The `--overwrite` flag.
    """

    def __init__(
        self,
        folder: Path,
        model: Path,
        sources: Sequence[Path],
        *,
        is_lossless: bool,
        overwrite: bool,
    ) -> None:
        self.folder, self._is_lossless, self._overwrite = folder, is_lossless, overwrite
        self._source_files = {file.resolve() for source in sources for file in _files_of(source)}
        self._copies = {folder / name: file for name, file in copied_files(model, folder).items()}
        subfolders = [folder / part.name for part in components_of(model) if part.parent == model]
        self._checkpoint_folders = subfolders or [folder]
        self._model_folders = {folder, *subfolders, *(file.parent for file in self._copies)}
        at_risk = {*self._model_files(), *self._recorded_files()}
        self.replaces_source = any(map(self._is_source_file, at_risk))
        self._is_in_place = self.replaces_source and (
            sources[0].is_file() or folder.samefile(sources[0])
        )
        self._replaceable_files()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Write the model in this block. If that succeeds, the rest of the old one is deleted."""
        old = self._replaceable_files()  # Checked again, because hours may have passed.
        # A model that is converted in place stays protected, as it may be the user's only copy.
        stays_protected = self._is_in_place and not self._model_files() <= self._recorded_files()
        before = {file: _stamp(file) for file in self._affected_files()}
        yield
        written = {file for file in self._affected_files() if _stamp(file) != before.get(file)}
        for file in old - written:
            file.unlink(missing_ok=True)
            if is_prose(file) and file in self._copies:  # Saving left the old README in place.
                shutil.copyfile(self._copies[file], file)
                written.add(file)
            elif not any(file.parent.iterdir()):
                file.parent.rmdir()
        if not stays_protected:
            self._write_record(written | self._recorded_files())

    def _replaceable_files(self) -> set[Path]:
        """Return the files that must not outlive this command, or raise if any is protected."""
        if self.replaces_source and not (self._is_in_place and self._is_lossless):
            self._require_overwrite(
                f"{self.folder} holds the source model, which the result could not restore."
            )
        if self._is_in_place:
            return self._replaceable_files_in_place()
        recorded = self._recorded_files()
        foreign = {file for file in self._affected_files() - recorded if not is_prose(file)}
        if foreign:
            self._refuse_foreign(foreign)
        return recorded | foreign

    def _replaceable_files_in_place(self) -> set[Path]:
        present = self._model_files()
        if not self._is_lossless:
            # The result includes the adapter, so a loader must not apply that a second time.
            return {file for file in present if file.name in ADAPTER_FILES}
        # Saving deletes every safetensors checkpoint in the folder, not only the one that was read.
        unread = {
            file
            for file in present
            if file.suffix == ".safetensors"
            and file.parent in self._checkpoint_folders
            and file.name not in ADAPTER_FILES
            and not self._is_source_file(file)
        }
        if unread:
            self._refuse_foreign(unread)
        return set()

    def _refuse_foreign(self, files: set[Path]) -> None:
        names = sorted(str(file.relative_to(self.folder)) for file in files)
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        self._require_overwrite(
            f"{self.folder} holds files that this command would replace or delete, and that no "
            f"asp command wrote in their present form: {listed}."
        )

    def _require_overwrite(self, problem: str) -> None:
        if not self._overwrite:
            raise FileExistsError(f"{problem} Name another folder, or add --overwrite.")

    def _model_files(self) -> set[Path]:
        return {file for folder in self._model_folders for file in model_files(folder)}

    def _affected_files(self) -> set[Path]:
        """The existing files that a save may replace, or that a loader would mix with it."""
        return {*self._model_files(), *filter(os.path.lexists, self._copies)}

    def _is_source_file(self, file: Path) -> bool:
        return file.resolve() in self._source_files

    def _recorded_files(self) -> set[Path]:
        """The files that an earlier command wrote, and that nobody has changed since."""
        try:
            record = read_json(self.folder / RECORD)
        except (OSError, ValueError):
            return set()
        if record.get("version") != _RECORD_VERSION or not isinstance(record.get("files"), dict):
            return set()
        inside = self.folder.resolve()
        listed = {self.folder / name: checksum for name, checksum in record["files"].items()}
        return {
            file
            for file, checksum in listed.items()
            if file.is_file()
            and file.resolve().is_relative_to(inside)
            and _checksum(file) == checksum
        }

    def _write_record(self, files: set[Path]) -> None:
        checksums = {
            file.relative_to(self.folder).as_posix(): _checksum(file) for file in sorted(files)
        }
        write_json(self.folder / RECORD, {"version": _RECORD_VERSION, "files": checksums})


def _files_of(source: Path) -> Iterator[Path]:
    """The weight files that a command reads from `source`."""
    for component in components_of(source):
        try:
            yield from (entry_of(component), *find_shards(component))
        except FileNotFoundError:  # The weights are pickled.
            yield from model_files(component)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_ino, status.st_mtime_ns


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
