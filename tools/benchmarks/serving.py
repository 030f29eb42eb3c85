"""`asp.export` on one short request against the other runtimes, and its start-up time."""

import copy
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

import asp
from benchmarks import models
from benchmarks.int8_peers import Peers
from benchmarks.timing import Result, Settings, race

MAX_LENGTH = 1280
_ANY_SHAPE = (({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},),)
_REQUEST_TOKENS, _SECONDS = 24, 10  # The second is a multiple of --seconds.
scratch = tempfile.TemporaryDirectory()


def exported(model: nn.Module, name: str, *example: Any, **options: Any) -> Any:
    path, start = (
        Path(scratch.name, name.replace(" ", "-") + ".pt2"),
        time.perf_counter(),
    )
    asp.export(model, path, *example, **options)
    seconds, held = time.perf_counter() - start, {*model.parameters(), *model.buffers()}
    weights = sum(each.nbytes for each in held)
    print(
        f"  {name}: exported in {seconds:.0f} s, {path.stat().st_size / 1e6:.1f} MB for "
        f"{weights / 1e6:.1f} MB of weights",
        flush=True,
    )
    return asp.load_exported(path)


def request(settings: Settings) -> Iterator[Result]:
    for recipe, model in models.classifiers(settings):
        yield _request(settings, f"DistilBERT, {recipe} int8", model)


@torch.no_grad()
def _request(settings: Settings, title: str, floats: nn.Module) -> Result:
    """Time one short request. asp's export takes any shape; OpenVINO's is fixed to this shape."""
    texts = models.sentences(settings)[:, :_REQUEST_TOKENS].contiguous()
    ids, quantized = texts[:1], asp.quantize(copy.deepcopy(floats))
    served = exported(quantized, title.replace(":", "-"), ids, dynamic_shapes=_ANY_SHAPE)
    runs = {"asp": lambda x: [served(x)]}
    runs |= Peers(floats.eval(), [(each[None],) for each in texts], "transformer").runs((ids,))
    exact, errors = floats(texts), []
    for name, run in runs.items():
        got = torch.cat([torch.as_tensor(run(each[None])[0]).clone() for each in texts])
        errors.append(f"{(got - exact).norm() / exact.norm():.1%} {name}")
    contenders = {name: functools.partial(run, ids) for name, run in runs.items()}
    laps = race(contenders, _SECONDS * settings.seconds, in_bursts=True)
    note = f"errors {', '.join(errors)}"
    return Result(title, f"1x{_REQUEST_TOKENS} tokens", laps, note=note)


_START = """
import sys, time
start = time.perf_counter()
import torch
imported = time.perf_counter()
import asp
path, ids = sys.argv[1], torch.arange(100, 108)[None]
model = {load}
loaded = time.perf_counter()
model.generate(ids, max_new_tokens=4, min_new_tokens=4)
answered = time.perf_counter()
model.generate(ids + 1, max_new_tokens=128, min_new_tokens=128)
speed = 128 / (time.perf_counter() - answered)
print(f"import torch {{imported - start:.1f}} s, then loaded in {{loaded - imported:.1f}} s "
      f"and answered after {{answered - imported:.1f}} s; {{speed:.0f}} tokens/s")
"""
_MEMORY = """
import resource, sys, torch, asp
served = asp.load_exported(sys.argv[1])
for request in range(1, 101):
    ids = torch.randint(100, 40000, (1, 8 + request * 37 % 200))
    served.generate(ids, max_new_tokens=100, min_new_tokens=100)
    pages = int(open("/proc/self/statm").read().split()[1])
    if request in (10, 50, 100):
        print(f"{pages * resource.getpagesize() / 1e6:.0f} MB after {request}00 tokens", end="; ")
"""


def start_up(settings: Settings) -> Iterator[Result]:
    """Time the start of each way to serve, in a new process. Single runs give no ratios."""
    model = asp.quantize(models.pruned(hf.AutoModelForCausalLM, models.SMOLLM))
    asp.save_compressed(model, folder := Path(scratch.name, "int8"))
    exported(model, "int8", max_length=MAX_LENGTH)
    file, packed = folder.with_suffix(".pt2"), "asp.hf.SparseAutoModel.from_pretrained(path)"
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "PYTHONWARNINGS": "ignore"}
    for name, program, path in [
        ("packed", _START.format(load=packed), folder),
        ("compiled, first start", _START.format(load=f"asp.compile({packed})"), folder),
        ("compiled, later starts", _START.format(load=f"asp.compile({packed})"), folder),
        ("exported", _START.format(load="asp.load_exported(path)"), file),
        ("exported", _MEMORY, file),
    ]:
        environment = os.environ | caches | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        done = subprocess.run(
            [sys.executable, "-c", program, path], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        print(f"  {name}: {done.stdout.strip()}", flush=True)
    yield from ()
