"""The interface that every weight format implements, and a weight stored in such a format.

A *packed* weight is stored as a few compact tensors instead of one dense tensor, for example as its
non-zero values and their indices. formats/table.py lists the formats.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class PackedWeight(NamedTuple):
    """A weight in a packed format. `table.format_named(weight.format)` returns that `Format`."""

    format: str  # The format's name.
    tensors: Sequence[Tensor]  # In the order of the format's `tensor_names`.
    shape: tuple[int, ...]  # The dense shape: [outputs, inputs] or [outputs, channels, h, w].


class Format(abc.ABC):
    """One way to store a weight as a few tensors."""

    name: str  # Checkpoints store it, so it never changes.
    version = 1  # Stored with the name. Increase it when the meaning of the tensors changes.
    # The first tensor has the model's dtype, and the others hold integers. The names of those
    # others appear in the keys of checkpoints and of a `state_dict`.
    tensor_names: tuple[str, ...]
    number_format: str | None = None  # Such as "int8". None if the format does not round values.
    is_sparse = True  # False if the format stores every entry.

    @property
    def is_quantized(self) -> bool:
        return self.number_format is not None

    @abc.abstractmethod
    def pack(self, dense: Tensor) -> PackedWeight | None:
        """Return the packed weight, or None if the format cannot hold its sparsity pattern."""

    @abc.abstractmethod
    def unpack(self, weight: PackedWeight) -> Tensor:
        """Return the dense weight, in the dtype of the first tensor."""

    def kept(self, weight: PackedWeight) -> Tensor:
        """Return a boolean tensor that is True where the format records an entry as not pruned."""
        return self.unpack(weight).bool()

    @abc.abstractmethod
    def check(self, weight: PackedWeight) -> None:
        """Raise a ValueError unless the tensors agree with each other and with the shape."""
