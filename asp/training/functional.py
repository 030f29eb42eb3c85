"""Functions that make any tensor 2:4 sparse during training, with the names that torchao uses."""

from __future__ import annotations

import enum

from torch import Tensor

from asp.training import ops

# For each `algo`, whether it ranks entries by their signed value instead of their magnitude.
_IS_SIGNED = {"": False, "largest_abs_values_greedy": False, "largest_values_greedy": True}


class GRADIENT_TYPE(enum.Enum):
    """How `semi_structured_sparsify_like` treats the gradient.

    DENSE and SPARSE both zero it at the pruned entries. STE, the straight-through estimator, passes
    it on unchanged.
    """

    DENSE = 1
    SPARSE = 2
    STE = 3


class Backend(str, enum.Enum):
    """torchao's names for its GPU libraries. asp accepts either, and picks a kernel by device."""

    CUTLASS = "cutlass"
    CUSPARSELT = "cusparselt"


def semi_structured_sparsify(x: Tensor, algo: str = "", backend: str = "cutlass") -> Tensor:
    """Return `x` with only two entries kept in each row and each column of every 4×4 tile.

    The result is a dense tensor with zeros, not a sparse subclass. Its gradient passes straight
    through to `x`. Under `asp.compile`, a linear that consumes it runs sparse.

    Args:
        x: A floating-point tensor. Its leading dimensions are flattened to form the rows.
        algo: "" and "largest_abs_values_greedy" keep the largest possible sum of magnitudes in
            each tile. "largest_values_greedy" keeps the largest sum of signed values.
        backend: "cutlass", "cusparselt" or a `Backend`. It has no effect on the result.

    >>> import torch
    >>> semi_structured_sparsify(torch.tensor([[1.0, -5.0, 2.0, 0.5]]))
    tensor([[ 0., -5.,  2.,  0.]])
    """
    _require_floats(x)
    if algo not in _IS_SIGNED:
        raise ValueError(f"unknown algo {algo!r}. Choose one of {list(_IS_SIGNED)}.")
    if not isinstance(backend, Backend) and backend not in ("cutlass", "cusparselt"):
        raise ValueError(f"unknown backend {backend!r}. Choose 'cutlass' or 'cusparselt'.")
    # This is a registered torch op, so that `asp.compile` can find it in a graph.
    return ops.sparsify(x, _IS_SIGNED[algo])


def semi_structured_sparsify_like(
    x: Tensor, pattern: Tensor, gradient: GRADIENT_TYPE = GRADIENT_TYPE.SPARSE
) -> Tensor:
    """Return `x` with zeros wherever `pattern` is zero.

    Args:
        x: A floating-point tensor.
        pattern: A result of `semi_structured_sparsify`, with the same shape as `x`.
        gradient: Whether the gradient is masked too (SPARSE or DENSE), or passed on whole (STE).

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
        raise ValueError(f"x has shape {list(x.shape)}, but pattern has {list(pattern.shape)}.")
    return ops.sparsify_like(x, pattern, gradient is GRADIENT_TYPE.STE)


def _require_floats(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"expected a floating-point tensor, got {got}.")
    if x.dim() == 0:
        raise ValueError("expected a tensor with at least one dimension, got a scalar.")
