"""What the compiler folds into int8 calls."""

import pytest
import torch
import torch.nn.functional as F
from support import Recorder, pruned
from tiny_models import BUILDERS
from torch import nn

import asp


class Layers(nn.ModuleList):
    def __init__(self, function, count):
        super().__init__(nn.Linear(64, 64, bias=at % 2) for at in range(count))
        self.function = function

    def forward(self, x):
        return self.function(x, *self)


@torch.no_grad()
def ops_of(model, x):
    recorder, expected = Recorder(), model(x.clone())
    torch.testing.assert_close(asp.compile(model, backend=recorder)(x.clone()), expected)
    return [name.split(".")[1].removeprefix("packed_") for name in recorder.asp_ops()], recorder


def writes_between(x, a, b):
    y = a(x)
    x.mul_(2)
    return y, b(x)


@pytest.mark.parametrize(
    ("function", "count", "expected"),
    [
        (lambda x, a, b: F.silu(a(x)) * b(x), 2, ["linear_pair"]),
        (lambda x, *all: [each(x).view(-1) for each in all], 4, ["linear_triple", "linear"]),
        (lambda x, a: (x + F.dropout(a(x), 0.5, False)).relu(), 1, ["linear_add"]),
        (lambda x, a, b: b(a(x)), 2, ["linear", "linear"]),
        (lambda x, a: a(x) + x[0], 1, ["linear"]),
        (lambda x, a: a(x).relu() + x, 1, ["linear"]),
        (writes_between, 2, ["linear", "linear"]),
    ],
)
def test_calls_are_joined_only_where_that_changes_nothing(function, count, expected):
    ops, _ = ops_of(asp.quantize(pruned(Layers(function, count))), torch.randn(2, 5, 64))
    assert ops == expected


def test_a_llama_block_is_four_calls():
    model = asp.quantize(pruned(BUILDERS["llama"]().eval()))
    model.config.use_cache = False
    ops, _ = ops_of(model, torch.randint(96, (2, 5)))
    assert ops == ["linear_triple", "linear_add", "linear_pair", "linear_add"] * 2 + ["linear"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.second, self.linears = (
            nn.Conv2d(16, 16, 1),
            Layers(lambda x, a, b, c: c(a(x) * b(x)) + x, 3),
        )

    def forward(self, x):
        y = (self.second(self.norm(self.first(x)).relu()) + x).relu()
        return self.linears(y.flatten(2))


def test_a_convolution_takes_its_batch_norm():
    _, recorder = ops_of(asp.quantize(pruned(Block().eval())), torch.randn(2, 16, 8, 8))
    assert not any("batch_norm" in each or "relu" in each for each in recorder.targets())


@torch.no_grad()
def test_inductor_runs_them_with_dynamic_shapes():
    model = asp.quantize(pruned(Block().eval()))
    fast = asp.compile(model, dynamic=True)
    for batch in (2, 5):
        x = torch.randn(batch, 16, 8, 8)
        torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0)


@torch.no_grad()
def test_inductor_gives_each_format_its_own_kernel():
    model = Layers(
        lambda x, *all: [each(x) for each in all[:3]] + [each(x) + x for each in all[3:]], 6
    )
    asp.prune_model(model, layers=["0", "3"])
    asp.prune_model(model, 8, 16, layers=["1", "4"])
    x = torch.randn(3, 64)
    torch.testing.assert_close(asp.compile(asp.quantize(model))(x), model(x))
