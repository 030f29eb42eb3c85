"""Chooses the sparse or the dense kernel by timing both, once for each problem and machine.

A *problem* is a matmul's weight shape, storage format and number of *tokens* (input rows). Token
counts are rounded up to a power of two, `1 << bucket_of(tokens)`. A decision is a `Run`: the name
of the chosen kernel, and the reason that `asp.summary` shows. A *backend* offers one device's
sparse kernels. If it `needs_verification`, as cuSPARSELt does, its result is first compared with
the dense one.
"""

from __future__ import annotations

import math
import statistics
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter

import torch
from torch import Tensor

from asp._text import first_line
from asp.backends import tuning_cache
from asp.backends.backend import Backend, TuningProblem
from asp.state.runs import DENSE, Run, bucket_of

TURNED_OFF = Run(DENSE, 'turned off by kernels="dense"')
TOO_SMALL = Run(DENSE, "too small: calling a kernel would cost more than it saves")
# This decision is never cached, so the comparison with dense is tried again on the next request.
_UNCHECKED = Run(DENSE, "not checked against dense yet: that needs finite inputs, outside capture")
FAILED = "the sparse kernel failed"  # The reason of every fallback to dense starts with this.

_MIN_MULTIPLICATIONS = 1 << 19  # A matmul with fewer is too small for a sparse kernel.
# Reading the weights dominates up to this many tokens, so fewer tokens take just as long.
_MEMORY_BOUND_TOKENS = 8
_MIN_SPEED_UP = 1.05  # The speed-up that the sparse kernel needs to be chosen.
# A timing aims to last _SECONDS, within these limits on its rounds. A round runs each kernel once.
_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 0.05, 5, 25
_RETRY_LENGTH = 5  # A second timing is this many times as long as the first.
_STEADY = 1.15  # On an idle machine, the median time is at most this multiple of the fastest.
# How far sparse may differ from dense, relative to the largest output. It allows bfloat16 rounding.
_TOLERANCE = 0.03

Candidate = Callable[[], Tensor]  # One implementation of a matmul, bound to its operands.
Candidates = Sequence[Candidate]  # The sparse implementation, then the dense ones.
_decisions: dict[Hashable, Run] = {}  # The results of `autotune` in this process.
_failures: dict[Hashable, Run] = {}  # The calls for which `run_or_fall_back` saw an error.
_lock = threading.RLock()


def is_too_small(shape: Sequence[int], tokens: int) -> bool:
    """Return whether a weight of this shape has too little work for a sparse kernel to win."""
    rounded_tokens = max(1 << bucket_of(tokens), _MEMORY_BOUND_TOKENS)
    return math.prod(shape) * rounded_tokens < _MIN_MULTIPLICATIONS


def autotune(
    backend: Backend, problem: TuningProblem, kernels: str, candidates: Callable[[], Candidates]
) -> Run:
    """Return the kernel to use and the reason.

    `kernels` is the option of `asp.compile`: "auto" times both kernels, while "sparse" and "dense"
    force one. `candidates` builds the implementations, and is called only if they have to be run.
    """
    if kernels == "dense":
        return TURNED_OFF
    if not problem.tokens or (kernels == "auto" and is_too_small(problem.shape, problem.tokens)):
        return TOO_SMALL
    if kernels == "auto" and torch.are_deterministic_algorithms_enabled():
        kernels = "by rule"  # A timing could choose differently each time, so predict the winner.
    key = (_bucketed(problem), backend.machine(), kernels)
    with _lock:
        # `tuning_cache` keeps decisions on disk, for other processes.
        run = _decisions.get(key) or (tuning_cache.load(key) if kernels == "auto" else None)
        if run is None:
            with torch.no_grad():
                run, is_reusable = _decide(backend, problem, kernels, candidates)
            if is_reusable:
                tuning_cache.store(key, run)
        if run is not _UNCHECKED:
            _decisions[key] = run
    return run


def _bucketed(problem: TuningProblem) -> TuningProblem:
    """Round the density and the token count, so that similar problems share one decision."""
    # The weight's `density` is the fraction of the dense matmul's multiplications that remain.
    traits = problem.traits._replace(density=round(problem.traits.density, 1))
    return problem._replace(traits=traits, tokens=1 << bucket_of(problem.tokens))


def _decide(
    backend: Backend, problem: TuningProblem, kernels: str, make: Callable[[], Candidates]
) -> tuple[Run, bool]:
    """Return the decision, and whether it is reliable enough to store for other processes.

    `make` builds the implementations to compare and to time. `kernels` is "auto", "sparse" or
    "by rule", which follows the backend's prediction of the winner and times nothing.
    """
    # No result can be read while a CUDA graph is being captured.
    if backend.is_capturing():
        return _UNCHECKED, False
    kernel = backend.kernel_name(problem.traits.format)
    candidates = make() if backend.needs_verification or kernels == "auto" else ()
    if backend.needs_verification and (fault := _compare(backend, *candidates[:2])) is not None:
        return fault, False
    if kernels == "sparse":
        return Run(kernel, 'forced by kernels="sparse"'), False
    should_win = backend.wins_by_heuristic(_bucketed(problem))
    if kernels == "by rule":
        reason = "by rule: deterministic algorithms are on"
        return Run(kernel if should_win else DENSE, reason), False
    speed_up, is_steady = _measure(backend, candidates, 1)  # A timing of the usual length.
    if speed_up < _MIN_SPEED_UP and should_win:  # Other load may have distorted the short timing.
        speed_up, is_steady = _measure(backend, candidates, _RETRY_LENGTH)
    wins, plural = speed_up >= _MIN_SPEED_UP, "s" if problem.tokens > 1 else ""
    reason = f"sparse ran at {speed_up:.2f}x the speed of dense on {problem.tokens} token{plural}"
    # If sparse lost against the prediction and the times were noisy, the decision is not stored.
    return Run(kernel if wins else DENSE, reason), wins or is_steady or not should_win


def _measure(backend: Backend, candidates: Candidates, length: int) -> tuple[float, bool]:
    """Return the speed-up over the fastest dense candidate, and whether the times were steady.

    `length` multiplies the number of rounds.
    """

    def seconds(candidate: Candidate) -> float:
        start = perf_counter()
        candidate()
        backend.wait()
        return perf_counter() - start

    warm_up = sum(map(seconds, candidates))
    rounds = [list(map(seconds, candidates))]
    affordable = int(_SECONDS / min(warm_up, sum(rounds[0])))
    for _ in range(length * min(max(affordable, _MIN_ROUNDS), _MAX_ROUNDS) - 1):
        rounds.append(list(map(seconds, candidates)))
    times = [(statistics.median_low(laps), min(laps)) for laps in zip(*rounds, strict=True)]
    # Each candidate is judged by the sum of its median time and its best time.
    sparse, *dense = map(sum, times)
    return min(dense) / sparse, all(median <= _STEADY * least for median, least in times)


def _compare(backend: Backend, sparse: Candidate, dense: Candidate) -> Run | None:
    """Return None if the two results agree, and otherwise the decision to run dense."""
    try:
        actual = sparse()
    except RuntimeError as error:
        return fall_back_or_raise(backend, error)
    expected = dense()
    largest = expected.abs().amax().item()
    if not 0 < largest < torch.inf:
        return _UNCHECKED
    if (actual - expected).abs_().amax().item() <= _TOLERANCE * largest:
        return None
    return _dense_fallback("its result differs from the dense one")


def run_or_fall_back(
    backend: Backend, problem: Hashable, sparse: Candidate, dense: Candidate
) -> tuple[Tensor, Run | None]:
    """Run `sparse`, or `dense` if that fails. Return the result, and why it ran dense or None.

    The sparse kernel can fail although the autotuner chose it. Similar shapes share one decision,
    so this exact shape may never have been tried, and cuSPARSELt may refuse it. A failure is
    remembered under the key `problem`.
    """
    if (failure := _failures.get(problem)) is None:
        try:
            return sparse(), None
        except RuntimeError as error:
            failure = _failures[problem] = fall_back_or_raise(backend, error)
    return dense(), failure


def fall_back_or_raise(backend: Backend, error: RuntimeError) -> Run:
    """Return the decision to run dense after a sparse kernel's error, or raise that error again.

    The fallback is only for a third-party library, such as cuSPARSELt, which may refuse valid work.
    An error in asp's own kernels is raised, because running dense would hide the bug. An
    out-of-memory error is raised too, because running dense would not cure it.
    """
    if isinstance(error, torch.OutOfMemoryError) or not backend.needs_verification:
        raise error
    return _dense_fallback(error)


def _dense_fallback(cause: object) -> Run:
    """Warn that the sparse kernel failed, and return the decision to run dense."""
    reason = f"{FAILED} ({first_line(cause)})"
    warnings.warn(f"a layer runs dense: {reason}.", stacklevel=2)
    return Run(DENSE, reason)
