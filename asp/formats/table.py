"""Every format. A new one is a file beside this, its kernels in csrc/, and a row here."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from asp.formats.bitmask import Bitmask
from asp.formats.floats import FloatFormat
from asp.formats.format import Format, PackedWeight
from asp.formats.general import General
from asp.formats.int8 import EightSixteenInt8, Int8, TwoFourInt8
from asp.formats.panels import PanelFormat
from asp.formats.two_four import TwoFour

TWO_FOUR, GENERAL, DENSE_INT8, BITMASK = TwoFour(), General(), Int8(), Bitmask()
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (TWO_FOUR, GENERAL, TwoFourInt8(), EightSixteenInt8(), DENSE_INT8, BITMASK)
}
WITH_KERNELS = {name: each for name, each in FORMATS.items() if isinstance(each, PanelFormat)}
FLOAT = {name: each for name, each in FORMATS.items() if isinstance(each, FloatFormat)}
INT8 = {name: each for name, each in FORMATS.items() if isinstance(each, Int8)}


def pack(dense: Tensor) -> PackedWeight:
    """In the first float format that suits the weight. The general one holds any."""
    return next(filter(None, (each.pack(dense) for each in FLOAT.values() if each.suits(dense))))


def quantize(dense: Tensor, kept: Tensor | None, shifts: Tensor | None) -> PackedWeight:
    """In the first int8 format that holds the pattern. The dense one holds any."""
    return next(filter(None, (each.pack(dense, kept, shifts) for each in INT8.values())))


def named_by(tensor_names: Collection[str]) -> str:
    """The format with kernels that has these tensors after its first."""
    for name, each in WITH_KERNELS.items():
        if set(each.tensor_names[1:]) == set(tensor_names):
            return name
    raise ValueError(f"the packed tensors are damaged: no format has only {list(tensor_names)}")


def unpack(weight: PackedWeight) -> Tensor:
    return FORMATS[weight.format].unpack(weight)


def check(weight: PackedWeight) -> None:
    FORMATS[weight.format].check(weight)
