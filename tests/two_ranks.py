"""What the tests that run under torchrun share."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import asp


class Uneven(nn.Module):
    """Its shards split a tile, a group of inputs, an odd number of rows, and a single row."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(16, 12)
        self.table = nn.Parameter(torch.randn(12, 8) / 4)  # inputs first, as in GPT-2
        self.odd, self.single = nn.Linear(8, 7), nn.Linear(8, 1)

    def forward(self, x):
        hidden = (self.first(x).tanh() @ self.table).tanh()
        return torch.cat([self.odd(hidden), self.single(hidden)], dim=1)


def fsdp(model, blocks=None):
    mesh = init_device_mesh("cpu", (2,))
    for block in [model.first] if blocks is None else blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fsdp}
POLICIES = {
    "fixed": lambda: None,
    "RigL": lambda: asp.RigL(update={"freq": 2}),
    "SET": lambda: asp.SET(update={"freq": 2}),
    "GMP": lambda: asp.GMP(update={"freq": 2, "stop": 5}),
    "SRSTE": lambda: asp.SRSTE(decay=0.01),
}


def start(model, policy, **options):
    (asp.prepare if policy in ("GMP", "SRSTE") else asp.prune_model)(model, **options)
    return model


def train(model, optimizer, steps, *, alone=False):
    """Each rank takes half of the batch, or all of it."""
    for step in steps if isinstance(steps, range) else range(steps):
        generator = torch.Generator().manual_seed(step)
        x, y = torch.randn(8, 16, generator=generator), torch.randn(8, 8, generator=generator)
        own = slice(None) if alone else slice(dist.get_rank(), None, 2)
        (model(x[own]) - y[own]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def full(tensors):
    return {
        name.removeprefix("module."): (each.full_tensor() if isinstance(each, DTensor) else each)
        .detach()
        .clone()
        for name, each in tensors.items()
    }


def assert_ranks_agree(tensors):
    both = [None, None]
    dist.all_gather_object(both, full(tensors))
    torch.testing.assert_close(*both, rtol=0, atol=0)


def assert_sparse(model, pattern="2:4"):
    masks, weights = full(asp.get_masks(model)), full(model.state_dict())
    assert_ranks_agree(masks)
    assert_ranks_agree(weights)
    assert masks and not any(weights[name][~mask].any() for name, mask in masks.items())
    layers = [each for each in asp.summary(model).to_dict()["layers"] if each["masked"]]
    assert {(each["pattern"], each["valid"]) for each in layers} == {(pattern, True)}
