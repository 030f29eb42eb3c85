"""What asp's Python costs: a call of a tiny packed layer, and bookkeeping on many layers."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

import asp
from benchmarks import peers
from benchmarks.timing import Result, Settings, race

_CALLS = 100


def call(settings: Settings) -> Iterator[Result]:
    layer, x = nn.Linear(64, 64), torch.randn(1, 64)
    asp.prune_model(layer)
    layers = {"asp": asp.pack(copy.deepcopy(layer)), "nn.Linear": layer}
    runs = {name: lambda f=f: [f(x) for _ in range(_CALLS)] for name, f in layers.items()}
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            laps = race(runs, settings.seconds)
        yield Result(f"packed call, {mode.__name__}", f"64->64, {_CALLS} calls", laps, is_cost=True)


@torch.no_grad()
def bookkeeping(settings: Settings) -> Iterator[Result]:
    models = {}
    for name, count in {"asp": 3000, "a tenth of the layers": 300}.items():
        model = models[name] = nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))
        asp.prune_model(model)
        asp.compile(peers.own_entry(model), kernels="sparse", backend="eager")(torch.ones(16))
    for function in (asp.summary, asp.apply_masks):
        runs = {name: lambda m=m, f=function: f(m) for name, m in models.items()}
        laps = race(runs, settings.seconds)
        yield Result(f"{function.__name__} after compiling", "3000 layers", laps, is_cost=True)
