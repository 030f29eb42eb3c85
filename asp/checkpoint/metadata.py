"""The file names, key suffixes and header metadata of asp's checkpoints. See docs/formats.md.

A compressed weight is stored as several tensors. The first has the weight's own key, and the others
add a suffix to that key. A *shard* is one safetensors file of a checkpoint. Its *notes* are a JSON
object in its header that holds everything other than tensors, such as mask patterns and tied names.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from asp.formats import table, unnamed
from asp.masks.pattern import Pattern, Unstructured, parse_nm

FORMAT_NAME = "asp-bitmask"  # What config.json and `asp inspect` call a checkpoint that asp wrote.
CONFIG = "config.json"
# A weights file's name starts with transformers' or diffusers' stem, and has one of these endings.
STEM, DIFFUSERS_STEM = STEMS = "model", "diffusion_pytorch_model"
WEIGHTS_END, INDEX_END = ".safetensors", ".safetensors.index.json"
# The *entry file* is the one that a reader opens first: the only shard, or the index of the shards.
# These are its possible names, in transformers' order of preference.
ENTRY_FILES = tuple(stem + end for stem in STEMS for end in (WEIGHTS_END, INDEX_END))

METADATA_PREFIX = "asp_"  # All of asp's keys in a shard's header metadata start with this.
_VERSION_KEY, _NOTES_KEY = "asp_version", "asp_notes"
_VERSIONS = ("1", "2", "3", "4", "5")


def key_suffixes(format_name: str) -> list[str]:
    """Return the key suffix of each tensor of a weight format. The first is the empty string."""
    return ["", *(f"_asp_{name}" for name in table.format_named(format_name).tensor_names[1:])]


# The key suffixes of a weight's extra tensors: one bit for each element that says if it is stored;
# the dense shape; and, for a quantized weight, the indices of zeros that its mask does not prune.
BITMASK, SHAPE, KEPT_ZEROS = "_asp_bitmask", "_asp_shape", "_asp_kept_zeros"
_QUANTIZED_SUFFIXES = {suffix for name in table.QUANTIZED for suffix in key_suffixes(name)[1:]}
SUFFIXES = (BITMASK, SHAPE, KEPT_ZEROS, *sorted(_QUANTIZED_SUFFIXES))

# The dtypes, by their names in a safetensors header.
DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
# A bitmask cannot compress these dtypes. e8m0 cannot represent zero, and float4 packs two values
# into each element.
INCOMPRESSIBLE_DTYPES = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


class MaskNote(NamedTuple):
    """Describes a weight's mask. The stored tensors themselves show which entries it keeps."""

    pattern: Pattern  # N:M, or an unstructured sparsity.
    input_dim: int  # The dimension that the matmul sums over, along which N:M groups run.


class QuantizedNote(NamedTuple):
    """Says how to read the tensors of a quantized weight."""

    format: str  # A name in asp/formats/table.py.
    version: int  # The version of that format.
    input_dim: int  # The dimension that the matmul sums over.
    experts: int  # The number of experts in a stacked MoE weight; 0 for other weights.


@dataclass
class Notes:
    """The notes of one shard, or of all shards of a checkpoint. Its field names are JSON keys."""

    masks: dict[str, MaskNote] = field(default_factory=dict)
    # Tied weights are stored once. This maps each of their other names to the stored key.
    aliases: dict[str, str] = field(default_factory=dict)
    # The entries of the `state_dict` that are not tensors.
    values: dict[str, Any] = field(default_factory=dict)
    quantized: dict[str, QuantizedNote] = field(default_factory=dict)
    # A module that wraps a transformers model can be saved under the inner model's keys. This maps
    # each stored key to the key in the wrapper's `state_dict`.
    names: dict[str, str] = field(default_factory=dict)
    # The parameters that are excluded from pruning, each with the reason. Other libraries ignore
    # notes, so callers test `== Notes()` to see whether those can read a checkpoint. Ignoring
    # exclusions does no harm, so `==` leaves this field out.
    exclusions: dict[str, str] = field(default_factory=dict, compare=False)

    def to_metadata(self) -> dict[str, str]:
        """Encode the notes as header metadata.

        This uses the oldest format version that can hold them, so that older asp releases can read
        as many checkpoints as possible.
        """
        notes = vars(self) | {
            "masks": {key: _encode_mask(note) for key, note in self.masks.items()},
            "quantized": {key: note._asdict() for key, note in self.quantized.items()},
        }
        version = "5" if self.quantized else "4" if self.exclusions else "3"
        for optional in ("quantized", "exclusions"):
            if not notes[optional]:
                del notes[optional]
        return {_VERSION_KEY: version, _NOTES_KEY: json.dumps(notes, separators=(",", ":"))}

    def add_shard(self, metadata: dict[str, str], keys: Collection[str]) -> bool:
        """Add the notes of a shard with these tensor keys, and return whether asp wrote it."""
        if (version := metadata.get(_VERSION_KEY)) is None:
            if _NOTES_KEY in metadata or any(key.endswith(SUFFIXES) for key in keys):
                raise ValueError("its metadata, with the format version, is missing")
            return False
        if version not in _VERSIONS:
            raise ValueError(
                f"it has format version {version!r}, and this asp reads up to version "
                f"{_VERSIONS[-1]}. Upgrade asp"
            )
        try:
            notes = json.loads(metadata[_NOTES_KEY])
            self.masks |= {key: _decode_mask(note) for key, note in notes["masks"].items()}
            self.values |= notes["values"]
            for kind in ("aliases", "names", "exclusions"):
                getattr(self, kind).update({k: str(v) for k, v in notes.get(kind, {}).items()})
            for key, note in notes.get("quantized", {}).items():
                numbers = (int(note[name]) for name in QuantizedNote._fields[1:])
                self.quantized[key] = QuantizedNote(str(note["format"]), *numbers)
            self.quantized |= _quantized_notes_before_version_5(notes, keys)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"its metadata is damaged ({error!r})") from error
        for note in self.quantized.values():
            table.stored_format(note.format, note.version)  # Raises for an unknown format.
        return True


def has_checksums(metadata: dict[str, str]) -> bool:
    """Return whether asp wrote this shard in version 3 or later, which added checksums."""
    return metadata.get(_VERSION_KEY) in _VERSIONS[2:]


def _quantized_notes_before_version_5(
    notes: dict[str, Any], keys: Collection[str]
) -> dict[str, QuantizedNote]:
    """Read the notes of versions 2 to 4, in which only a weight's tensor names tell its format."""
    quantized = {}
    for key, input_dim in notes.get("int8", {}).items():
        try:
            # The format is identified by which of its tensors the shard has.
            name = unnamed.format_name(lambda tensor: f"{key}_asp_{tensor}" in keys)  # noqa: B023
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from error
        experts = int(notes.get("experts", {}).get(key, 0))
        # These checkpoints always hold version 1 of the weight's format.
        quantized[key] = QuantizedNote(name, 1, int(input_dim), experts)
    return quantized


def _encode_mask(note: MaskNote) -> dict[str, Any]:
    pattern = note.pattern
    if isinstance(pattern, Unstructured):
        return {"input_dim": note.input_dim, "sparsity": pattern.sparsity}
    return {"input_dim": note.input_dim, "n": pattern.n, "m": pattern.m, "algo": pattern.algo.value}


def _decode_mask(fields: dict[str, Any]) -> MaskNote:
    if "sparsity" in fields:
        return MaskNote(Unstructured(float(fields["sparsity"])), int(fields["input_dim"]))
    return MaskNote(parse_nm(fields["n"], fields["m"], fields["algo"]), int(fields["input_dim"]))
