"""`asp.quantize` to int4: calibration, the layers that stay in int8, and what it refuses."""

import copy

import pytest
import torch
from support import assert_same_state, dtypes, error, pruned, rows, snapshot
from tiny_models import inputs_for, logits, tiny
from torch import nn
from transformers.pytorch_utils import Conv1D

import asp
import asp.hf
from asp.formats import table
from asp.inference import mixed_precision


def mlp():
    layers = [part for _ in range(4) for part in (nn.Linear(64, 64, bias=False), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).eval()


def noise(count=4):
    return list(torch.randn(count, 64, 64))


def texts(model):
    return [inputs_for(model, seed) for seed in range(16)]


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("prepare", [lambda m: m, pruned, lambda m: asp.pack(pruned(m))])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(100, 40), (8, 200, 100)),
        (lambda: Conv1D(40, 96), (1600, 96)),
        (lambda: nn.Conv1d(20, 40, 4, padding="same"), (100, 20, 11)),
        (lambda: nn.Conv2d(32, 40, 3, 2, 1), (200, 32, 7, 6)),
        (lambda: nn.Conv2d(64, 40, 1), (20, 64, 7, 6)),
    ],
)
def test_calibration_beats_rounding_each_group_alone(make, shape, prepare, dtype):
    layer = prepare(make().to(dtype))
    batch, x = (torch.randn(2, *shape) + 2).to(dtype)  # The mean correlates the inputs.
    plain = asp.unpack(copy.deepcopy(layer))
    matrix = plain.weight.T if isinstance(plain, Conv1D) else plain.weight
    matrix = matrix.unsqueeze(2) if matrix.dim() == 3 else matrix
    format, expected = table.smallest_format("int4", matrix), layer(x)
    matrix.copy_(format.unpack(format.pack(matrix)))
    y = asp.quantize(layer, "int4", calibration=[batch])(x)
    assert y.dtype is dtype and 0 < error(y, expected) < 0.8 * error(plain(x), expected)
    assert format.name in rows(layer)["weight"]["kernel"]


@pytest.mark.parametrize(
    ("options", "kernel", "reason"),
    [
        ({}, "sparse 2:4 int4", "quantized"),
        ({"n": 4, "m": 16}, "sparse 4:16 int8", "4:16 int8 is smaller than any int4 format"),
        ({"n": 8, "m": 16}, "dense int4", "int4 kernels keep at most 2 of every 4 entries"),
        ({"sparsity": 0.3}, "dense int4", "and it is unstructured"),
    ],
)
def test_a_mask_is_kept_and_the_summary_explains_the_format(options, kernel, reason):
    layer = nn.Linear(64, 64)
    layer.weight.data = torch.randn(64, 64) ** 3  # Many kept entries round to zero.
    mask = asp.get_masks(pruned(layer, **options))["weight"]
    row = rows(asp.quantize(layer, "int4", calibration=noise()))["weight"]
    assert row["kernel"].startswith(kernel) and reason in row["kernel_reason"]
    assert torch.equal(asp.get_masks(asp.unpack(layer))["weight"], mask)
    assert not layer.weight[~mask].any() and not layer.weight[~mask].signbit().any()


def test_a_dense_model_stays_dense_also_when_it_is_saved_as_floats(tmp_path):
    layer = nn.Linear(64, 64)
    layer.weight.data *= torch.rand(64, 64)
    row = rows(asp.quantize(layer, "int4", calibration=noise()))["weight"]
    assert (row["pattern"], row["density"], row["kernel_reason"]) == ("dense", 1, "quantized")
    asp.save_compressed(asp.unpack(layer), tmp_path)
    assert asp.calculate_density(layer.weight) < 0.9
    assert not asp.get_masks(asp.load_compressed(nn.Linear(64, 64), tmp_path))


def test_a_layer_that_no_batch_reaches_gets_int8():
    model = mlp()
    model[1].unused = nn.Linear(64, 64)
    row = rows(asp.quantize(model, "int4", calibration=noise()))["1.unused.weight"]
    assert row["dtype"] == "int8" and "calibration saw no inputs for it" in row["kernel_reason"]


@pytest.mark.parametrize(("factor", "dtype"), [(2, "int4"), (0.01, "int8")])
def test_the_head_gets_the_bits_that_its_measured_cost_calls_for(factor, dtype):
    model = tiny("llama")
    model.resize_token_embeddings(4096, mean_resizing=False)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.data *= factor  # This sets how much the errors of the blocks matter.
    expected = logits(model)
    asp.quantize(model, "int4", calibration=texts(model))
    *blocks, head = sorted(rows(model).values(), key=lambda row: "layers" not in row["name"])
    assert {row["dtype"] for row in blocks} == {"int4"} and head["dtype"] == dtype
    assert ("costs far more here" in head["kernel_reason"]) == (dtype == "int8")
    embedding, ids = model.get_input_embeddings(), torch.arange(96).view(2, 48)
    assert embedding.weight_codes is model.lm_head.weight_codes
    assert torch.equal(embedding(ids), model.lm_head.weight[ids])
    assert error(logits(model), expected) < 0.3


def test_a_causal_model_calibrates_on_its_own_text():
    model, state = tiny("llama"), torch.get_rng_state()
    expected = asp.quantize(
        tiny("llama"), "int4", calibration=asp.hf.generate_calibration(model, length=64)
    )
    torch.set_rng_state(state)
    assert_same_state(asp.quantize(model, "int4"), snapshot(expected))
    assert "int4" in dtypes(model) and torch.equal(torch.get_rng_state(), state)


class Branches(nn.Module):
    """A sum of four layers, of which the third matters far more than the others."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, x):
        return sum(size * layer(x) for size, layer in zip((1, 1, 9, 1), self.layers, strict=True))


@pytest.mark.parametrize(("budget", "in_int8"), [(0.1, []), (1e-3, [2])])
def test_a_budget_keeps_only_the_fragile_layers_in_int8(budget, in_int8):
    model = copy.deepcopy(dense := Branches())
    asp.quantize(model, "int4", calibration=noise(16), max_divergence=budget)
    found = list(rows(model).values())
    assert [index for index, row in enumerate(found) if row["dtype"] == "int8"] == in_int8
    assert all("fragile for max_divergence=0.001" in found[i]["kernel_reason"] for i in in_int8)
    assert asp.compare(model, dense, noise()).divergence <= budget


def in_int8(model):
    asp.quantize(model, layers="0")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"calibration": None}, "Sequential cannot generate its own. Pass some batches"),
        (in_int8, {}, "already has int8 weights, and int4 would round them a second time"),
        (in_int8, {"calibration": None}, "a second time"),
        (lambda model: model[2].weight.data[0].mul_(torch.nan), {}, "'2.weight' holds NaN"),
        (None, {"calibration": []}, "holds no batch"),
        (None, {"calibration": [torch.full((2, 64), torch.inf)]}, "gives a layer NaN or inf"),
        (None, {"max_divergence": 0}, "even int8 in every layer gives a divergence of"),
        (None, {"min_agreement": 0.9}, "no agreement measure"),
        (None, {"min_agreement": 2}, "from 0 to 1"),
        (None, {"weights": "int8", "max_divergence": 1}, "applies only to int4"),
    ],
)
def test_bad_input_raises_and_changes_nothing(change, options, message):
    model = pruned(mlp())
    if change is not None:
        change(model)
    before, masks = snapshot(model), asp.get_masks(model)
    with pytest.raises(ValueError, match=message):
        asp.quantize(model, **{"weights": "int4", "calibration": noise(), **options})
    assert_same_state(model, before)
    torch.testing.assert_close(asp.get_masks(model), masks)


def test_an_interrupted_trial_leaves_a_model_that_still_trains(monkeypatch):
    def interrupt(model, **_):
        assert "int4" in dtypes(model)
        raise KeyboardInterrupt

    monkeypatch.setattr(mixed_precision, "_divergence", interrupt)
    model = pruned(tiny("llama"))
    before, optimizer = snapshot(model), torch.optim.SGD(model.parameters())
    with pytest.raises(KeyboardInterrupt):
        asp.quantize(model, "int4", calibration=texts(model))
    assert_same_state(model, before)
    model(**inputs_for(model)).logits.sum().backward()
    optimizer.step()
    assert rows(model)["model.layers.0.mlp.up_proj.weight"]["density"] == 0.5


def test_int8_layers_may_be_left_out_and_a_second_call_changes_nothing():
    in_int8(model := mlp())
    asp.quantize(model, "int4", calibration=noise(), layers=["2", "4", "6"])
    assert dtypes(model) == ["int8", "int4", "int4", "int4"]
    before = snapshot(model)
    assert_same_state(asp.quantize(asp.quantize(model, "int4")), before)
    for options in {"layers": "0"}, {"max_divergence": 1}:
        with pytest.raises(ValueError, match="a second time"):
            asp.quantize(model, "int4", calibration=noise(), **options)
    sparser = asp.quantize(pruned(mlp(), 4, 16), "int4", calibration=noise())
    assert dtypes(asp.quantize(sparser, "int4")) == ["int8"] * 4


def test_a_head_whose_cost_cannot_be_measured_gets_int8():
    model = tiny("llama")
    model.register_forward_hook(lambda _, inputs, output: output.logits.argmax(dim=-1))
    assert dtypes(asp.quantize(model, "int4", calibration=texts(model))).count("int8") == 1
    assert model.lm_head.weight_format == "dense int8"


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_change_the_result(context):
    expected = copy.deepcopy(model := mlp())
    asp.quantize(expected, "int4", calibration=(batches := noise()))
    with context():
        asp.quantize(model, "int4", calibration=iter(batches))
    assert_same_state(model, snapshot(expected))
