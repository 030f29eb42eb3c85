"""The patterns that a layer may get under a budget, with the time that each saves and its cost.

A *step* takes one layer from dense, or from a milder pattern, to a sparser one. A layer's *loss
increase* is an estimate of how far pruning it moves the model's outputs, in units that all layers
share. A `Job` holds the statistics from pruning one weight to its requested pattern.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from asp import _native
from asp.layers.skips import impossible_reason
from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.pruning.calibrated import Job

# The time of a quantized linear with each pattern that has its own kernel, as a fraction of the
# dense kernel's time. Dot-product instructions (VNNI) speed the dense kernel up more than the
# sparse ones. The floating-point kernels have about the proportions of the first row. The figures
# follow from the section on single layers in docs/performance.md.
_TIMES_WITHOUT_VNNI = {NM(8, 16): 0.65, NM(2, 4): 0.54, NM(4, 16): 0.36}
_TIMES_WITH_VNNI = {NM(8, 16): 0.89, NM(2, 4): 0.83, NM(4, 16): 0.56}
# Any other pattern runs on a general floating-point kernel, in which a kept weight takes about this
# many times as long as a weight in a dense layer.
_GENERAL_KERNEL_COST = 1.4
_MIN_SAVING = 1e-3  # So that the requested pattern is still a step, even if it saves no time.


class Step(NamedTuple):
    layer: int  # An index into the jobs.
    pattern: Pattern
    loss_increase: float
    saving: float  # In units of the time of one dense multiply-add.


def ranked_steps(jobs: Sequence[Job], increases: Sequence[float]) -> list[Step]:
    """Return the steps in descending order of saving per loss increase.

    `increases` has each layer's loss increase at its requested pattern. It is infinite if unknown,
    and that layer then gets no steps.
    """
    layers = (layer for layer, increase in enumerate(increases) if math.isfinite(increase))
    steps = [step for layer in layers for step in _steps_of(layer, jobs[layer], increases[layer])]
    return sorted(steps, key=lambda step: -step.saving / step.loss_increase)


def _steps_of(layer: int, job: Job, increase: float) -> Iterator[Step]:
    """Yield one layer's steps, each of which saves less time per loss increase than the one before.

    That is the convex hull of its choices. A pattern is left out if going straight on to a sparser
    one is a better trade.
    """
    requested, loss, saving = job.pattern, 0.0, 0.0
    choices = {
        pattern: (_removed_energy(pattern), 1 - relative_time(pattern))
        for pattern in (*_milder_patterns(job), requested)
    }
    scale = (increase + 1e-30) / _removed_energy(requested)
    while choices := {pattern: pair for pattern, pair in choices.items() if pair[0] > loss}:
        gains = {p: (s - saving) / (energy - loss) for p, (energy, s) in choices.items()}
        pattern = max(gains, key=gains.__getitem__)
        new_loss, new_saving = choices[pattern]
        saved = max(new_saving - saving, _MIN_SAVING * (new_loss - loss)) * job.multiplies
        yield Step(layer, pattern, scale * (new_loss - loss), saved)
        loss, saving = new_loss, new_saving


def relative_time(pattern: Pattern) -> float:
    """Return the time of a layer with this pattern on this processor, relative to a dense layer."""
    if isinstance(pattern, NM):
        times = [time for kernel, time in _kernel_times().items() if _fits(pattern, kernel)]
        return min(times or [1, _GENERAL_KERNEL_COST * _density(pattern)])
    return min(1, _GENERAL_KERNEL_COST * _density(pattern))


def _kernel_times() -> dict[NM, float]:
    return _TIMES_WITH_VNNI if "vnni" in _native.instruction_set else _TIMES_WITHOUT_VNNI


def _fits(pattern: NM, kernel: NM) -> bool:
    """Return whether every weight with `pattern` also has the kernel's pattern, as 1:4 has 4:16."""
    is_aligned = kernel.m % pattern.m == 0 or pattern.m % kernel.m == 0
    return is_aligned and pattern.n * max(1, kernel.m // pattern.m) <= kernel.n


def _density(pattern: Pattern) -> float:
    return pattern.n / pattern.m if isinstance(pattern, NM) else 1 - pattern.sparsity


def _milder_patterns(job: Job) -> Iterator[NM]:
    """Yield the kernels' patterns that lose less than the requested one, and suit the weight."""
    requested, candidate = job.pattern, job.candidate
    # A 2D pattern is requested for its transpose, which the others would lose. A user's own mask
    # function (`mask_fn`) is called only for the requested pattern.
    if not isinstance(requested, NM) or requested.is_2d or candidate.mask_fn is not None:
        return
    for pattern in _kernel_times():
        is_milder = _removed_energy(pattern) < _removed_energy(requested)
        is_possible = impossible_reason(candidate.weight, candidate.input_dim, pattern) is None
        if is_milder and is_possible and _density(pattern) >= _density(requested):
            yield pattern


@functools.cache
def _removed_energy(pattern: Pattern) -> float:
    """Return the share of a Gaussian matrix's squared norm that the pattern prunes.

    A layer's loss increase is about proportional to it. It is 9% for 8:16, 13% for 2:4 and 31% for
    4:16.
    """
    size = pattern.m * math.ceil(128 / pattern.m) if isinstance(pattern, NM) else 128
    generator = torch.Generator().manual_seed(0)
    squares = torch.randn(size, size, generator=generator, dtype=torch.float32, device="cpu") ** 2
    return max(float(squares[~choose_mask(squares, pattern, 1)].sum() / squares.sum()), 1e-9)
