"""How sparse a set of tensors is, judged without their model."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.checkpoint.metadata import OPAQUE
from asp.formats import bitmask
from asp.masks.checks import PRUNED_FROM, holds, infer_pattern
from asp.masks.pattern import NM, Pattern, Unstructured

_SAMPLED = 128  # rows and columns; every group size divides it


def count_nonzero(tensor: Tensor) -> int:
    if tensor.element_size() > 8:
        return int(tensor.count_nonzero())
    return bitmask.count(bitmask.of_nonzeros(tensor), tensor.numel())


def pattern_of(tensor: Tensor, nonzeros: int) -> Pattern | None:
    """None for a tensor that does not look pruned. An n:m pattern is reported as 1D."""
    if tensor.dim() < 2 or not 0 < nonzeros <= (1 - PRUNED_FROM) * tensor.numel():
        return None
    tensor = tensor.detach().cpu()
    corner = _occupied(tensor[:_SAMPLED, :_SAMPLED])
    for input_dim in dict.fromkeys((1, 0, tensor.dim() - 1)):
        # A corner settles most cases far sooner than the whole.
        guess = infer_pattern(corner, input_dim)
        if isinstance(guess, NM) and _holds(tensor, NM(guess.n, guess.m), input_dim):
            return NM(guess.n, guess.m)
    sparsity = 1 - nonzeros / tensor.numel()
    if sparsity >= 0.5:  # dead rows leave groups less than full
        for input_dim in (1, 0):
            if holds(corner, NM(2, 4), input_dim) and _holds(tensor, NM(2, 4), input_dim):
                return NM(2, 4)
    return Unstructured(sparsity)


def _holds(tensor: Tensor, pattern: NM, input_dim: int) -> bool:
    if tensor.shape[input_dim] % pattern.m:
        return False
    if input_dim != tensor.dim() - 1 or 8 % pattern.m:
        return holds(_occupied(tensor), pattern, input_dim)
    present = bitmask.of_nonzeros(tensor).bincount().nonzero()[:, 0].to(torch.uint8)
    return holds(bitmask.to_mask(present, [len(present), 8]), pattern, input_dim=1)


def _occupied(tensor: Tensor) -> Tensor:
    return bitmask.to_mask(bitmask.of_nonzeros(tensor), tensor.shape)


class ZeroCounts:
    def __init__(self) -> None:
        self._entries = self._nonzeros = 0
        self._structures: set[str] = set()

    def add(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.dtype not in OPAQUE:
            nonzeros = count_nonzero(tensor)
            self._entries += tensor.numel()
            self._nonzeros += nonzeros
            if (pattern := pattern_of(tensor, nonzeros)) is not None:
                self._structures.add(str(pattern))

    @property
    def is_pruned(self) -> bool:
        return bool(self._structures)

    @property
    def percent(self) -> float:
        """Of all floating-point entries, embeddings and biases included, that are zero."""
        return 100 * (1 - self._nonzeros / self._entries) if self._entries else 0.0

    @property
    def structure(self) -> str:
        """Such as "2:4", if all the pruned tensors agree on it."""
        return min(self._structures) if len(self._structures) == 1 else "unstructured"
