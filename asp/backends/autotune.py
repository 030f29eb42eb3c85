"""Sparse or dense? Decided once for each problem and machine, by timing both."""

from __future__ import annotations

import math
import statistics
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter

import torch
from torch import Tensor

from asp.backends import tuning_cache
from asp.backends.backend import Backend, Problem
from asp.state.runs import DENSE, Run, bucket_of

TURNED_OFF = Run(DENSE, 'turned off by kernels="dense"')
TOO_SMALL = Run(DENSE, "too small: calling a kernel would cost more than it saves")
_UNCHECKED = Run(DENSE, "not checked against dense yet: that needs finite inputs, outside capture")
FAILED = "the sparse kernel failed"

_FEWEST_MULTIPLIES = 1 << 19
_MEMORY_BOUND_TOKENS = 8  # fewer tokens take as long: the time goes into reading the weights
_MARGIN = 1.05
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.05, 5, 25
_REMATCH_LENGTH = 5  # times the first timing's
_STEADY = 1.15  # the median over the fastest time, on an idle machine
_TOLERANCE = 0.03  # of the largest result: several roundings in bfloat16

Candidates = Sequence[Callable[[], Tensor]]  # the sparse way to a result, then dense ones
_decisions: dict[Hashable, Run] = {}
_failures: dict[Hashable, Run] = {}
_lock = threading.RLock()


def is_too_small(shape: Sequence[int], tokens: int) -> bool:
    most = max(1 << bucket_of(tokens), _MEMORY_BOUND_TOKENS)
    return math.prod(shape) * most < _FEWEST_MULTIPLIES


def autotune(
    backend: Backend, problem: Problem, kernels: str, candidates: Callable[[], Candidates]
) -> Run:
    """`kernels` is `asp.compile`'s option. `candidates` is called only if they have to run."""
    if kernels == "dense":
        return TURNED_OFF
    if not problem.tokens or (kernels == "auto" and is_too_small(problem.shape, problem.tokens)):
        return TOO_SMALL
    if kernels == "auto" and torch.are_deterministic_algorithms_enabled():
        kernels = "by rule"
    bucketed = problem._replace(
        layout=problem.layout._replace(density=round(problem.layout.density, 1)),
        tokens=1 << bucket_of(problem.tokens),
    )
    key = (bucketed, backend.machine(), kernels)
    with _lock:
        run = _decisions.get(key) or (tuning_cache.load(key) if kernels == "auto" else None)
        if run is None:
            with torch.no_grad():
                run, lasts = _decide(backend, bucketed, problem.tokens, kernels, candidates)
            if lasts:
                tuning_cache.store(key, run)
        if run is not _UNCHECKED:
            _decisions[key] = run
    return run


def _decide(
    backend: Backend, problem: Problem, tokens: int, kernels: str, make: Callable[[], Candidates]
) -> tuple[Run, bool]:
    """The decision, and whether other processes may rely on it."""
    if backend.is_capturing():
        return _UNCHECKED, False
    kernel = backend.kernel_name(problem.layout.format)
    candidates = make() if backend.needs_checking or kernels == "auto" else ()
    if backend.needs_checking and (fault := _compare(*candidates[:2])) is not None:
        return fault, False
    if kernels == "sparse":
        return Run(kernel, 'forced by kernels="sparse"'), False
    should_win = backend.wins_by_rule(problem)
    if kernels == "by rule":
        return Run(
            kernel if should_win else DENSE, "by rule: deterministic algorithms are on"
        ), False
    speed_up, is_steady = _measure(backend, candidates, 1)
    if speed_up < _MARGIN and should_win:  # a burst of other load levels a short timing
        speed_up, is_steady = _measure(backend, candidates, _REMATCH_LENGTH)
    wins, plural = speed_up >= _MARGIN, "s" * (tokens > 1)
    reason = f"sparse ran at {speed_up:.2f}x the speed of dense on {tokens} token{plural}"
    return Run(kernel if wins else DENSE, reason), wins or is_steady or not should_win


def _measure(backend: Backend, candidates: Candidates, length: int) -> tuple[float, bool]:
    """Sparse's speed over the fastest dense one's, and whether the times were steady."""

    def seconds(candidate: Callable[[], Tensor]) -> float:
        start = perf_counter()
        candidate()
        backend.wait()
        return perf_counter() - start

    warm_up = sum(map(seconds, candidates))
    rounds = [list(map(seconds, candidates))]
    affordable = int(_SECONDS / min(warm_up, sum(rounds[0])))
    for _ in range(length * min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS) - 1):
        rounds.append(list(map(seconds, candidates)))
    times = [(statistics.median_low(laps), min(laps)) for laps in zip(*rounds, strict=True)]
    sparse, *dense = map(sum, times)
    return min(dense) / sparse, all(median <= _STEADY * least for median, least in times)


def _compare(sparse: Callable[[], Tensor], dense: Callable[[], Tensor]) -> Run | None:
    """None if they agree."""
    try:
        actual = sparse()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return fall_back(error)
    expected = dense()
    largest = expected.abs().amax().item()
    if not 0 < largest < torch.inf:
        return _UNCHECKED
    if (actual - expected).abs_().amax().item() <= _TOLERANCE * largest:
        return None
    return fall_back("its result differs from the dense one")


def or_dense(
    backend: Backend, problem: Hashable, sparse: Callable[[], Tensor], dense: Callable[[], Tensor]
) -> tuple[Tensor, Run | None]:
    """The result, and why if it is dense. Shapes share a decision, and a library may refuse one."""
    if (failure := _failures.get(problem)) is None:
        try:
            return sparse(), None
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or not backend.needs_checking:
                raise
            failure = _failures[problem] = fall_back(error)
    return dense(), failure


def fall_back(cause: object) -> Run:
    reason = f"{FAILED} ({str(cause).strip().splitlines()[0]})"
    warnings.warn(f"a layer runs dense: {reason}.", stacklevel=2)
    return Run(DENSE, reason)
