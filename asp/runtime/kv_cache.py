"""Allocates the key-value cache of a language model that `asp.export` compiled into a file.

A *slot* holds the keys and values of one token, and slots are stored in pages of 16. A cache is a
list with two tensors for each attention layer. A *width* is the size of one head's key or value:

    keys    [heads, pages, key width, 16 slots]
    values  [heads, pages, 16 slots, value width rounded up to a multiple of 16]

asp's attention kernel reads and writes them. It is in csrc/cpu/cached_attention.h.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

PAGE = 16  # Slots in a page.
# Part of the attention op's error message for a key or value that overflows float16.
# Generation recognizes the error by it. The message is in csrc/bindings/attention.h.
OVERFLOW = "too large for a float16 cache"


def empty_cache(layers: Sequence[Sequence[int]], dtype: torch.dtype, slots: int) -> list[Tensor]:
    """Allocate a cache of at least `slots` slots.

    `layers` holds (heads, key width, value width) for each attention layer. Unused slots cost no
    memory, because the system maps memory only when it is first written.
    """
    pages = _count_pages(slots)
    return [
        torch.empty(heads, pages, *page_shape, dtype=dtype, device="cpu")
        for heads, key_width, value_width in layers
        # `_count_pages(n) * PAGE` rounds n up to a multiple of 16.
        for page_shape in ((key_width, PAGE), (PAGE, _count_pages(value_width) * PAGE))
    ]


def capacity(cache: Sequence[Tensor]) -> int:
    """Return the number of slots in the cache."""
    return cache[0].shape[1] * PAGE


def copy_slots(source: Sequence[Tensor], target: Sequence[Tensor], count: int) -> None:
    """Copy the pages that hold the first `count` slots from one cache to another."""
    pages = _count_pages(count)
    for old, new in zip(source, target, strict=True):
        new[:, :pages] = old[:, :pages]


def _count_pages(slots: int) -> int:
    return (slots + PAGE - 1) // PAGE
