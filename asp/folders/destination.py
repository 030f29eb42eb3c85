"""The output folder of an `asp` command, and the rules that keep it from destroying other files.

Each command lists the files that it wrote, with their checksums, in a hidden file in the folder:
the *record*. A later command replaces or deletes a file only if the record still describes it, or
if the user gave `--overwrite`.

A file that the record does not describe is *foreign*, and is protected. A command works *in place*
if its output folder is its source. *Side files* are a model's files other than weights, such as its
tokenizer. An *adapter* is a PEFT adapter such as LoRA. *Documentation* is a README, a licence or
the like, which a save never writes over.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from asp._text import first_few
from asp.checkpoint.checksums import hash_chunks
from asp.checkpoint.files import find_shards, read_json, require_entry_file, write_json
from asp.checkpoint.staging import nearest_existing_folder
from asp.folders.components import components_of, copied_files
from asp.folders.side_files import ADAPTER_FILES, is_documentation, model_files

RECORD, _RECORD_VERSION = ".asp-files.json", 1


def require_writable(folder: Path) -> None:
    """Raise if the folder cannot be created or written to, so that no work is wasted."""
    if not os.access(nearest := nearest_existing_folder(folder), os.W_OK):
        raise PermissionError(f"{nearest} cannot be written to. Name another folder.")


class Destination:
    """A command's output folder. The constructor raises if writing would destroy protected files.

    Args:
        folder: Where the command writes.
        model: The folder or weights file that the result is made from.
        sources: The user's folders that hold that model. For an adapter, these are the adapter's
            and its base model's, while `model` is a temporary merged copy.
        is_lossless: Whether the source can be recovered from the result, unlike after pruning.
        overwrite: The `--overwrite` flag.

    Attributes:
        replaces_source: Whether writing would replace weight files that the command reads.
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
        self._source_files = {
            file.resolve() for source in sources for file in _weight_files_of(source)
        }
        # The side files that the command may copy: each destination path, with its source.
        self._copies = {folder / name: file for name, file in copied_files(model, folder).items()}
        # A model such as a diffusers pipeline has one checkpoint in each of several subfolders.
        subfolders = [folder / part.name for part in components_of(model) if part.parent == model]
        self._checkpoint_folders = subfolders or [folder]
        # Every folder that receives a checkpoint or a side file.
        self._model_folders = {folder, *subfolders, *(file.parent for file in self._copies)}
        at_risk = {*self._model_files(), *self._recorded_files()}
        self.replaces_source = any(map(self._is_source_file, at_risk))
        self._is_in_place = self.replaces_source and (
            sources[0].is_file() or folder.samefile(sources[0])
        )
        self._replaceable_files()  # Raises now, before the command does its work.

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Wrap a save. If it succeeds, delete the rest of the old model and update the record."""
        old = self._replaceable_files()  # Check again: hours may have passed since `__init__`.
        # Recording a file lets later commands replace it. A user's own model that is converted in
        # place may be the only copy, so it is left out of the record and stays protected.
        stays_protected = self._is_in_place and not self._model_files() <= self._recorded_files()
        before = {file: _modification_stamp(file) for file in self._affected_files()}
        yield
        written = {
            file for file in self._affected_files() if _modification_stamp(file) != before.get(file)
        }
        for file in old - written:
            file.unlink(missing_ok=True)
            if is_documentation(file) and file in self._copies:
                # The save skipped the source's README or licence, because this old one was in the
                # way. Copy it now.
                shutil.copyfile(self._copies[file], file)
                written.add(file)
            elif not any(file.parent.iterdir()):
                file.parent.rmdir()
        if not stays_protected:
            self._write_record(written | self._recorded_files())

    def _replaceable_files(self) -> set[Path]:
        """Return the old files to replace or delete, or raise if any of them is protected."""
        if self.replaces_source and not (self._is_in_place and self._is_lossless):
            self._require_overwrite(
                f"{self.folder} holds the source model, which cannot be recovered from the result."
            )
        if self._is_in_place:
            return self._replaceable_files_in_place()
        recorded = self._recorded_files()
        foreign = {file for file in self._affected_files() - recorded if not is_documentation(file)}
        self._refuse_foreign(foreign)
        return recorded | foreign

    def _replaceable_files_in_place(self) -> set[Path]:
        """Return the old files to delete when working in place, or raise if any is protected."""
        present = self._model_files()
        if not self._is_lossless:
            # Any adapter has been merged into the result. Delete the adapter's files, or a loader
            # would apply it a second time.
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
        self._refuse_foreign(unread)
        return set()

    def _refuse_foreign(self, files: set[Path]) -> None:
        """Raise an error that lists these files, unless there are none or `--overwrite` is set."""
        if not files:
            return
        names = sorted(str(file.relative_to(self.folder)) for file in files)
        self._require_overwrite(
            f"{self.folder} holds files that this command would replace or delete, and that no "
            f"asp command wrote in their present form: {first_few(names, 4)}."
        )

    def _require_overwrite(self, problem: str) -> None:
        if not self._overwrite:
            raise FileExistsError(f"{problem} Name another folder, or add --overwrite.")

    def _model_files(self) -> set[Path]:
        """Return the existing weights, configs and tokenizer files in the output folders."""
        return {file for folder in self._model_folders for file in model_files(folder)}

    def _affected_files(self) -> set[Path]:
        """Return existing files that the save may replace, or that loaders would mix with it."""
        return {*self._model_files(), *filter(os.path.lexists, self._copies)}

    def _is_source_file(self, file: Path) -> bool:
        return file.resolve() in self._source_files

    def _recorded_files(self) -> set[Path]:
        """Return the files that an earlier command wrote, and that nobody has changed since."""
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


def _weight_files_of(source: Path) -> Iterator[Path]:
    """Yield the weight files that a command reads from `source`."""
    # A component is a model in a subfolder, as in a diffusers pipeline, or else `source` itself.
    for component in components_of(source):
        try:
            # The index of the safetensors files, if there is one, and those files themselves.
            yield from (require_entry_file(component), *find_shards(component))
        except FileNotFoundError:  # There are no safetensors, so the weights are .bin files.
            yield from model_files(component)


def _modification_stamp(file: Path) -> tuple[int, int]:
    """Return a value that changes when the file is replaced or written to."""
    status = file.lstat()
    return status.st_ino, status.st_mtime_ns


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hash_chunks(iter(lambda: stream.read(1 << 22), b""))
