"""Speeds up training by choosing a 2:4 mask for weights or activations on every forward pass.

The functions and classes take the same arguments as those in `torchao.sparsity.training`.
"""

from asp.training.functional import (
    GRADIENT_TYPE,
    Backend,
    semi_structured_sparsify,
    semi_structured_sparsify_like,
)
from asp.training.layers import SemiSparseActivationLinear, SemiSparseLinear
from asp.training.swap import (
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
)

__all__ = [
    "GRADIENT_TYPE",
    "Backend",
    "SemiSparseActivationLinear",
    "SemiSparseLinear",
    "semi_structured_sparsify",
    "semi_structured_sparsify_like",
    "swap_linear_with_semi_sparse_linear",
    "swap_semi_sparse_linear_with_linear",
]
