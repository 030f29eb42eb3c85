"""A sparse weight as a value, and what every format can do with one."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor


class PackedWeight(NamedTuple):
    format: str  # its row in table.FORMATS
    tensors: Sequence[Tensor]  # in the order of the format's `tensor_names`
    shape: tuple[int, ...]  # for the kernels: [outputs, inputs] or [outputs, channels, h, w]


class Format(abc.ABC):
    name: ClassVar[str]
    tensor_names: ClassVar[tuple[str, ...]]  # only the first has the weight's dtype

    @abc.abstractmethod
    def pack(self, dense: Tensor) -> PackedWeight | None:
        """None if the format cannot hold these zeros."""

    @abc.abstractmethod
    def unpack(self, weight: PackedWeight) -> Tensor: ...

    @abc.abstractmethod
    def check(self, weight: PackedWeight) -> None:
        """Raise a ValueError unless the tensors agree with each other and with the shape."""
