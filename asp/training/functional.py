"""`semi_structured_sparsify` and `semi_structured_sparsify_like`."""

from __future__ import annotations

import enum

from torch import Tensor

from asp.training import ops

_IS_SIGNED = {"": False, "largest_abs_values_greedy": False, "largest_values_greedy": True}


class GRADIENT_TYPE(enum.Enum):
    """DENSE and SPARSE both mask the gradient. STE passes all of it straight through."""

    DENSE = 1
    SPARSE = 2
    STE = 3


class Backend(str, enum.Enum):
    """torchao's backends. They are only hints: asp picks the kernel by the device."""

    CUTLASS = "cutlass"
    CUSPARSELT = "cusparselt"


def semi_structured_sparsify(x: Tensor, algo: str = "", backend: str = "cutlass") -> Tensor:
    """`x` with two entries kept in each row and column of every 4×4 tile.

    The result is a plain tensor, and its gradient passes straight through to `x`. Under
    `asp.compile`, a linear that consumes it runs sparse.

    Args:
        x: Floats of any shape. Its leading dimensions together count as the rows.
        algo: "" or "largest_abs_values_greedy" keep the most magnitude, as `MASK_2D_BEST` does.
            "largest_values_greedy" keeps the largest signed sum.
        backend: A `Backend` or its value.

    >>> import torch
    >>> semi_structured_sparsify(torch.tensor([[1.0, -5.0, 2.0, 0.5]]))
    tensor([[ 0., -5.,  2.,  0.]])
    """
    _require_floats(x)
    if algo not in _IS_SIGNED:
        raise ValueError(f"unknown algo {algo!r}. Choose one of {list(_IS_SIGNED)}.")
    if not isinstance(backend, Backend) and backend not in ("cutlass", "cusparselt"):
        raise ValueError(f"unknown backend {backend!r}. Choose 'cutlass' or 'cusparselt'.")
    return ops.sparsify(x, _IS_SIGNED[algo])


def semi_structured_sparsify_like(
    x: Tensor, pattern: Tensor, gradient: GRADIENT_TYPE = GRADIENT_TYPE.SPARSE
) -> Tensor:
    """`x` where `pattern`, a result of `semi_structured_sparsify`, is not zero; zero elsewhere.

    >>> import torch
    >>> semi_structured_sparsify_like(torch.ones(4), torch.tensor([0.0, -5.0, 2.0, 0.0]))
    tensor([0., 1., 1., 0.])
    """
    _require_floats(x)
    if not isinstance(pattern, Tensor) or not isinstance(gradient, GRADIENT_TYPE):
        raise TypeError(
            "expected a tensor as the pattern and a GRADIENT_TYPE as the gradient, "
            f"got {type(pattern).__name__} and {gradient!r}."
        )
    if pattern.shape != x.shape:
        raise ValueError(f"x has shape {list(x.shape)}, but the pattern {list(pattern.shape)}.")
    return ops.sparsify_like(x, pattern, gradient is GRADIENT_TYPE.STE)


def _require_floats(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"expected a floating-point tensor, got {got}.")
    if x.dim() == 0:
        raise ValueError("expected a tensor with at least one dimension, got a scalar.")
