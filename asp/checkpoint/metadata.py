"""The names and metadata of asp's format. docs/formats.md describes it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from asp.formats.table import QUANTIZED
from asp.masks.pattern import NM, Pattern, Unstructured, parse_nm

_VERSIONS = ("1", "2", "3", "4")
NAME = "asp-bitmask"
BITMASK, SHAPE, KEPT_ZEROS = "_asp_bitmask", "_asp_shape", "_asp_kept_zeros"
# An int8 weight's tensors after the first, which stands under the weight's own key.
INT8_PARTS = {name: f"_asp_{name}" for each in QUANTIZED.values() for name in each.tensor_names[1:]}
SUFFIXES = (BITMASK, SHAPE, KEPT_ZEROS, *INT8_PARTS.values())
CONFIG = "config.json"
STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"
WEIGHTS_END, INDEX_END = ".safetensors", ".safetensors.index.json"
# What a reader opens first: the only shard or the index, in transformers' order of preference.
ENTRIES = tuple(stem + end for stem in (STEM, DIFFUSERS_STEM) for end in (WEIGHTS_END, INDEX_END))
_VERSION_KEY, _NOTES_KEY = "asp_version", "asp_notes"
OWN_METADATA = "asp_"  # what its keys start with
NO_VERSION = "its metadata, with the format version, is missing"

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
# They are stored as they are: the first has no zero, and the second two values in an entry.
OPAQUE = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


class MaskNote(NamedTuple):
    pattern: Pattern
    input_dim: int


@dataclass
class Notes:
    """What a checkpoint holds beside its tensors."""

    masks: dict[str, MaskNote] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # a tied name -> the stored one
    values: dict[str, Any] = field(default_factory=dict)  # state that is no tensor
    int8: dict[str, int] = field(default_factory=dict)  # a quantized weight -> its input dimension
    experts: dict[str, int] = field(default_factory=dict)  # a quantized stack -> how many it has
    names: dict[str, str] = field(default_factory=dict)  # a key -> its name in a wrapping model
    # An excluded parameter -> the reason. Other readers lose no weight by ignoring this note, so
    # notes that differ only in it are equal.
    exclusions: dict[str, str] = field(default_factory=dict, compare=False)

    def to_metadata(self) -> dict[str, str]:
        masks = {name: _encode(note) for name, note in self.masks.items()}
        notes, version = vars(self) | {"masks": masks}, "4"
        if not self.exclusions:  # version 4 adds only these, so earlier releases can read the rest
            del notes["exclusions"]
            version = "3"
        return {_VERSION_KEY: version, _NOTES_KEY: json.dumps(notes, separators=(",", ":"))}

    def add_metadata(self, metadata: dict[str, str]) -> bool:
        """Take in one shard's notes. False if asp did not write that shard."""
        if _VERSION_KEY not in metadata:
            if _NOTES_KEY in metadata:
                raise ValueError(NO_VERSION)
            return False
        if metadata[_VERSION_KEY] not in _VERSIONS:
            raise ValueError(
                f"it has format version {metadata[_VERSION_KEY]!r}, and this asp reads up to "
                f"version {_VERSIONS[-1]}. Upgrade asp"
            )
        try:
            notes = json.loads(metadata[_NOTES_KEY])
            self.masks.update({name: _decode(each) for name, each in notes["masks"].items()})
            self.aliases.update({name: str(key) for name, key in notes["aliases"].items()})
            self.values.update(notes["values"])
            self.int8.update({name: int(dim) for name, dim in notes.get("int8", {}).items()})
            self.experts.update({name: int(n) for name, n in notes.get("experts", {}).items()})
            self.names.update({key: str(name) for key, name in notes.get("names", {}).items()})
            self.exclusions.update({k: str(v) for k, v in notes.get("exclusions", {}).items()})
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"its metadata is damaged ({error!r})") from error
        return True


def has_checksums(metadata: dict[str, str]) -> bool:
    return metadata.get(_VERSION_KEY) in _VERSIONS[2:]


def _encode(note: MaskNote) -> dict[str, Any]:
    pattern = note.pattern
    if isinstance(pattern, Unstructured):
        return {"input_dim": note.input_dim, "sparsity": pattern.sparsity}
    return {"input_dim": note.input_dim, "n": pattern.n, "m": pattern.m, "algo": pattern.algo.value}


def _decode(fields: dict[str, Any]) -> MaskNote:
    pattern: NM | Unstructured
    if "sparsity" in fields:
        pattern = Unstructured(float(fields["sparsity"]))
    else:
        pattern = parse_nm(fields["n"], fields["m"], fields["algo"])
    return MaskNote(pattern, int(fields["input_dim"]))
