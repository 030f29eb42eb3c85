"""What keeps a weight off the sparse kernels, whatever the shape of the product."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from asp.distributed import fsdp
from asp.kernels import records
from asp.kernels.choice import NOT_SPARSE
from asp.kernels.cuda import cusparselt
from asp.kernels.cuda.weights import refresh
from asp.model import gradient_readers, state
from asp.model.exclusions import excluded_parameters

OTHER_PATTERN = "on a GPU, only 2:4 along the inputs has a kernel"
UNMASKED = "it is being trained, and asp holds no mask for it"


@functools.lru_cache(maxsize=1)
def _index(generation: int) -> tuple[Container[int], Mapping[int, str]]:
    return set(state.masked_parameters()), excluded_parameters()


def is_masked(parameter: Tensor) -> bool:
    return id(parameter) in _index(state.generation())[0]


def is_gathered(parameter: Tensor) -> bool:
    return id(parameter) in fsdp.sharded_behind()


def exclusion(parameter: Tensor) -> str | None:
    return _index(state.generation())[1].get(id(parameter))


def obstacle(parameter: Tensor, view: Tensor, dtype: torch.dtype, is_trained: bool) -> str | None:
    """Why this weight must run dense for now. Pruning it, or loading others, may change that."""
    if is_gathered(parameter):
        return fsdp.GATHERED  # a packed copy would undo the sharding, and its memory comes and goes
    if (reason := exclusion(parameter)) is not None:
        return reason
    if is_trained and not is_masked(parameter):
        return UNMASKED  # a zero-initialised adapter looks sparse, but only until its first step
    if cusparselt.serves(view):
        if refresh(view, parameter).format is not None:
            return None
        masked = records.record_of(view).masked_owner(view)
        is_valid = masked is not None and masked[1].follow(parameter)
        return OTHER_PATTERN if is_valid else NOT_SPARSE.reason
    is_sparse = records.record_of(view).packed(view, dtype, parameter) is not None
    return None if is_sparse else NOT_SPARSE.reason


def policy_refusal(parameter: Tensor) -> str | None:
    """Why the parameter's gradient must stay dense."""
    if (policy := gradient_readers.reader_of(parameter)) is None or not is_masked(parameter):
        return None
    return (
        f"sparse_weight_grad=True leaves out the gradients of pruned entries, which {policy} "
        "needs. Compile without it, or use SET or GMP."
    )
