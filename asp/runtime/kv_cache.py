"""Allocates the key-value cache of a language model that `asp.export` compiled into a file.

A *slot* holds the keys and values of one token, and slots are stored in pages of 16. A cache is a
list with two tensors for each attention layer. A *width* is the size of one head's key or value:

    keys    [heads, pages, key width, 16 slots]
    values  [heads, pages, 16 slots, value width rounded up to a multiple of 16]

asp's attention kernel reads and writes them. It is in csrc/cpu/cached_attention.h.

During generation, each sequence owns a *slab*, which is a range of consecutive pages.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

PAGE = 16  # Slots in a page.
# Part of the attention op's error message for a key or value that overflows float16.
# Generation recognizes the error by it. The message is in csrc/bindings/attention.h.
OVERFLOW = "too large for a float16 cache"
_CHEAP_TOKENS = 64  # So few tokens are not worth a slab of their own to keep them cached.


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


@dataclass(eq=False)
class Slab:
    """The part of a `SlabCache` that holds one sequence."""

    index: int
    tokens: list[int] = field(default_factory=list)  # Those whose keys and values it holds.
    uses_long_rope: bool = False  # Whether LongRoPE's long frequencies rotated the keys.
    is_free: bool = True


class SlabCache:
    """A cache of equally long slabs. It grows with the number of sequences and with the longest."""

    def __init__(
        self, layers: Sequence[Sequence[int]], dtype: torch.dtype, max_length: int, max_slabs: int
    ) -> None:
        self._layers, self._dtype = layers, dtype
        self._max_length, self._max_slabs = max_length, max_slabs
        self._slabs: list[Slab] = []  # The one that was taken last comes last.
        self._allocated_slabs = self._slab_pages = 0
        self.tensors: list[Tensor] = []

    def __contains__(self, slab: Slab) -> bool:
        return slab in self._slabs

    def first_slot(self, slab: Slab) -> int:
        return slab.index * self._slab_pages * PAGE

    def take(self, prefix: Sequence[int]) -> Slab:
        """Claim the free slab that already holds the longest part of `prefix`, and keep that part.

        A slab keeps its content when it is freed, which makes the next turn of a chat cheap.
        """
        shared = {slab: _common_length(slab.tokens, prefix) for slab in self._slabs if slab.is_free}
        slab = max(shared, key=shared.__getitem__, default=None)
        # Do not overwrite most of another chat's history while there is room for a new slab.
        if slab is None or (
            len(slab.tokens) - shared[slab] > max(shared[slab], _CHEAP_TOKENS)
            and len(self._slabs) < self._max_slabs
        ):
            slab = Slab(len(self._slabs))
        self._slabs = [*(other for other in self._slabs if other is not slab), slab]
        slab.tokens, slab.is_free = slab.tokens[: shared.get(slab, 0)], False
        return slab

    def reserve(self, length: int) -> None:
        """Make room for `length` tokens in every slab. Doubling keeps the copying cheap."""
        count, pages = self._allocated_slabs, self._slab_pages
        if len(self._slabs) > count:
            count = max(len(self._slabs), min(2 * count, self._max_slabs))
        if length > pages * PAGE:
            pages = _count_pages(min(2 * length, self._max_length))
        if (count, pages) == (self._allocated_slabs, self._slab_pages):
            return
        tensors = empty_cache(self._layers, self._dtype, count * pages * PAGE)
        for slab in self._slabs:
            if used := _count_pages(len(slab.tokens)):
                for old, new in zip(self.tensors, tensors, strict=True):
                    source = old.narrow(1, slab.index * self._slab_pages, used)
                    new.narrow(1, slab.index * pages, used).copy_(source)
        self.tensors, self._allocated_slabs, self._slab_pages = tensors, count, pages


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _count_pages(slots: int) -> int:
    return (slots + PAGE - 1) // PAGE
