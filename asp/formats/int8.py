"""The int8 formats, dense or N:M. They store each integer, from -127 to 127, as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from asp.formats.quantized import Encoder, Paneled, QuantizedFormat
from asp.formats.rounding import UnbiasedRounding


class Int8(QuantizedFormat):
    bits, max_integer = 8, 127

    def _layout(self, lines: int, indices: dict[str, Paneled]) -> dict[str, Paneled]:
        return {"codes": Paneled(torch.int8, lines), **indices}

    def _encoder(
        self, inputs: int, moments: tuple[Tensor, Tensor] | None, hessian: Tensor | None
    ) -> Encoder:
        rounding: Callable[[Tensor], Tensor] = torch.round
        if moments is not None:
            rounding = UnbiasedRounding(*moments)

        def encode(values: Tensor, kept: Tensor) -> Sequence[Tensor]:
            codes = rounding(values).to(torch.int8)
            return (codes,) if self._indices is None else self._indices.compress(codes, kept)

        return encode

    def _integers(self, stored: Sequence[Tensor]) -> Tensor:
        return stored[0] if self._indices is None else self._indices.expand(*stored)
