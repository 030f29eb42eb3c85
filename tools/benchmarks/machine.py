"""What this machine is, and its measured FMA peak and memory bandwidth."""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from asp import _native

_PROBE_BYTES = 1 << 29


@dataclass
class Limits:
    flops: float
    bandwidth: float

    def __str__(self) -> str:
        return f"FMA peak {self.flops / 1e9:.0f} GFLOP/s, bandwidth {self.bandwidth / 1e9:.0f} GB/s"


def describe() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    kernels = _native.missing or f"{_native.instruction_set} kernels"
    return f"{names[0] if names else platform.machine()}, torch {torch.__version__}, {kernels}"


def measure_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("limits.cpp"), Path(folder, "limits.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        probe = ctypes.CDLL(str(built))
    probe.multiply.restype = probe.read_memory.restype = ctypes.c_long
    parts = torch.ones(_PROBE_BYTES // 4).view(-1, 1024).chunk(torch.get_num_threads())

    def best_rate(work: Callable[[torch.Tensor], int]) -> float:
        rates = []
        with ThreadPoolExecutor(len(parts)) as pool:
            for _ in range(20):
                start = time.perf_counter()
                rates.append(sum(pool.map(work, parts)) / (time.perf_counter() - start))
        return max(rates)

    def result() -> ctypes.Array:
        return (ctypes.c_float * 2)(0.5, 0)

    def read(part: torch.Tensor) -> int:
        return probe.read_memory(
            ctypes.c_void_p(part.data_ptr()), ctypes.c_long(part.nbytes), result()
        )

    return Limits(
        best_rate(lambda _: probe.multiply(ctypes.c_long(10**7), result())), best_rate(read)
    )
