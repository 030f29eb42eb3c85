"""The interface through which asp's sparse layers, its compiler and its autotuner use a device.

A *backend* offers one device's sparse kernels. They read a *packed* weight, which is stored in a
compact format. The *autotuner* times the sparse kernel against the dense one and picks the faster.
*Tokens* are the rows of a matmul's input, or a convolution's output pixels.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from asp.backends.matmul import LINEAR, Epilogue, Geometry
from asp.formats.format import PackedWeight


class WeightTraits(NamedTuple):
    """The properties of a packed weight, other than its shape, that affect a kernel's speed."""

    format: str  # The name of its storage format.
    dtype: torch.dtype
    density: float  # The fraction of the dense matmul's multiplications that remain.


class TuningProblem(NamedTuple):
    """One matmul for the autotuner to decide on. Equal problems share one decision."""

    # Whatever affects speed beside the fields below, such as a convolution's stride. The autotuner
    # caches its decisions on disk, with this value's repr in the key, so the repr must be the same
    # in every process.
    kind: Hashable
    shape: tuple[int, ...]  # The shape of the weight.
    traits: WeightTraits
    tokens: int
    repacks: bool  # True if the weight changes between calls, so that each call has to pack it.


class Backend(Protocol):
    has_convolutions: ClassVar[bool]
    has_kept_gradient: ClassVar[bool]  # It can skip pruned entries in a weight's gradient.
    needs_verification: ClassVar[bool]  # Each shape's result is compared with dense before use.
    needs_stable_addresses: ClassVar[bool]  # Packed weights must be updated in place (CUDA graphs).
    saturating_tokens: ClassVar[int]  # Beyond this token count, the speed-up stays the same.

    def unsupported_reason(self, dtype: torch.dtype) -> str | None:
        """Return why the device has no sparse kernel for `dtype`, or None if it has one."""

    def pack(self, dense: Tensor, is_two_four: bool = False) -> PackedWeight | None:
        """Pack a weight in the device's layout, or return None if no kernel suits its pattern.

        Pass `is_two_four` if the weight is known to be 2:4, which saves checking it.
        """

    def run(
        self, x: Tensor, weight: PackedWeight, geometry: Geometry, epilogue: Epilogue
    ) -> Tensor:
        """Compute the linear or convolution that `geometry` describes, then apply `epilogue`.

        The epilogue holds the scale, bias, residual and activation function.
        """

    def run_linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """Compute a linear with only a bias. A backend may override this to save overhead."""
        return self.run(x, weight, LINEAR, Epilogue(bias=bias))

    def run_transposed(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Compute `weight @ x.T` as a contiguous tensor."""

    def density(self, weight: PackedWeight) -> float:
        """Return the fraction of the dense matmul's multiplications that the kernel performs."""

    def kernel_name(self, format: str) -> str:
        """Return the name under which `asp.summary` shows the kernel for this format."""

    def wins_by_heuristic(self, problem: TuningProblem) -> bool:
        """Predict without timing whether sparse is faster. When in doubt, answer False."""

    def machine(self) -> Hashable:
        """Identify the hardware and the settings for which a timing is valid."""

    def wait(self) -> None:
        """Block until the device has finished its queued work."""
        return None

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, during which no result can be read."""
        return False
