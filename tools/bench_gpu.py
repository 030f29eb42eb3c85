"""Race asp against dense on a CUDA device, in bfloat16. docs/performance.md has the method."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Callable, Iterator

import torch
from benchmarks import peers, training
from benchmarks.machine import Limits
from benchmarks.timing import Result, Settings, race, untuned
from torch import nn

import asp

_CALLS = 10  # Calls between two synchronizations, as a model's layers also run back to back.


def _repeated(run: Callable, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    def calls() -> torch.Tensor:
        for _ in range(_CALLS):
            y = run(x)
        torch.cuda.synchronize()
        return y

    return calls


def inference(settings: Settings, width: int) -> Iterator[Result]:
    layer = nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
    dense, x = copy.deepcopy(layer), torch.randn_like(layer.weight)
    asp.prune_model(layer)
    dense.load_state_dict(layer.state_dict())
    torch.compiler.reset()
    runs = {
        "asp": asp.compile(peers.own_entry(layer)),
        "asp, CUDA graphs": asp.compile(peers.own_entry(layer), mode="reduce-overhead"),
        "eager": dense,
        "inductor": torch.compile(peers.own_entry(dense)),
    }
    contenders = {name: _repeated(run, x) for name, run in runs.items()}
    with torch.no_grad():
        for run in contenders.values():
            training.assert_near([run()], [dense(x)])
        laps = race(contenders, settings.seconds)
    case = f"{width}->{width}, {width} tokens, {_CALLS} calls"
    yield Result("inference", case, laps, note=peers.reasons(layer))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device, and torch sees none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    settings = Settings(seconds=1, data=None)
    suites = [inference(settings, width) for width in (4096, 8192)]
    for result in itertools.chain(*suites, training.mlp(settings, 44160, "cuda", torch.bfloat16)):
        print(result.describe(Limits(flops=1, bandwidth=1)), flush=True)


if __name__ == "__main__":
    with untuned():
        main()
