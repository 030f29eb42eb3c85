"""Every format. A new one is a file beside this, its kernels in csrc/, and a row here."""

from __future__ import annotations

from torch import Tensor

from asp.formats.bitmask import Bitmask
from asp.formats.general import General
from asp.formats.panels import PanelFormat
from asp.formats.two_four import TwoFour
from asp.formats.weight import Format, SparseWeight

TWO_FOUR, GENERAL, BITMASK = TwoFour(), General(), Bitmask()
FORMATS: dict[str, Format] = {each.name: each for each in (TWO_FOUR, GENERAL, BITMASK)}
WITH_KERNELS = {name: each for name, each in FORMATS.items() if isinstance(each, PanelFormat)}


def pack(dense: Tensor) -> SparseWeight:
    """In the first format with kernels that suits the weight. The general one holds any."""
    tried = (each.pack(dense) for each in WITH_KERNELS.values() if each.suits(dense))
    return next(filter(None, tried))


def unpack(weight: SparseWeight) -> Tensor:
    return FORMATS[weight.format].unpack(weight)


def check(weight: SparseWeight) -> None:
    FORMATS[weight.format].check(weight)
