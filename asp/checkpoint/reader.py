"""Opens a dense or compressed checkpoint, and checks all of it before a tensor is used.

A checkpoint is one or more safetensors files, the *shards*. A *part* is one tensor in such a file.
A compressed weight is stored as several parts, which are grouped here into one `Stored`. The
*notes* are the JSON that asp puts in a shard's header, such as each pruned weight's sparsity
pattern (its *mask note*) and the other names of tied weights (their *aliases*).
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from asp.checkpoint import checksums, files
from asp.checkpoint.metadata import FORMAT_NAME, METADATA_PREFIX, SHAPE, Notes
from asp.checkpoint.stored import Stored, take_asp_tensors, take_foreign_tensors

# Values of `Checkpoint.format`. The third is `FORMAT_NAME`, for asp's own format.
DENSE, FOREIGN = "dense", "sparse-bitmask"


class Checkpoint:
    """An open checkpoint. Creating one raises an error if any of its files is damaged.

    Args:
        path: The checkpoint's folder, or a single file.
        entry: The JSON index of the shards, or the only shard. By default, it is found in `path`.

    Attributes:
        tensors: The stored tensors by name, which are read on demand. Tied ones appear once.
        notes: The masks, ties and other information from the headers of all shards.
        format: `FORMAT_NAME` if it has asp's compressed weights, or notes that other libraries
            would miss. `FOREIGN` for the bitmasks of the SparseML and compressed-tensors libraries.
            Otherwise `DENSE`.
        metadata: The header metadata that is not asp's own, such as a licence.
    """

    def __init__(self, path: Path, entry: Path | None = None) -> None:
        self.path = path
        folder = path if path.is_dir() else path.parent
        # If reading fails because a concurrent save replaced the files, it starts again.
        files.retry_if_replaced(folder, lambda: self._read(entry or path))

    @property
    def is_quantized(self) -> bool:
        """Whether asp quantized any of the weights."""
        return bool(self.notes.quantized)

    def with_aliases(self) -> dict[str, Stored]:
        """Return the tensors under all their names, so that a tied one appears several times."""
        return self.tensors | {name: self.tensors[key] for name, key in self.notes.aliases.items()}

    def _read(self, entry: Path) -> None:
        """Open and verify all shards, and set the attributes."""
        self.notes, self.format, self.metadata = Notes(), DENSE, dict[str, str]()
        shards = [self._open(file, keys) for file, keys in files.find_shards(entry).items()]
        parts = {key: part for shard in shards for key, part in shard.parts.items()}
        positions = {key: position for position, key in enumerate(parts)}

        # The `take_` functions remove the compressed weights from `parts`, leaving the dense ones.
        if self.format == FORMAT_NAME:
            compressed = list(take_asp_tensors(parts, self.notes, self.path))
            if not compressed and self.notes == Notes():
                # asp wrote the files, but they hold nothing that other libraries would miss.
                self.format = DENSE
        elif compressed := list(take_foreign_tensors(parts, self.path)):
            self.format = FOREIGN
        tensors = [*(Stored(key, part.shape, [part]) for key, part in parts.items()), *compressed]
        # Restore the order of the files. `stored.values` is the first part of a tensor.
        tensors.sort(key=lambda stored: positions[stored.values.key])
        self.tensors = {stored.name: stored for stored in tensors}
        self._apply_notes()
        checksums.verify(shards, files.require_entry_file(entry))

    def _open(self, file: Path, expected_keys: Sequence[str]) -> files.Shard:
        """Open one shard, and add its notes and its other metadata to the checkpoint's."""
        _, parts, metadata = shard = files.open_shard(file)
        if absent := [key for key in expected_keys if key not in parts]:
            raise ValueError(f"{file} lacks {absent[0]!r}, which the index says that it holds.")
        try:
            if self.notes.add_shard(metadata, parts):  # True if asp wrote the shard.
                self.format = FORMAT_NAME
        except ValueError as error:
            # Every compressed weight has a part whose key ends in `SHAPE`.
            compressed = [key.removesuffix(SHAPE) for key in parts if key.endswith(SHAPE)]
            subject = f"{file}, which holds {compressed[0]!r}," if compressed else file
            raise ValueError(f"{subject} cannot be read: {error}.") from error
        self.metadata |= {k: v for k, v in metadata.items() if not k.startswith(METADATA_PREFIX)}
        return shard

    def _apply_notes(self) -> None:
        """Give each tensor its mask note, and check that the ties and masks fit the tensors."""
        for name, key in self.notes.aliases.items():
            if key not in self.tensors:
                raise ValueError(f"{self.path}: {name!r} is tied to {key!r}, which is missing.")
        for name, stored in self.tensors.items():
            stored.mask = self.notes.masks.get(name)
            if stored.mask and not 0 <= stored.mask.input_dim < len(stored.shape):
                raise ValueError(
                    f"{stored.values.file}: the mask of {name!r} runs along dimension "
                    f"{stored.mask.input_dim}, which the tensor does not have."
                )
