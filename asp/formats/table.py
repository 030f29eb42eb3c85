"""The table of all weight formats. docs/development.md says how to add one.

A *format* is a way to store a weight as a few compact tensors, and to *pack* a weight is to convert
it to one. A *float* format stores the non-zeros of a sparse weight in its own dtype. A *quantized*
format rounds the values to a *number format*, such as "int8". Both kinds have CPU kernels, and
derive from `PanelFormat`. The bitmask format, which stores the non-zeros and one bit for each
element, has no kernels and is only used in checkpoints.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor

from asp.formats.bitmask import Bitmask
from asp.formats.floats import FloatFormat
from asp.formats.format import Format, PackedWeight
from asp.formats.general import General
from asp.formats.int4 import Int4
from asp.formats.int8 import Int8
from asp.formats.panels import PanelFormat
from asp.formats.quantized import QuantizedFormat
from asp.formats.two_four import TwoFour
from asp.masks.pattern import NM

AnyFormat = TypeVar("AnyFormat", bound=Format)

# The string that a format takes is the overload name of its ops in `torch.ops.asp`. TWO_FOUR holds
# 2:4 weights and GENERAL holds any pattern. `pack` tries the float formats in the order of _ROWS.
TWO_FOUR, GENERAL, BITMASK = TwoFour("two_four"), General("general"), Bitmask()
_ROWS = (
    TWO_FOUR,
    GENERAL,
    Int8("two_four_int8", NM(2, 4)),
    Int8("eight_sixteen_int8", NM(8, 16)),
    Int8("dense_int8"),
    Int8("four_sixteen_int8", NM(4, 16)),
    Int4("two_four_int4", NM(2, 4)),
    Int4("dense_int4"),
    BITMASK,
)
FORMATS: dict[str, Format] = {row.name: row for row in _ROWS}
WITH_KERNELS = {row.name: row for row in _ROWS if isinstance(row, PanelFormat)}
FLOAT = {row.name: row for row in _ROWS if isinstance(row, FloatFormat)}
QUANTIZED = {row.name: row for row in _ROWS if isinstance(row, QuantizedFormat)}
# The most precise number format. A layer gets it if a coarser one would cost too much accuracy.
PRECISE = "int8"


def format_named(name: str) -> Format:
    """Return the format with this name, or raise a ValueError if there is none."""
    return _look_up(FORMATS, name)


def kernel_format(name: str) -> PanelFormat:
    """Like `format_named`, for a format that the CPU kernels multiply by."""
    return _look_up(WITH_KERNELS, name)


def stored_format(name: str, version: int) -> PanelFormat:
    """Return the format that a checkpoint or a `state_dict` names, if it has this `version`."""
    format = kernel_format(name)
    if version != format.version:
        raise ValueError(
            f"the weight format {name!r} has version {version}, and this asp reads version "
            f"{format.version}. Upgrade asp"
        )
    return format


def quantized_formats(number_format: str) -> list[QuantizedFormat]:
    """Return the formats that round to `number_format`, such as "int8", smallest first."""
    formats = [format for format in QUANTIZED.values() if format.number_format == number_format]
    if not formats:
        known = " or ".join(sorted({repr(format.number_format) for format in QUANTIZED.values()}))
        raise ValueError(f"unknown weights={number_format!r}. asp quantizes to {known}.")
    return sorted(formats, key=lambda format: format.bits_per_weight)


def needs_calibration(number_format: str) -> bool:
    """Return whether rounding to `number_format` needs sample inputs. Raise if it is unknown."""
    return quantized_formats(number_format)[0].needs_hessian


def smallest_format(number_format: str, kept: Tensor) -> QuantizedFormat:
    """Return the smallest format that holds this mask, in `number_format` or with more bits.

    A dense format holds any mask. A very sparse weight may be smallest with more bits.
    """
    bits = quantized_formats(number_format)[0].bits
    formats = sorted(QUANTIZED.values(), key=lambda format: format.bits_per_weight)
    return next(format for format in formats if format.bits >= bits and format.holds(kept))


def densest_sparse_pattern(number_format: str) -> NM:
    """Return the pattern of the largest sparse format in `number_format`, for a message."""
    return [format.pattern for format in quantized_formats(number_format) if format.pattern][-1]


def pack(dense: Tensor) -> PackedWeight:
    """Pack a weight in the first float format that suits it. The general format holds any."""
    # `suits` is False if a later format would be faster. `pack` is None if the zeros do not fit.
    attempts = (format.pack(dense) for format in FLOAT.values() if format.suits(dense))
    return next(filter(None, attempts))


def pack_trimmed(dense: Tensor) -> PackedWeight:
    """Like `pack`, but without spare room.

    In the general format, `pack` allocates enough for a dense weight, so that the same tensors can
    later be refilled with any other values.
    """
    packed = pack(dense)
    return FLOAT[packed.format].trimmed(packed)


def unpack(weight: PackedWeight) -> Tensor:
    return format_named(weight.format).unpack(weight)


def check(weight: PackedWeight) -> None:
    """Raise a ValueError unless the weight's tensors agree with each other and with its shape."""
    format_named(weight.format).check(weight)


def _look_up(formats: Mapping[str, AnyFormat], name: str) -> AnyFormat:
    if name not in formats:
        raise ValueError(
            f"the weight format {name!r} is unknown to this asp, which has "
            f"{', '.join(formats)}. Upgrade asp"
        )
    return formats[name]
