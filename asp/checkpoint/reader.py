"""Open a checkpoint of any known layout, and check all of it before a tensor is used."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from asp.checkpoint import checksums, layouts
from asp.checkpoint.files import Part, entry_of, find_shards, open_shard, retry_if_replaced
from asp.checkpoint.metadata import BITMASK, NAME, NO_VERSION, OWN_METADATA, Notes
from asp.checkpoint.quantized import take_quantized
from asp.checkpoint.stored import Stored

DENSE, FOREIGN = "dense", "sparse-bitmask"


class Checkpoint:
    """`tensors` are read on demand. `format` is NAME, FOREIGN or DENSE. `metadata` is others'."""

    def __init__(self, path: Path, entry: Path | None = None) -> None:
        """`entry` is the index or the only shard, where that is not the folder's usual one."""
        self.path = path
        retry_if_replaced(path if path.is_dir() else path.parent, lambda: self._read(entry or path))

    def _read(self, entry: Path) -> None:
        self.notes, self.format, self.metadata = Notes(), DENSE, dict[str, str]()
        parts: dict[str, Part] = {}
        shards = [self._open(file, expected) for file, expected in find_shards(entry).items()]
        for shard in shards:
            parts.update(shard.parts)
        order = {key: place for place, key in enumerate(parts)}

        compressed = [*take_quantized(parts, self.notes), *layouts.take_own(parts)]
        if self.format == DENSE and (compressed := list(layouts.take_foreign(parts))):
            self.format = FOREIGN
        tensors = [*map(Stored.dense, parts.values()), *compressed]
        tensors.sort(key=lambda stored: order[stored.values.key])
        self.tensors = {stored.name: stored for stored in tensors}
        if not compressed and self.notes == Notes():
            self.format = DENSE
        self._check_notes()
        checksums.verify(shards, entry_of(entry))

    @property
    def is_quantized(self) -> bool:
        return any(stored.number_format for stored in self.tensors.values())

    def with_aliases(self) -> dict[str, Stored]:
        aliases = {name: self.tensors[key] for name, key in self.notes.aliases.items()}
        return {**self.tensors, **aliases}

    def _open(self, file: Path, expected: Sequence[str]) -> checksums.Shard:
        parts, metadata = open_shard(file)
        if absent := [key for key in expected if key not in parts]:
            raise ValueError(f"{file} lacks {absent[0]!r}, which the index puts there.")
        compressed = [key.removesuffix(BITMASK) for key in parts if key.endswith(BITMASK)]
        culprit = f"{file}, which holds {compressed[0]!r}," if compressed else file
        try:
            if self.notes.add_metadata(metadata):
                self.format = NAME
            elif compressed:
                raise ValueError(NO_VERSION)
        except ValueError as error:
            raise ValueError(f"{culprit} cannot be read: {error}.") from error
        self.metadata |= {k: v for k, v in metadata.items() if not k.startswith(OWN_METADATA)}
        return checksums.Shard(file, parts, metadata)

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
