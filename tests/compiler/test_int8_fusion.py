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


@pytest.mark.parametrize("pattern", [(2, 4), (4, 16)])
def test_a_llama_block_is_four_calls(pattern):
    model = asp.quantize(pruned(BUILDERS["llama"]().eval(), *pattern))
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


class Convolutions(nn.ModuleList):
    def __init__(self, function):
        super().__init__(nn.Conv2d(32, 32, 3, padding=1) for _ in range(4))
        self.function = function

    def forward(self, x):
        first, *others = self
        return self.function(x, first(x), *others)


def two_residual_blocks(x, y, a, b, c):
    y = (b(a(y)) + y).relu()
    return (c(a(y)) + y).relu().view(-1)


def writes_to_a_view_of_the_result(x, y, a, b, c):
    y.view(-1)[::2] = 0
    return b(a(y)) + y


@pytest.mark.parametrize(
    ("function", "overwrites"),
    [
        (two_residual_blocks, 2),
        (writes_to_a_view_of_the_result, 0),
        (lambda x, y, a, b, c: a(y) + y, 0),
        (lambda x, y, a, b, c: a(y) + x, 0),
        (lambda x, y, a, b, c: (a(x) + y, y), 0),
        (lambda x, y, a, b, c: (a(x) + y, b(y)), 0),
        (lambda x, y, a, b, c: (y[0], a(x) + y), 0),
        (lambda x, y, a, b, c: (a(x) + y, b(x) + y), 1),
    ],
)
def test_a_residual_is_overwritten_only_if_nothing_reads_it_later(function, overwrites):
    model = asp.quantize(pruned(Convolutions(function), 4, 16))
    _, recorder = ops_of(model, torch.randn(2, 32, 5, 6))
    assert sum("in_place" in name for name in recorder.asp_ops()) == overwrites


@torch.no_grad()
def test_inductor_and_exports_overwrite_residuals_rightly(tmp_path):
    model = asp.quantize(pruned(Convolutions(two_residual_blocks).eval(), 4, 16))
    x = torch.randn(2, 32, 5, 6)
    asp.export(model, tmp_path / "model.pt2", x)
    for run in (asp.compile(model), asp.load_exported(tmp_path / "model.pt2")):
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize(
    ("norm", "rows", "is_lowered"),
    [
        (nn.LayerNorm(64), 256, True),
        (nn.LayerNorm(64, eps=0.5, elementwise_affine=False), 256, True),
        (nn.LayerNorm(64), 4, False),
        (nn.LayerNorm((2, 64)), 256, False),
    ],
)
def test_a_large_layer_norm_runs_on_asps_kernel(norm, rows, is_lowered):
    model = asp.quantize(nn.Sequential(nn.Linear(64, 64), norm))
    ops, _ = ops_of(model, torch.randn(rows, 2, 64))
    assert ("layer_norm" in ops) == is_lowered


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
        lambda x, *all: [each(x) for each in all[:6]] + [each(x) + x for each in all[6:]], 12
    )
    asp.prune_model(model, layers=["0", "6", "4", "10"])
    asp.prune_model(model, 8, 16, layers=["1", "7"])
    asp.prune_model(model, 4, 16, layers=["2", "8"])
    x = torch.randn(3, 64)
    asp.quantize(model, "int4", calibration=[x], layers=["4", "5", "10", "11"])
    torch.testing.assert_close(asp.compile(asp.quantize(model))(x), model(x))
