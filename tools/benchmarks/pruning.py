"""Times choosing masks, and applying them after an optimizer step."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

import asp
from benchmarks.timing import Result, Settings, race


def masks(settings: Settings) -> Iterator[Result]:
    weight = torch.randn(4096, 4096)
    for algo in asp.MaskAlgo:
        assert asp.check_sparsity(weight * asp.create_mask(weight, algo=algo), algo=algo)
        contenders = {
            "asp": lambda algo=algo: asp.create_mask(weight, algo=algo),
            "clone": weight.clone,
        }
        yield Result(algo.name, "4096x4096", race(contenders, settings.seconds), is_cost=True)


def optimizer_step(settings: Settings) -> Iterator[Result]:
    for width, fused in [(768, False), (128, False), (768, True)]:
        model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(4)))
        plain = copy.deepcopy(model)
        asp.prune_model(model)
        for parameter in [*model.parameters(), *plain.parameters()]:
            parameter.grad = torch.randn_like(parameter)
        contenders = {
            "asp": asp.decorate(torch.optim.AdamW(model.parameters(), fused=fused)).step,
            "undecorated": torch.optim.AdamW(plain.parameters(), fused=fused).step,
        }
        laps = race(contenders, settings.seconds)
        assert all(layer["valid"] for layer in asp.summary(model).to_dict()["layers"])
        group = "fused AdamW step" if fused else "AdamW step"
        yield Result(group, f"4 encoder layers of width {width}", laps, is_cost=True)


def idle_policy(settings: Settings) -> Iterator[Result]:
    contenders = {}
    for name, policy in {"asp": asp.RigL(update={"steps": [10**9]}), "no policy": None}.items():
        model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512) for _ in range(4)))
        asp.prune_model(model)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        step = asp.decorate(torch.optim.AdamW(model.parameters()), policy).step
        contenders[name] = lambda step=step, model=model: step()  # This keeps the model alive.
    laps = race(contenders, settings.seconds)
    yield Result("RigL between updates", "4 encoder layers of width 128", laps, is_cost=True)
