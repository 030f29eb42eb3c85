"""Open a checkpoint of any known layout, and check all of it before a tensor is used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from asp.checkpoint import layouts
from asp.checkpoint.files import Part, find_shards, open_shard
from asp.checkpoint.format import BITMASK, NAME, Notes
from asp.checkpoint.quantized import take_quantized
from asp.checkpoint.stored import Stored

DENSE, FOREIGN = "dense", "sparse-bitmask"


class Checkpoint:
    """`tensors` are read on demand. `format` is NAME, FOREIGN or DENSE."""

    def __init__(self, path: Path, shards: Mapping[Path, Sequence[str]] | None = None) -> None:
        self.path, self.notes, self.format = path, Notes(), DENSE
        parts: dict[str, Part] = {}
        for file, expected in (find_shards(path) if shards is None else shards).items():
            parts.update(self._open(file, expected))
        order = {key: place for place, key in enumerate(parts)}

        compressed = [*take_quantized(parts, self.notes), *layouts.take_own(parts)]
        if self.format == DENSE and (compressed := list(layouts.take_foreign(parts))):
            self.format = FOREIGN
        tensors = [*map(Stored.dense, parts.values()), *compressed]
        tensors.sort(key=lambda stored: order[stored.values.key])
        self.tensors = {stored.name: stored for stored in tensors}
        self._check_notes()

    def with_aliases(self) -> dict[str, Stored]:
        aliases = {name: self.tensors[key] for name, key in self.notes.aliases.items()}
        return {**self.tensors, **aliases}

    def _open(self, file: Path, expected: Sequence[str]) -> dict[str, Part]:
        parts, metadata = open_shard(file)
        if absent := [key for key in expected if key not in parts]:
            raise ValueError(f"{file} lacks {absent[0]!r}, which the index puts there.")
        compressed = [key.removesuffix(BITMASK) for key in parts if key.endswith(BITMASK)]
        culprit = f"{file}, which holds {compressed[0]!r}," if compressed else file
        try:
            if self.notes.add_metadata(metadata):
                self.format = NAME
            elif compressed:
                raise ValueError("its metadata, with the format version, is missing")
        except ValueError as error:
            raise ValueError(f"{culprit} cannot be read: {error}.") from error
        return parts

    def _check_notes(self) -> None:
        for name, key in self.notes.aliases.items():
            if key not in self.tensors:
                raise ValueError(f"{self.path}: {name!r} is tied to {key!r}, which is missing.")
        for name, note in self.notes.masks.items():
            if name in self.tensors and not 0 <= note.input_dim < len(self.tensors[name].shape):
                raise ValueError(
                    f"{self.tensors[name].values.file}: the mask of {name!r} runs along dimension "
                    f"{note.input_dim}, which the tensor does not have."
                )
