"""The private attributes of `nn.Module` and of torch's layers."""

from __future__ import annotations

from typing import Any


def own_padding(convolution: Any) -> list[int]:
    """What a convolution passes to `F.pad` when its padding is not zeros."""
    return convolution._reversed_padding_repeated_twice  # type: ignore[no-any-return]
