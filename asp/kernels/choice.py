"""Sparse or dense? Decided once for each shape, dtype and machine, by a short race."""

from __future__ import annotations

import functools
import statistics
import threading
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Protocol

import torch
from torch import Tensor

from asp import _native
from asp.kernels import records
from asp.kernels.packing import GENERAL, Layout, Packed
from asp.kernels.records import DENSE, Run

# How an op chooses. TRAINING charges each call with packing, as the weights change every step.
FORCED, AUTO, TRAINING = "forced", "auto", "training"
TRIAL = "trial"  # sparse, and leaves no note
NEVER = "never"

NOT_SPARSE = Run(DENSE, "the weight is not sparse")
TURNED_OFF = Run(DENSE, 'turned off by kernels="dense"')
TOO_SMALL = Run(DENSE, "too small: calling a kernel would cost more than it saves")

BY_RULE = "by rule: deterministic algorithms are on"
_FEWEST_MULTIPLIES = 1 << 19
_MEMORY_BOUND_TOKENS = 8  # fewer tokens take as long: the time goes into reading the weights
# Past both of these the ratio no longer moves, so a race need not be as large as the real call.
_MOST_TOKENS, _MOST_MULTIPLIES = {AUTO: 512, TRAINING: 2048}, 1 << 29
_MARGIN = 1.05
_RACE_SECONDS = 0.05
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
_REMATCH_LENGTH = 5  # times a first race's
_ROTATED_TOKENS, _ROTATED_BYTES = 32, 96 << 20

Contender = Callable[[Tensor], object]


class Operation(Hashable, Protocol):
    """A kind of product. Equal operations share their decisions."""

    def contenders(self, weight: Tensor, dtype: torch.dtype, tokens: int) -> Sequence[Contender]:
        """Functions of a weight that do about `tokens` of work: the sparse one, then dense ones."""


_decisions: dict[Hashable, Run] = {}
racing = threading.RLock()


def packed_if_chosen(
    operation: Operation,
    weight: Tensor,
    owner: Tensor | None,
    dtype: torch.dtype,
    tokens: int,
    how: str,
) -> Packed | None:
    """An op's choice for one call, noted for the summary: the packed weight, or None for dense."""
    record = records.record_of(weight)
    situation = situation_of(operation, tokens, how)
    run = record.choices.get(situation)
    if run is None:
        run = choose(operation, weight, owner, dtype, tokens, how)
        if run is not NOT_SPARSE:
            record.choices[situation] = run
    packed = None if run.kernel == DENSE else record.packed(weight, dtype, owner)
    if packed is None and run.kernel != DENSE:
        run = NOT_SPARSE
    if how != TRIAL and run is not record.run:
        if run is NOT_SPARSE:
            warn_if_pattern_lost(weight)
        record.note(run)
    return packed


def choose(
    operation: Operation,
    weight: Tensor,
    owner: Tensor | None,
    dtype: torch.dtype,
    tokens: int,
    how: str,
) -> Run:
    if how in _MOST_TOKENS and is_too_small(weight.numel(), tokens):
        return TOO_SMALL
    packed = records.record_of(weight).packed(weight, dtype, owner)
    if packed is None:
        return NOT_SPARSE
    if how not in _MOST_TOKENS:
        return forced(kernel_name(packed.format))
    if torch.are_deterministic_algorithms_enabled():
        return by_rule(packed.shape, packed.layout, tokens, how)
    tokens = min(tokens, max(_MOST_TOKENS[how], _MOST_MULTIPLIES // weight.numel()))
    key = (situation_of(operation, tokens, how), packed.shape, packed.layout)
    with racing:
        if key not in _decisions:
            _decisions[key] = _by_race(
                operation,
                weight if owner is None else _versioned(weight, owner),
                packed,
                tokens,
                how,
            )
        return _decisions[key]


def is_too_small(weights: int, tokens: int) -> bool:
    # By the bucket's largest count, so that all of a bucket's counts get the same answer.
    bucket_top = 1 << (tokens - 1).bit_length()
    return weights * max(bucket_top, _MEMORY_BOUND_TOKENS) < _FEWEST_MULTIPLIES


def kernel_name(format: str) -> str:
    return f"sparse {format} ({_native.instruction_set})"


@functools.cache
def forced(kernel: str) -> Run:
    return Run(kernel, 'forced by kernels="sparse"')


def warn_if_pattern_lost(weight: Tensor) -> None:
    owner = records.masked_owner(weight)
    if owner is not None:
        owner[1].warn_lost("runs dense")


def situation_of(operation: Hashable, tokens: int, how: str) -> Hashable:
    # Token counts share a decision up to the next power of two, which bounds the races.
    return (
        operation,
        (tokens - 1).bit_length(),
        how,
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        _native.instruction_set,
    )


def _versioned(view: Tensor, owner: Tensor) -> Tensor:
    return owner.detach().as_strided(view.shape, view.stride(), view.storage_offset())


def by_rule(shape: Sequence[int], layout: Layout, tokens: int, how: str) -> Run:
    """What races usually find. It errs towards dense."""
    tokens = 1 << (tokens - 1).bit_length()
    wins = (
        _native.instruction_set != "portable"
        and torch.Size(shape).numel() * max(tokens, _MEMORY_BOUND_TOKENS) >= 8 * _FEWEST_MULTIPLIES
        and shape[0] >= 64
        and layout.density <= (0.4 if layout.format == GENERAL else 0.6)
        # Dense 16-bit products may have hardware of their own.
        and (layout.dtype == torch.float32 or (tokens <= 2 and len(shape) == 2))
        and (how != TRAINING or tokens >= 512)
    )
    return Run(kernel_name(layout.format) if wins else DENSE, BY_RULE)


def _by_race(operation: Operation, weight: Tensor, packed: Packed, tokens: int, how: str) -> Run:
    # With few tokens, a model's layers push each other out of the cache. Racing one weight
    # over and over would hide that.
    weights = [weight]
    if tokens <= _ROTATED_TOKENS and how != TRAINING:
        weights = records.lookalikes(weight)[: max(1, _ROTATED_BYTES // weight.nbytes)]

    def lap(contender: Contender) -> None:
        for each in weights:
            if how == TRAINING:
                records.record_of(each).drop_packed()
            contender(each)

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        contenders = operation.contenders(weight, packed.dtype, tokens)
        laps = [functools.partial(lap, contender) for contender in contenders]
        run = race(laps, kernel_name(packed.format), tokens)
        # A burst of other load levels a short race, and the decision would stand for good.
        if (
            run.kernel == DENSE
            and by_rule(packed.shape, packed.layout, tokens, how).kernel != DENSE
        ):
            run = race(laps, kernel_name(packed.format), tokens, _REMATCH_LENGTH)
        return run


def race(
    contenders: Sequence[Callable[[], object]], kernel: str, tokens: int, length: int = 1
) -> Run:
    """The first contender is the sparse one."""

    def seconds(contender: Callable[[], object]) -> float:
        start = perf_counter()
        contender()
        return perf_counter() - start

    warm_up = sum(map(seconds, contenders))
    rounds = [list(map(seconds, contenders))]
    affordable = int(_RACE_SECONDS / min(warm_up, sum(rounds[0])))
    for _ in range(length * min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS) - 1):
        rounds.append(list(map(seconds, contenders)))
    sparse, *dense = (statistics.median_low(laps) + min(laps) for laps in zip(*rounds, strict=True))
    speed_up = min(dense) / sparse
    reason = (
        f"sparse ran at {speed_up:.2f}x the speed of dense on {tokens} token{'s' * (tokens > 1)}"
    )
    return Run(kernel if speed_up >= _MARGIN else DENSE, reason)
