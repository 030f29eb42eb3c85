"""Sparse or dense, for products that race on their real operands: gradients, and all on a GPU."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from asp import _native
from asp.kernels import choice
from asp.kernels.cuda import cusparselt
from asp.kernels.packing import DTYPES, Layout
from asp.kernels.records import DENSE, Run

_UNCHECKED = Run(DENSE, "not checked against dense yet: that needs finite inputs, outside capture")
_GPU_TOLERANCE = 0.03  # of the largest result: several roundings in bfloat16
_GPU_WINS_FROM = 4096  # in every dimension, by published figures


class Contest(NamedTuple):
    """Two ways to one result. `sparse` gives None if its operand turns out not to be sparse."""

    name: Hashable  # contests that agree in this and in all below share a decision
    shape: tuple[int, ...]  # the weight's
    layout: Layout
    tokens: int
    sparse: Callable[[], Tensor | None]
    dense: Callable[[], Tensor]


_decisions: dict[Hashable, Run] = {}


def settle(contest: Contest, operand: Tensor, how: str) -> tuple[Tensor, Run]:
    """The result, by the faster way on the device of `operand`."""
    device = operand.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):  # the op's output dtype is already fixed
            return settle(contest, operand, how)
    run = _decide(contest, operand, how)
    result = None if run.kernel == DENSE else contest.sparse()
    if result is not None:
        return result, run
    return contest.dense(), run if run.kernel == DENSE else choice.NOT_SPARSE


def obstacle(operand: Tensor, dtype: torch.dtype) -> str | None:
    """Why no sparse kernel multiplies `dtype` on the device of `operand`."""
    if cusparselt.serves(operand):
        return cusparselt.obstacle(operand.device, dtype)
    if not operand.is_cpu:
        return f"no sparse kernel for the device {operand.device.type}"
    return _native.missing if dtype in DTYPES else f"no sparse kernel for {dtype}"


def _decide(contest: Contest, operand: Tensor, how: str) -> Run:
    weights = torch.Size(contest.shape).numel()
    if how == choice.NEVER:
        return choice.TURNED_OFF
    if not weights * contest.tokens or (
        how != choice.FORCED and choice.is_too_small(weights, contest.tokens)
    ):
        return choice.TOO_SMALL
    key = (choice.situation_of(contest[:3], contest.tokens, how), operand.device)
    with choice.racing:
        run = _decisions.get(key)
        if run is None:
            run = _first_decision(contest, operand, how)
            if run not in (choice.NOT_SPARSE, _UNCHECKED):
                _decisions[key] = run
    return run


def _first_decision(contest: Contest, operand: Tensor, how: str) -> Run:
    if (reason := obstacle(operand, contest.layout.dtype)) is not None:
        return Run(DENSE, reason)
    if cusparselt.serves(operand):
        return _decide_on_gpu(contest, operand.device, how)
    kernel = choice.kernel_name(contest.layout.format)
    if how == choice.FORCED:
        return choice.forced(kernel)
    if torch.are_deterministic_algorithms_enabled():
        return choice.by_rule(contest.shape, contest.layout, contest.tokens, how)
    if contest.sparse() is None:
        return choice.NOT_SPARSE
    return choice.race([contest.sparse, contest.dense], kernel, contest.tokens)


def _decide_on_gpu(contest: Contest, device: torch.device, how: str) -> Run:
    """cuSPARSELt checks little and has given wrong results, so each shape is compared once."""
    if cusparselt.is_capturing():
        return _UNCHECKED
    try:
        actual = contest.sparse()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return _fall_back(f"cuSPARSELt failed ({str(error).strip().splitlines()[0]})")
    if actual is None:
        return choice.NOT_SPARSE
    expected = contest.dense()
    largest = expected.abs().amax().item()
    if not 0 < largest < torch.inf:
        return _UNCHECKED
    if not (actual - expected).abs_().amax().item() <= _GPU_TOLERANCE * largest:
        return _fall_back("cuSPARSELt's result differs from the dense one")
    del actual, expected
    if how == choice.FORCED:
        return choice.forced(cusparselt.KERNEL)
    if torch.are_deterministic_algorithms_enabled():
        wins = min(*contest.shape, 1 << (contest.tokens - 1).bit_length()) >= _GPU_WINS_FROM
        return Run(cusparselt.KERNEL if wins else DENSE, choice.BY_RULE)

    def finish(contender: Callable[[], object]) -> None:
        contender()
        cusparselt.wait_for(device)

    contenders = [functools.partial(finish, each) for each in (contest.sparse, contest.dense)]
    return choice.race(contenders, cusparselt.KERNEL, contest.tokens)


def _fall_back(reason: str) -> Run:
    warnings.warn(f"a layer runs dense: {reason}.", stacklevel=2)
    return Run(DENSE, reason)
