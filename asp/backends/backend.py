"""What the compiler, the ops and the autotuner ask of a device."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from asp.backends.matmul import Epilogue, Geometry
from asp.formats.format import PackedWeight


class Layout(NamedTuple):
    """What a kernel's speed depends on, beside the shapes."""

    format: str
    dtype: torch.dtype
    density: float  # the share of a dense product's multiplies that remain


class Problem(NamedTuple):
    """One product to find the faster kernel for. Equal problems share their answer."""

    kind: Hashable  # what else its speed depends on; its repr is the same in every process
    shape: tuple[int, ...]  # the weight's
    layout: Layout
    tokens: int
    repacks: bool  # the weight changes between calls, so each pays for packing it


class Backend(Protocol):
    has_convolutions: ClassVar[bool]
    has_kept_gradient: ClassVar[bool]
    needs_checking: ClassVar[bool]  # each shape is compared with dense before it is used
    replays_addresses: ClassVar[bool]  # so a packed weight is only ever rewritten in place
    saturating_tokens: ClassVar[int]  # past so many, its speed beside dense no longer moves

    def unsupported_reason(self, dtype: torch.dtype) -> str | None: ...

    def pack(self, dense: Tensor, is_two_four: bool = False) -> PackedWeight | None:
        """None if no kernel takes its pattern. `is_two_four` vouches for that, to save a look."""

    def run(
        self, x: Tensor, weight: PackedWeight, geometry: Geometry, epilogue: Epilogue
    ) -> Tensor:
        """`geometry.dense` of the unpacked weight."""

    def run_flipped(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """`weight @ x.T`, contiguous."""

    def density(self, weight: PackedWeight) -> float: ...

    def kernel_name(self, format: str) -> str: ...

    def wins_by_rule(self, problem: Problem) -> bool:
        """What timing usually finds. It errs towards dense."""

    def machine(self) -> Hashable:
        """All about the hardware and its settings that a timing holds for."""

    def wait(self) -> None:
        """Until the work that was started is done."""
        return None

    def is_capturing(self) -> bool:
        """Whether work is only being recorded, so that no result can be read."""
        return False
