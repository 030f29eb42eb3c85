"""An int8 weight of a checkpoint. It is stored as the kernels read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from asp.checkpoint.files import Part
from asp.checkpoint.metadata import INT8_PARTS, KEPT_ZEROS, SHAPE, Notes
from asp.checkpoint.stored import Stored
from asp.formats import bitmask, table, unnamed
from asp.formats.format import PackedWeight
from asp.inference.packing import Packing, kernel_view


@dataclass(frozen=True)
class Quantized(Stored):
    """`values` are its ranges. Reading it gives floats."""

    packing: Packing = field(kw_only=True)
    format: str = field(kw_only=True)
    parts: tuple[Part, ...] = field(kw_only=True)

    @property
    def is_compressed(self) -> bool:
        return True

    @property
    def number_format(self) -> str | None:
        return table.format_named(self.format).number_format

    def weight(self) -> PackedWeight:
        return PackedWeight(self.format, [each.read() for each in self.parts], self.packing.shape)

    def read(self) -> Tensor:
        return self.packing.dense(self.weight())

    def kept(self) -> Tensor:
        return self.packing.kept(self.weight())

    def bitmask(self) -> Tensor:
        return bitmask.of_mask(self.kept())


def parts_of(name: str, packing: Packing, weight: PackedWeight) -> dict[str, Tensor]:
    suffixes = ["", *(INT8_PARTS[each] for each in table.QUANTIZED[weight.format].tensor_names[1:])]
    parts = dict(zip(suffixes, weight.tensors, strict=True))
    parts[SHAPE] = torch.tensor(packing.weight_shape, dtype=torch.int64, device="cpu")
    if packing.kept_zeros is not None:
        parts[KEPT_ZEROS] = packing.kept_zeros.clone()  # layers may share it
    return {name + suffix: each for suffix, each in parts.items()}


def take_quantized(parts: dict[str, Part], notes: Notes) -> Iterator[Quantized]:
    """Takes their parts out, and raises unless those agree."""
    for name in notes.int8:
        suffixes = ("", SHAPE, KEPT_ZEROS, *INT8_PARTS.values())
        own = {suffix: parts.pop(name + suffix) for suffix in suffixes if name + suffix in parts}
        try:
            yield _checked(name, own, notes)
        except ValueError as error:
            where = "".join(f"{part.file}: " for part in list(own.values())[:1])
            raise ValueError(f"{where}{name!r} is damaged: {error}.") from error
    if stray := [part for key, part in parts.items() if key.endswith(INT8_PARTS["codes"])]:
        raise ValueError(
            f"{stray[0].file}: the metadata that describes {stray[0].key!r} is missing."
        )


def _checked(name: str, own: dict[str, Part], notes: Notes) -> Quantized:
    for suffix in ("", SHAPE, INT8_PARTS["codes"]):
        if suffix not in own:
            raise ValueError(f"{name + suffix!r} is missing")
    format = unnamed.format_name(lambda tensor: f"_asp_{tensor}" in own)
    parts = (own[""], *(own[INT8_PARTS[each]] for each in table.QUANTIZED[format].tensor_names[1:]))
    input_dim, is_shape = notes.int8[name], own[SHAPE].shape in ((2,), (3,), (4,))
    sizes = (
        tuple(own[SHAPE].read().tolist()) if is_shape and own[SHAPE].dtype is torch.int64 else ()
    )
    # No format holds more than two entries in a byte of codes.
    if min(sizes, default=0) < 1 or math.prod(sizes) > 2 * parts[1].bytes:
        raise ValueError(f"it declares the shape {list(sizes)}, which does not fit its codes")
    experts = notes.experts.get(name, 0)
    if experts and (experts < 0 or len(sizes) > 3 or sizes[0] % experts):
        raise ValueError(f"its shape {list(sizes)} holds no {experts} experts")
    if input_dim not in ((len(sizes) - 2, len(sizes) - 1) if experts or len(sizes) == 2 else (1,)):
        raise ValueError(f"its inputs cannot run along dimension {input_dim}")
    shape = tuple(kernel_view(torch.empty(sizes, device="meta"), input_dim, experts).shape)
    empty = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in parts]
    table.check(PackedWeight(format, empty, shape))

    zeros = own[KEPT_ZEROS].read() if KEPT_ZEROS in own else None
    if zeros is not None and not (
        zeros.dtype is torch.int64 and ((zeros >= 0) & (zeros < math.prod(sizes))).all()
    ):
        raise ValueError("its mask keeps an entry outside it")
    pattern = notes.masks[name].pattern if name in notes.masks else None
    return Quantized(
        name,
        sizes,
        parts[0],
        bytes=sum(each.bytes for each in own.values()),
        packing=Packing(shape, sizes, input_dim, pattern, zeros, experts),
        format=format,
        parts=parts,
    )
