"""Writes tensors into a checkpoint's shards, and holds only one shard in memory at a time.

A *shard* is one safetensors file. Its *notes* are JSON in its header, for what is not a tensor,
such as mask patterns and the other names of a tied weight. A compressed weight is stored as several
tensors, its *parts*, whose keys differ by a suffix. An unquantized weight's parts are its kept
values, a bitmask with one bit for each element, and its shape.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from asp.checkpoint import checksums, metadata
from asp.checkpoint.config import compression_entry, require_unquantized, without_compression
from asp.checkpoint.files import write_json
from asp.checkpoint.metadata import MaskNote, Notes, QuantizedNote
from asp.checkpoint.staging import staged, unused_shard_names
from asp.checkpoint.zero_counts import ZeroCounts
from asp.formats import bitmask, table
from asp.formats.format import PackedWeight
from asp.inference.packing import Packing

SHARD_SIZE = "512MB"
# The header entries of a bitmask and a shape take about this many bytes, not counting their keys.
_HEADER_BYTES = 160


def parse_size(size: int | str) -> int:
    """Convert a size such as 1000, "2GB" or "2GiB" to a number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if match is None or float(match[1]) == 0:
        raise ValueError(f'max_shard_size must be a number of bytes or like "2GB", got {size!r}.')
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " "))


@contextlib.contextmanager
def writing(
    folder: Path,
    config: dict[str, Any],
    shard_bytes: int,
    stem: str = metadata.STEM,
    *,
    compress: bool = True,
) -> Iterator[Writer]:
    """Yield a `Writer`, whose files replace the folder's checkpoint if the block succeeds.

    Args:
        folder: The checkpoint's folder, which is created if need be.
        config: The content of config.json, which is updated to say whether the weights are
            compressed. If it is empty, no config.json is written.
        shard_bytes: The largest size of a shard that holds more than one tensor.
        stem: The start of the shards' file names.
        compress: False to write every tensor dense, without notes or checksums.
    """
    if compress:
        require_unquantized(config)  # Raises if another library has quantized the model.
    with staged(folder) as stage:
        yield (writer := Writer(stage, config, shard_bytes, compress))
        writer.finish(stem)


class Writer:
    """Collects tensors into shards. Use `writing` to get one."""

    def __init__(
        self, stage: Path, config: dict[str, Any], shard_bytes: int, compress: bool
    ) -> None:
        self.stage = stage  # The temporary folder of the new files. Callers may add their own.
        self.config, self._shard_bytes, self._compress = config, shard_bytes, compress
        self.metadata = {"format": "pt"}  # Goes into the header of every shard.
        self.notes = Notes()  # Goes into the header of the shard that is being filled.
        # Becomes True once the files hold something that only asp can read, such as a bitmask.
        self.needs_asp = False
        self.zero_counts = ZeroCounts()  # Filled only if config.json will report the sparsity.
        self._shard: dict[str, Tensor] = {}  # The tensors of the shard that is being filled.
        self._shard_storages: set[int] = set()  # Their storages' addresses, to detect sharing.
        self._keys_by_shard: list[list[str]] = []
        self._last_id = ""  # The hash of the last shard written, which the next shard records.
        # The size so far of the shard that is being filled, and of all shards already written.
        self._bytes = self._total_bytes = 0

    def add(
        self, name: str, tensor: Tensor, mask: MaskNote | None = None, kept: Tensor | None = None
    ) -> None:
        """Add a tensor, and compress it with a bitmask if that is worthwhile.

        For a weight with a pruning mask, `mask` gives the pattern, such as 2:4, and `kept` is the
        boolean mask itself. Both are None for other tensors.
        """
        if tensor.dtype not in metadata.DTYPES.values() or tensor.layout is not torch.strided:
            raise ValueError(
                f"{name!r} is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot "
                "hold. Convert it before saving."
            )
        if name.endswith(metadata.SUFFIXES):
            raise ValueError(f"{name!r} ends in a suffix that asp's checkpoints use. Rename it.")
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if self._compress and self.config:
            self.zero_counts.add(tensor)
        if self._compress and (packed := _with_bitmask(name, tensor, kept)):
            return self._add_parts(name, _parts_of(packed, tensor.shape), mask)
        # safetensors refuses views, and tensors that share memory.
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._shard_storages or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        self._add_parts(name, {"": tensor}, mask)

    def add_quantized(self, name: str, packing: Packing, packed: PackedWeight) -> None:
        """Add a quantized weight, in the same form in which the kernels read it.

        `packed` holds the quantized tensors. `packing` describes the dense shape and the mask.
        """
        if self.config:
            self.zero_counts.add(packing.dense(packed))
        parts = _parts_of(packed, packing.weight_shape)
        if packing.kept_zeros is not None:  # The indices of unpruned elements that are zero.
            # Several layers may share this tensor, and safetensors refuses shared memory.
            parts[metadata.KEPT_ZEROS] = packing.kept_zeros.clone()
        mask = None if packing.pattern is None else MaskNote(packing.pattern, packing.input_dim)
        self._add_parts(name, parts, mask)
        version = table.format_named(packed.format).version
        note = QuantizedNote(packed.format, version, packing.input_dim, packing.experts)
        self.notes.quantized[name] = note

    def finish(self, stem: str) -> None:
        """Write the last shard, the index and the config, and give the shards their final names."""
        self._write_shard()
        # The names avoid those of the old shards, which must stay intact until the save succeeds.
        names = unused_shard_names(self.stage.parent, stem, len(self._keys_by_shard))
        index: dict[str, Any] = {"metadata": {"total_size": self._total_bytes}, "weight_map": {}}
        for number, (name, keys) in enumerate(zip(names, self._keys_by_shard, strict=True)):
            self._temporary_shard(number).rename(self.stage / name)
            index["weight_map"].update(dict.fromkeys(keys, name))
        if self._compress:
            index["metadata"][checksums.ID] = self._last_id
        if len(names) > 1:
            write_json(self.stage / (stem + metadata.INDEX_END), index)
        if self.config:
            # The entry is a `quantization_config` that names asp and reports the sparsity.
            entry = compression_entry(self.zero_counts) if self.needs_asp else {}
            write_json(self.stage / metadata.CONFIG, without_compression(self.config) | entry)

    def _add_parts(self, name: str, parts: dict[str, Tensor], mask: MaskNote | None) -> None:
        """Put all parts of one tensor, given by their key suffixes, into the same shard.

        The main part has the empty suffix. A tensor that is stored dense has no other part.
        """
        size = sum(part.nbytes for part in parts.values())
        if self._shard and self._bytes + size > self._shard_bytes:
            self._write_shard()
        self._shard.update({name + suffix: part for suffix, part in parts.items()})
        self._shard_storages.add(parts[""].untyped_storage().data_ptr())
        self._bytes += size
        self.needs_asp |= len(parts) > 1
        if mask is not None:
            self.notes.masks[name] = mask

    def _write_shard(self) -> None:
        """Write the collected tensors and notes to a file, and start an empty shard."""
        file, header = self._temporary_shard(len(self._keys_by_shard)), self.metadata
        if self._compress:
            header = header | self.notes.to_metadata()
            header = checksums.with_checksums(self._shard, header, self._last_id)
            self._last_id = header[checksums.ID]
            self.needs_asp |= self.notes != Notes()
        # safetensors ignores the umask. Create the file first to learn the mode that the umask
        # gives, and set that mode again after saving.
        file.touch()
        mode = file.stat().st_mode
        try:
            save_file(self._shard, file, header)
        except SafetensorError as error:
            raise OSError(f"cannot write to {self.stage.parent}: {error}.") from error
        file.chmod(mode)
        self._keys_by_shard.append(list(self._shard))
        self._total_bytes += self._bytes
        self._shard, self._shard_storages, self._bytes, self.notes = {}, set(), 0, Notes()

    def _temporary_shard(self, number: int) -> Path:
        """Return a shard's interim path. Its final name needs the shard count, not yet known."""
        return self.stage / f".shard-{number}"


def _with_bitmask(name: str, dense: Tensor, kept: Tensor | None) -> PackedWeight | None:
    """Return the tensor in the bitmask format, or None if it should be stored dense."""
    if dense.dim() < 2 or dense.numel() == 0 or dense.dtype in metadata.INCOMPRESSIBLE_DTYPES:
        return None
    bits = bitmask.of_nonzeros(dense)
    if kept is not None and not torch.equal(bits, kept_bits := bitmask.of_mask(kept)):
        # The mask keeps some zeros. Only a bitmask can record that, even if it saves no space.
        return table.BITMASK.pack(dense, bits | kept_bits)
    saved_bytes = (dense.numel() - bitmask.count(bits, dense.numel())) * dense.element_size()
    # Compressing adds the bitmask, an int64 shape, and a header entry for each of them.
    added_bytes = bits.nbytes + 8 * dense.dim() + 2 * len(name) + _HEADER_BYTES
    return table.BITMASK.pack(dense, bits) if saved_bytes > added_bytes else None


def _parts_of(packed: PackedWeight, dense_shape: Sequence[int]) -> dict[str, Tensor]:
    """Return the tensors to store for a weight in any format, by the suffixes of their keys."""
    parts = dict(zip(metadata.key_suffixes(packed.format), packed.tensors, strict=True))
    return parts | {metadata.SHAPE: torch.tensor(dense_shape, dtype=torch.int64, device="cpu")}
