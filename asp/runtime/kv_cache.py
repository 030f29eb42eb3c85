"""The memory of a language model's keys and values. csrc/cpu/cached_attention.h draws it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

PAGE = 16
OVERFLOW = "too large for a float16 cache"  # From the error in csrc/bindings/attention.h.


def empty_cache(layers: Sequence[Sequence[int]], dtype: torch.dtype, slots: int) -> list[Tensor]:
    """Keys and values in turn, for layers of (heads, key width, value width).

    The system backs a page with memory only once it is written to.
    """
    pages = -(-slots // PAGE)
    return [
        torch.empty(heads, pages, *page, dtype=dtype, device="cpu")
        for heads, key_width, value_width in layers
        for page in ((key_width, PAGE), (PAGE, -(-value_width // PAGE) * PAGE))
    ]


def capacity(cache: Sequence[Tensor]) -> int:
    return cache[0].shape[1] * PAGE


def copy_slots(source: Sequence[Tensor], target: Sequence[Tensor], count: int) -> None:
    pages = -(-count // PAGE)
    for old, new in zip(source, target, strict=True):
        new[:, :pages] = old[:, :pages]
