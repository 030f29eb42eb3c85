"""`asp.quantize`: what it changes, what it refuses, and that the result works as a packed model."""

import copy
import io
import pickle

import pytest
import torch
from support import assert_same_state, dtypes, error, pruned, rows, snapshot
from tiny_models import BUILDERS
from torch import nn
from transformers.pytorch_utils import Conv1D

import asp


def mlp(width=64):
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 32)).eval()


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(96, 40), (2, 5, 96)),
        (lambda: nn.Linear(96, 40, bias=False), (96,)),
        (lambda: Conv1D(40, 96), (5, 96)),
        (lambda: nn.Conv1d(16, 40, 4, padding="same"), (16, 11)),
        (lambda: nn.Conv2d(32, 40, 3, 2, 1, padding_mode="reflect"), (2, 32, 7, 6)),
    ],
)
def test_layers_keep_their_results(make, shape, is_packed, dtype):
    layer, x = pruned(make().to(dtype)), torch.randn(shape).to(dtype)
    expected = layer(x)
    assert asp.quantize(asp.pack(layer) if is_packed else layer) is layer
    y = layer(x)
    assert (y.dtype, y.stride()) == (dtype, expected.stride()) and 0 < error(y, expected) < 0.015
    assert rows(layer)["weight"]["kernel"].startswith("sparse 2:4 int8")


@pytest.mark.parametrize(
    ("options", "kernel", "pattern"),
    [
        ({}, "sparse 2:4", "2:4"),
        ({"algo": asp.MASK_2D_GREEDY}, "sparse 2:4", "2:4"),
        ({"n": 1, "m": 4}, "sparse 4:16", "1:4"),
        ({"n": 2, "m": 8}, "sparse 4:16", "2:8"),
        ({"n": 4, "m": 16}, "sparse 4:16", "4:16"),
        ({"n": 4, "m": 8}, "sparse 8:16", "4:8"),
        ({"n": 8, "m": 16}, "sparse 8:16", "8:16"),
        ({"n": 3, "m": 4}, "dense", "3:4"),
        ({"sparsity": 0.5}, "dense", "unstructured"),
    ],
)
def test_patterns_are_reported_and_their_masks_come_back(options, kernel, pattern):
    layer = nn.Linear(128, 64)
    layer.weight.data = torch.randn(64, 128) ** 5  # many kept entries round to zero
    masks, weight = asp.get_masks(pruned(layer, **options)), layer.weight.detach().clone()
    row = rows(asp.quantize(layer))["weight"]
    assert row["kernel"].startswith(f"{kernel} int8") and row["pattern"].startswith(pattern)
    assert row["dtype"] == "int8" and row["density"] == masks["weight"].float().mean()
    assert ("at most 8 of every 16" in row["kernel_reason"]) == (kernel == "dense")
    asp.unpack(layer)
    assert type(layer) is nn.Linear and layer.weight.requires_grad and dtypes(layer) == ["float32"]
    assert torch.equal(asp.get_masks(layer)["weight"], masks["weight"])
    assert ((layer.weight - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    assert not layer.weight[~masks["weight"]].signbit().any()


def test_a_dense_model_stays_dense_though_entries_round_to_zero():
    model = mlp()
    model[0].weight.data.normal_()
    assert [(row["pattern"], row["density"]) for row in rows(asp.quantize(model)).values()] == [
        ("dense", 1.0)
    ] * 2
    assert not asp.get_masks(asp.unpack(model))


def test_two_four_takes_at_most_5_3_bits_a_weight():
    layer = asp.quantize(pruned(nn.Linear(256, 256, bias=False), method="random"))
    assert len(pickle.dumps(layer)) - len(pickle.dumps(nn.Linear(1, 1))) < 256 * 256 * 5.5 / 8
    assert sum(each.nbytes for each in layer.state_dict().values()) * 8 <= 5.3 * 256 * 256


def test_layers_that_stay_have_their_reason():
    model = nn.ModuleDict(
        {
            "taken": nn.Linear(64, 64),
            "excluded": nn.Linear(64, 64),
            "tiny": nn.Linear(768, 2),
            "stem": nn.Conv2d(3, 64, 7),
            "grouped": nn.Conv2d(64, 64, 3, groups=2),
            "wide": nn.Linear(64, 64).double(),
            "other": nn.Linear(64, 64),
        }
    )
    asp.set_excluded_layers(model, "excluded")
    before = dict(model.named_parameters())
    found = rows(asp.quantize(model, layers=[name for name in model if name != "other"]))
    assert found.pop("taken.weight")["dtype"] == "int8"
    reasons = ["excluded", "too small", "3 input channels", "ungrouped", "float64", "not selected"]
    for (name, row), reason in zip(found.items(), reasons, strict=True):
        assert reason in row["kernel_reason"] and model.get_parameter(name) is before[name]


def test_nothing_to_quantize_warns():
    with pytest.warns(UserWarning, match="nothing to quantize in Linear:\n  weight: too small"):
        asp.quantize(nn.Linear(4, 4))


def test_quantizing_twice_changes_nothing():
    model = asp.quantize(pruned(mlp()))
    before = snapshot(model)
    assert_same_state(asp.quantize(model, calibration=[torch.randn(4, 64)]), before)


def spoil(value):
    return lambda model: model[2].weight.data.__setitem__(asp.get_masks(model)["2.weight"], value)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"weights": "int3"}, "unknown weights='int3'"),
        (spoil(torch.nan), {}, "'2.weight' holds NaN or inf"),
        (spoil(-torch.inf), {}, "'2.weight' holds NaN or inf"),
        (lambda model: model[2].weight.data.fill_(1), {}, "lost its 2:4 pattern"),
        (None, {"layers": "3"}, "matches nothing"),
        (None, {"layers": nn.GELU}, "holds no linear"),
        (None, {"calibration": []}, "holds no batch"),
        (None, {"calibration": [torch.ones(2, 3)]}, "fails on calibration batch 0"),
        (None, {"calibration": [torch.full((2, 64), torch.nan)]}, "batch 0 gives a layer NaN"),
    ],
)
def test_bad_input_raises_and_changes_nothing(change, options, message):
    model = pruned(mlp())
    if change is not None:
        change(model)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        asp.quantize(model, **options)
    assert_same_state(model, before)
    assert len(asp.get_masks(model)) == 2 and not model[0]._forward_pre_hooks


def test_a_model_off_the_cpu_is_refused():
    model = mlp()
    model[2].to("meta")
    with pytest.raises(ValueError, match=r"'2.weight' is on the device meta, .* on the CPU"):
        asp.quantize(model)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_backward_pass_raises(backend):
    model = asp.quantize(BUILDERS["llama"]())
    run, ids = asp.compile(model, backend=backend) if backend else model, torch.ones(1, 4).long()
    for output in (run(ids).logits, model.get_input_embeddings()(ids)):
        with pytest.raises(RuntimeError, match=r"cannot be trained. Call asp.unpack"):
            output.sum().backward()


@torch.no_grad()
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(64, 64), (99, 64)), (lambda: nn.Conv1d(64, 64, 3), (9, 64, 9))],
)
def test_calibration_tames_outlying_inputs(make, shape):
    layer, sizes = make(), torch.ones(64, *[1] * (len(shape) - 2))
    sizes[5] = 200
    layer.weight[:, 5] /= 200
    x, plain = torch.randn(shape) * sizes, asp.quantize(copy.deepcopy(layer))
    tuned = asp.quantize(copy.deepcopy(layer), calibration=[torch.randn(shape) * sizes])
    assert error(tuned(x), layer(x)) < 0.3 * error(plain(x), layer(x))
    assert error(asp.unpack(tuned).weight, layer.weight) < 0.01


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_state_dict(model):
    fresh = asp.quantize(type(model)(model.config).eval())
    fresh.load_state_dict(model.state_dict())
    return fresh


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("twin_of", [copy.deepcopy, reloaded, through_state_dict])
def test_a_tied_embedding_shares_the_heads_table(name, twin_of):
    model, ids = pruned(BUILDERS[name]().eval()), torch.randint(96, (2, 9))
    names = rows(model)
    for norm in model.modules():  # outliers, so that calibration gives the head shifts
        if "Norm" in type(norm).__name__:
            norm.weight[0] = 9
    expected, twin = model(ids).logits, twin_of(asp.quantize(model, calibration=[ids]))
    assert twin.get_output_embeddings().weight_shifts.any()
    assert torch.equal(twin(ids).logits, model(ids).logits) and len(rows(twin)) == len(names)
    assert error(twin(ids).logits, expected) < 0.03 and twin.dtype is torch.float32
    table, head = twin.get_input_embeddings(), twin.get_output_embeddings()
    assert table.weight_codes is head.weight_codes and torch.equal(table(ids), head.weight[ids])
    with pytest.raises(IndexError):
        table(torch.tensor([96]))
    asp.unpack(twin)
    assert table.weight is head.weight and type(table) is nn.Embedding


@torch.no_grad()
@pytest.mark.parametrize("is_pruned", [False, True])
def test_an_embedding_that_scales_its_rows_still_does(is_pruned):
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 3 * super().forward(ids)

    model, ids = nn.Sequential(Scaled(50, 64), nn.Linear(64, 50)), torch.arange(50)
    model[1].weight = model[0].weight
    if is_pruned:
        asp.prune_model(model, layers="1")
    expected = model[0](ids)
    assert 0 < error(asp.quantize(model)[0](ids), expected) < 0.01


@torch.no_grad()
def test_it_follows_the_models_dtype_and_autocast():
    model, x = asp.quantize(pruned(mlp())), torch.randn(5, 64)
    expected = model(x)
    with torch.autocast("cpu"):
        assert model(x).dtype is torch.bfloat16 and error(model(x), expected) < 0.02
    assert error(model.half()(x.half()), expected) < 0.02
    assert asp.unpack(model)[0].weight.dtype is torch.float16


def test_a_float_model_refuses_its_state_dict():
    with pytest.raises(RuntimeError, match="size mismatch"):
        mlp().load_state_dict(asp.quantize(mlp()).state_dict(), strict=False)


@torch.no_grad()
def test_generate_is_the_same_compiled():
    model, ids = asp.quantize(pruned(BUILDERS["llama"]().eval())), torch.randint(96, (2, 5))
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    fast = asp.compile(model, backend="aot_eager")
    assert torch.equal(fast.generate(ids, **options), model.generate(ids, **options))


@torch.no_grad()
@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_a_model_that_torchao_quantized_is_summarized_and_compiles(config):
    torchao = pytest.importorskip("torchao.quantization")
    model, x = pruned(mlp()), torch.randn(5, 64)
    torchao.quantize_(model, getattr(torchao, config)())
    torch.testing.assert_close(asp.compile(model, backend="eager")(x), model(x))
    for row in rows(model).values():
        assert (row["pattern"], row["dtype"], row["kernel"]) == ("2:4", "int8", "dense")
        assert row["valid"] and "another library" in row["kernel_reason"]
    with pytest.raises(ValueError, match="another library"):
        asp.pack(model)
