"""Interleaved timing, and its results."""

import contextlib
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from benchmarks.machine import Limits

Contenders = dict[str, Callable[[], object]]
_FEWEST_ROUNDS, _BURST = 7, 0.03
_OWN_POOLS = ("onnxruntime", "llama.cpp")
_POOL_SETTLES = 0.02  # Seconds for a runtime's spinning threads to release the cores.


@dataclass
class Settings:
    seconds: float
    data: Path | None
    kept: Path | None = None  # A cache folder for models that take minutes to prune.


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Use an empty autotuner cache, so that no figure depends on an earlier run."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ASP_CACHE_DIR=folder):
        yield


def burst(run: Callable[[], object], seconds: float = _BURST) -> float:
    """Call `run` repeatedly for `seconds`, at least once, and return the median time."""
    laps, end = [], time.perf_counter() + seconds
    while not laps or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps)


def race(contenders: Contenders, seconds: float, in_bursts: bool = False) -> dict[str, list[float]]:
    """Return each contender's time in every round. Each round uses a new random order.

    Bursts are for short calls of runtimes with thread pools of their own, which wake slowly.
    """
    for run in [*contenders.values()] * 2:
        run()
    laps: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler, rounds = list(contenders), random.Random(0), 0
    end = time.perf_counter() + seconds
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < end:
        shuffler.shuffle(order)
        for name in order:
            if any(each.startswith(_OWN_POOLS) for each in contenders):
                time.sleep(_POOL_SETTLES)
            laps[name].append(burst(contenders[name], _BURST if in_bursts else 0))
        rounds += 1
    return laps


@dataclass
class Result:
    """Contenders whose name starts with "asp" are asp's; the first of them is the one judged."""

    group: str
    case: str
    laps: dict[str, list[float]]
    tokens: int = 0
    multiplies: float = 0  # The multiplications that asp's kernel performs.
    bytes_read: float = 0  # The bytes of weights that asp's kernel reads.
    note: str = ""
    quality: dict[str, float] = field(default_factory=dict)  # Each contender's task score.
    is_cost: bool = False  # Report asp's time over the peer's, instead of a speed-up.
    threads: int = field(default_factory=torch.get_num_threads)

    @property
    def ours(self) -> list[str]:
        return [name for name in self.laps if name.startswith("asp")]

    @property
    def peers(self) -> list[str]:
        """The names of the other contenders, fastest first."""
        others = (name for name in self.laps if name not in self.ours)
        return sorted(others, key=lambda name: statistics.median(self.laps[name]))

    def ratio(self, peer: str | None = None, own: str | None = None) -> float:
        pairs = zip(self.laps[peer or self.peers[0]], self.laps[own or self.ours[0]], strict=True)
        speed_up = statistics.median(theirs / ours for theirs, ours in pairs)
        return 1 / speed_up if self.is_cost else speed_up

    def describe(self, limits: Limits) -> str:
        seconds = statistics.median(self.laps[self.ours[0]])
        parts = [f"{self.ratio(peer):.2f}x {peer}" for peer in self.peers]
        parts += [f"[{own}: {self.ratio(own=own):.2f}x]" for own in self.ours[1:]]
        if self.multiplies:
            parts.append(f"{2 * self.multiplies / seconds / limits.flops:.0%} of FMA peak")
        if self.bytes_read:
            parts.append(f"{self.bytes_read / seconds / limits.bandwidth:.0%} of bandwidth")
        measure = "time" if self.is_cost else "speed"
        details = ", ".join(filter(None, [*parts, self.note]))
        return f"{self.group}: {self.case}: {seconds * 1e3:.3g} ms, {measure} {details}"


def geometric_means(results: list[Result]) -> Iterator[str]:
    groups: dict[tuple[str, int], list[float]] = {}
    for result in results:
        groups.setdefault((result.group, result.threads), []).append(result.ratio())
    for (group, threads), ratios in groups.items():
        mean, spread = statistics.geometric_mean(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        yield f"{group}, {threads} thread(s): {mean:.2f}x ({len(ratios)} cases, {spread})"
