"""What asp's Python costs: a tiny packed layer's call, bookkeeping, and the optimizer hook."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.optim import optimizer as optimizer_module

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


def optimizer_hook(settings: Settings) -> Iterator[Result]:
    """What the hook for undecorated optimizers costs the training step of a model without masks."""
    asp.prune_model(masked := nn.Linear(64, 64))  # the first mask installs the hook
    hooks = optimizer_module._global_optimizer_pre_hooks
    installed = dict(hooks)
    for count, width in ((1, 16), (100, 16), (12, 256)):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(32, width)

        def steps(with_hook: bool, model=model, optimizer=optimizer, x=x) -> None:
            hooks.clear()
            hooks.update(installed if with_hook else {})
            for _ in range(10):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        runs = {"asp": partial(steps, True), "no hook": partial(steps, False)}
        laps = race(runs, settings.seconds)
        hooks.update(installed)
        case = f"{count} x {width}->{width}, 10 AdamW steps"
        yield Result("training without masks", case, laps, is_cost=True)
    del masked
