"""Write tensors into shards, holding one shard at a time."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from asp.checkpoint import checksums
from asp.checkpoint.config import shard_limit, stem_for
from asp.checkpoint.files import write_json
from asp.checkpoint.metadata import (
    BITMASK,
    DTYPES,
    INDEX_END,
    OPAQUE,
    SHAPE,
    SUFFIXES,
    MaskNote,
    Notes,
)
from asp.checkpoint.quantized import parts_of
from asp.checkpoint.staging import free_shard_names
from asp.formats import bitmask, table
from asp.formats.format import PackedWeight
from asp.inference.packing import Packing

SHARD_SIZE = "512MB"
_HEADER_BYTES = 160  # for the two further keys of a compressed tensor, beside their names


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if found is None or float(found[1]) == 0:
        raise ValueError(f'max_shard_size must be a number of bytes or like "2GB", got {size!r}.')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


class Writer:
    """Fills a folder that `staged` made. Without `compresses` it writes a plain checkpoint."""

    def __init__(
        self,
        stage: Path,
        shard_bytes: int,
        *,
        compresses: bool,
        config: dict[str, Any] | None = None,
    ) -> None:
        """`config` is the folder's, and says which library will read it."""
        self.needs_asp = False  # whether other readers would miss something of what was written
        self._stem, shard_bytes = stem_for(config or {}), shard_limit(config or {}, shard_bytes)
        self.metadata = {"format": "pt"}  # of every shard, beside asp's own
        self._last_id = ""
        self.notes = Notes()  # of the shard being filled
        self._stage, self._shard_bytes, self._compresses = stage, shard_bytes, compresses
        self._shard: dict[str, Tensor] = {}
        self._storages: set[int] = set()
        self._written: list[list[str]] = []
        self._bytes = self._total_bytes = 0

    def add(
        self, name: str, tensor: Tensor, mask: MaskNote | None = None, kept: Tensor | None = None
    ) -> None:
        """`kept` is the mask's bitmask, which must cover the non-zeros."""
        if tensor.dtype not in DTYPES.values() or tensor.layout is not torch.strided:
            raise ValueError(
                f"{name!r} is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot "
                "hold. Convert it before saving."
            )
        if name.endswith(SUFFIXES):
            raise ValueError(f"{name!r} ends as the format's own keys do. Rename it.")
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        parts = self._compressed(name, tensor, kept) if self._compresses else None
        if parts is None:
            storage = tensor.untyped_storage()
            is_shared = storage.data_ptr() in self._storages or storage.nbytes() != tensor.nbytes
            parts = {name: tensor.clone() if is_shared else tensor}  # safetensors refuses views
        self._put(name, parts, mask)

    def add_int8(self, name: str, packing: Packing, weight: PackedWeight) -> None:
        pattern, input_dim = packing.pattern, packing.input_dim
        mask = None if pattern is None else MaskNote(pattern, input_dim)
        self._put(name, parts_of(name, packing, weight), mask)
        self.notes.int8[name] = input_dim
        if packing.experts:
            self.notes.experts[name] = packing.experts

    def _put(self, name: str, parts: dict[str, Tensor], mask: MaskNote | None) -> None:
        size = sum(part.nbytes for part in parts.values())
        if self._shard and self._bytes + size > self._shard_bytes:
            self._flush()
        self._shard.update(parts)
        self._storages.add(parts[name].untyped_storage().data_ptr())
        self._bytes += size
        self.needs_asp |= len(parts) > 1
        if mask is not None:
            self.notes.masks[name] = mask

    def finish(self) -> None:
        self._flush()
        names = free_shard_names(self._stage.parent, self._stem, len(self._written))
        index: dict[str, Any] = {"metadata": {"total_size": self._total_bytes}, "weight_map": {}}
        for number, (name, keys) in enumerate(zip(names, self._written, strict=True)):
            self._unnamed(number).rename(self._stage / name)
            index["weight_map"].update(dict.fromkeys(keys, name))
        if self._compresses:
            index["metadata"][checksums.ID] = self._last_id
        if len(names) > 1:
            write_json(self._stage / (self._stem + INDEX_END), index)

    def _compressed(
        self, name: str, dense: Tensor, kept: Tensor | None
    ) -> dict[str, Tensor] | None:
        if dense.dim() < 2 or dense.numel() == 0 or dense.dtype in OPAQUE:
            return None
        bits = bitmask.of_nonzeros(dense)
        if kept is not None and not torch.equal(bits, kept):
            bits |= kept  # the zeros alone would not give this mask back, so size does not count
        else:
            saved = (dense.numel() - bitmask.count(bits, dense.numel())) * dense.element_size()
            if saved <= bits.nbytes + 8 * dense.dim() + 2 * len(name) + _HEADER_BYTES:
                return None
        shape = torch.tensor(dense.shape, dtype=torch.int64, device="cpu")
        values, bits = table.BITMASK.pack(dense, bits).tensors
        return {name: values, name + BITMASK: bits, name + SHAPE: shape}

    def _flush(self) -> None:
        file = self._unnamed(len(self._written))
        metadata = self.metadata
        if self._compresses:
            notes = metadata | self.notes.to_metadata()
            metadata = checksums.sealed(self._shard, notes, self._last_id)
            self._last_id = metadata[checksums.ID]
            self.needs_asp |= self.notes != Notes()
        file.touch()
        mode = file.stat().st_mode  # safetensors ignores the umask
        try:
            save_file(self._shard, file, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write to {self._stage.parent}: {error}.") from error
        file.chmod(mode)
        self._written.append(list(self._shard))
        self._total_bytes += self._bytes
        self._shard, self._storages, self._bytes, self.notes = {}, set(), 0, Notes()

    def _unnamed(self, number: int) -> Path:
        return self._stage / f"shard-{number}"
