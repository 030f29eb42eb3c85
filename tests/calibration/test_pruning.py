import copy

import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_same_state, mlp, pruned, rows, snapshot
from tiny_models import BUILDERS, inputs_for, logits, tiny
from torch import nn

import asp
from asp.calibration.batches import Batch, Padding
from asp.calibration.matmul_calls import uses_in_call
from asp.masks.matrix import to_matrix
from asp.pruning import calibrated

METHODS = ["wanda", "sparsegpt", "admm"]


def data(*shape, count=4):
    """Correlated across channels, which is what the solvers make use of."""
    return [
        torch.randn(shape) * 0.2
        + torch.randn(shape).mean(dim=-1 if len(shape) < 4 else 1, keepdim=True) * 4
        for _ in range(count)
    ]


class Reversed(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(32, 8), nn.Linear(16, 32)

    def forward(self, x):
        self.noted = x.relu_()[:, :8]  # an input written to, and state kept on the module
        return self.last(self.first(x).relu() + self.noted.repeat(1, 4))


@pytest.mark.parametrize("method", METHODS[:2])
def test_each_layer_sees_its_pruned_predecessors(method):
    model, batches = Reversed(), data(20, 16)
    expected, given = copy.deepcopy(model), copy.deepcopy(batches)
    asp.prune_model(model, method=method, calibration=(each for each in batches))
    assert not hasattr(model, "noted")
    torch.testing.assert_close(batches, given)

    inputs = [x.relu() for x in batches]
    asp.prune_model(expected.first, method=method, calibration=inputs)
    hidden = [expected.first(x).relu() + x[:, :8].repeat(1, 4) for x in inputs]
    asp.prune_model(expected.last, method=method, calibration=hidden)
    assert_same_state(model, snapshot(expected))


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (1, {"stride": 2, "padding": 1}),
        (2, {"padding": "same", "dilation": (2, 1), "groups": 2}),
        (2, {"stride": (2, 1), "padding": (0, 2)}),
        (3, {"padding": "valid"}),
    ],
)
def test_a_convolutions_patches_give_its_output(rank, options):
    convolve = getattr(F, f"conv{rank}d")
    x, weight = (
        torch.randn(2, 12, *[7] * rank),
        torch.randn(8, 12 // options.get("groups", 1), *[3] * rank),
    )
    found = uses_in_call(
        convolve.__name__,
        (x, weight),
        options,
        lambda each: each is weight,
        Padding(nn.ReLU(), Batch(0, (), {})),
    )
    outputs = [torch.cat(list(use.inputs(4))) @ to_matrix(use.views[0], 4).T for use in found]
    expected = convolve(x, weight, **options).movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close(torch.cat(outputs, dim=1), expected, atol=1e-4, rtol=1e-4)


LAYERS = {
    "conv": (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), (4, 8, 6, 6)),
    "grouped": (
        lambda: nn.Conv2d(16, 8, 3, groups=2).to(memory_format=torch.channels_last),
        (4, 16, 6, 6),
    ),
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 2, stride=2, groups=2), (4, 16, 6, 6)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (4, 9, 16)),
    "bare matmul": (lambda: Call(lambda x, a: x @ a, (16, 8)), (30, 16)),
    "weight on the left": (lambda: Call(lambda x, a: a @ x.T, (8, 16)), (30, 16)),
    "bfloat16": (lambda: nn.Linear(16, 8).bfloat16(), (30, 16)),
}


@pytest.mark.parametrize("options", [{}, {"algo": asp.MASK_2D_BEST}, {"sparsity": 0.6}], ids=str)
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_every_kind_of_layer_loses_less_than_by_magnitude(name, options):
    build, shape = LAYERS[name]
    dense = build().eval()
    x, *batches = (each.to(next(dense.parameters()).dtype) for each in data(*shape, count=9))
    model = pruned(copy.deepcopy(dense), calibration=batches, **options)
    plain = pruned(copy.deepcopy(dense), **options)
    assert all(
        row["valid"] and row["density"] <= 0.5 and not row["fallback"]
        for row in rows(model).values()
    )
    assert (model(x) - dense(x)).norm() < 0.7 * (plain(x) - dense(x)).norm()


@pytest.mark.parametrize("name", BUILDERS)
def test_hugging_face_models_need_no_fallback_and_repeat(name):
    dense = tiny(name)
    batches = [inputs_for(dense, seed) for seed in range(8)]
    model, again = (pruned(tiny(name).train(), calibration=batches) for _ in range(2))
    assert_same_state(model, snapshot(again))
    assert all(module.training for module in model.modules())
    assert (logits(model.eval()) - logits(dense)).norm() < (
        logits(pruned(tiny(name))) - logits(dense)
    ).norm()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_padding_does_not_count(name):
    ids, real = torch.randint(2, 96, (6, 12)), torch.arange(12) < torch.randint(3, 12, (6, 1))
    states = [
        snapshot(
            pruned(tiny(name), calibration=[{"input_ids": each, "attention_mask": real.long()}])
        )
        for each in (ids, ids.masked_fill(~real, 5))
    ]
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_does_not_count_in_torchs_encoder(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    x, is_padding = torch.randn(8, 8, 16), torch.arange(8) >= torch.randint(2, 8, (8, 1))
    states = []
    for each in (x, x.masked_fill(is_padding[..., None], 7)):
        batch = (each if batch_first else each.transpose(0, 1), None, is_padding)
        states.append(snapshot(pruned(copy.deepcopy(layer), calibration=[batch])))
    torch.testing.assert_close(*states)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare, self.never, self.common = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.common(self.rare(x) if len(x) == 7 else x)


def test_a_layer_that_no_batch_reaches_falls_back_and_says_so():
    model = Branches()
    expected = pruned(copy.deepcopy(model.never))
    with pytest.warns(
        UserWarning, match="'never.weight' is pruned by magnitude.*no calibration batch"
    ):
        asp.prune_model(model, calibration=[*data(9, 16), *data(7, 16)])
    assert [name for name, row in rows(model).items() if row["fallback"]] == ["never.weight"]
    assert torch.equal(model.never.weight, expected.weight)


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.5}])
def test_an_expert_that_no_token_reaches_falls_back_alone(options):
    model = tiny("mixtral")
    with pytest.warns(UserWarning, match="experts"):
        asp.prune_model(model, calibration=[torch.tensor([[5]])], **options)
    for expert in model.model.layers[0].mlp.experts.down_proj:
        assert asp.calculate_density(expert) == 0.5


@pytest.mark.parametrize("method", METHODS)
def test_dead_channels_and_a_single_sample_give_finite_weights(method):
    x = torch.randn(1, 16)
    x[:, :6] = 0
    model = pruned(mlp(), method=method, calibration=[x])
    assert all(each.isfinite().all() for each in model.parameters())
    assert all(row["density"] == 0.5 for row in rows(model).values())


def test_no_signal_and_no_solution_fall_back(monkeypatch):
    with pytest.warns(UserWarning, match="inputs are zero"):
        pruned(nn.Linear(8, 8), calibration=[torch.zeros(3, 8)])
    monkeypatch.setattr(calibrated, "_DAMPINGS", (-9.0,))
    with pytest.warns(UserWarning, match="no finite solution"):
        model = pruned(mlp(), method="sparsegpt", calibration=data(9, 16))
    assert_same_state(model, snapshot(pruned(mlp())))


def test_a_registered_mask_function_chooses_and_the_values_are_refitted():
    asp.add_supported_layer(
        nn.Linear, mask_fn=lambda s, *, n, m: (torch.arange(s.shape[1]) % m < n).expand_as(s)
    )
    layer = nn.Linear(8, 4)
    before = layer.weight.detach().clone()
    asp.prune_model(layer, calibration=data(9, 8))
    assert layer.weight[:, :2].all() and not torch.equal(layer.weight[:, :2], before[:, :2])


def test_autocast_and_inference_mode_do_not_change_the_solver():
    batches = data(9, 16)
    expected = pruned(mlp()[:1], calibration=batches)
    with torch.autocast("cpu"):
        assert_same_state(pruned(mlp()[:1], calibration=batches), snapshot(expected))
    with torch.inference_mode():
        model = mlp()[:1]
    assert_same_state(pruned(model, calibration=batches), snapshot(expected))


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        with torch.autocast("cpu", enabled=False), torch.set_grad_enabled(True):
            return self.fault(x)


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize("permute", [False, True])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda x: x * torch.nan, ValueError, "gives '3.weight' NaN"),
        (lambda x: x[:, :5], ValueError, "fails on calibration batch 0"),
        (interrupt, KeyboardInterrupt, None),
    ],
)
def test_a_failure_halfway_restores_the_model(fault, error, message, permute):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), Faulty(fault), nn.Linear(16, 4))
    model[0].eval()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        asp.prune_model(model, calibration=data(9, 16), permute=permute)
    assert_same_state(model, before)
    assert [each.training for each in model] == [False, True, True, True]
    assert asp.get_masks(model) == {} and torch.is_grad_enabled()
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "holds no batch"),
        ({"calibration": "file.txt"}, "iterable of batches"),
        ({"calibration": ["some text"]}, "calibration batch 0 must be a tensor"),
        ({"calibration": [(torch.ones(2, 16), torch.ones(2))]}, "no labels"),
        ({"method": "wanda"}, "needs calibration="),
        ({"method": "magnitude", "calibration": [torch.ones(2, 16)]}, "reads no calibration"),
        ({"permute": True}, "needs example_inputs or calibration"),
        ({"permute": True, "sparsity": 0.5}, "only n:m"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        asp.prune_model(mlp(), **options)
