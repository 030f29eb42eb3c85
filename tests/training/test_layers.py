import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_on_masks, mlp, pruned, rows, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import asp
from asp.training import SemiSparseActivationLinear, SemiSparseLinear, layers
from asp.training import swap_linear_with_semi_sparse_linear as swap
from asp.training import swap_semi_sparse_linear_with_linear as swap_back

both = pytest.mark.parametrize("cls", [SemiSparseLinear, SemiSparseActivationLinear])


def straight_through(x):
    matrix = torch.atleast_2d(x).flatten(0, -2)
    kept = asp.create_mask(matrix, algo=asp.MASK_2D_BEST).view(x.shape)
    return x - (x * ~kept).detach()


def assert_matches_reference(run, layer, x, tolerance=1e-4):
    if isinstance(layer, SemiSparseLinear):
        expected = F.linear(x, straight_through(layer.weight), layer.bias)
    else:
        expected = F.linear(straight_through(x), layer.weight, layer.bias)
    actual, grad, wanted = run(x), torch.randn_like(expected), [x, *layer.parameters()]
    results = ([y, *torch.autograd.grad(y, wanted, grad)] for y in (actual, expected))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@both
@pytest.mark.parametrize("kernels", ["sparse", "dense"])
@pytest.mark.parametrize("shape", [(38,), (1, 38), (3, 23, 38), (0, 38)])
def test_outputs_and_gradients_on_either_kernel(monkeypatch, cls, kernels, shape):
    monkeypatch.setattr(layers, "_KERNELS", kernels)
    layer, x = cls(38, 21, bias=len(shape) > 1), torch.randn(shape, requires_grad=True)
    assert_matches_reference(layer, layer, x)
    assert rows(layer)["weight"]["kernel"].startswith("sparse") == (
        kernels == "sparse" and 0 not in shape
    )


@both
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_under_checkpointing_autocast_and_inductor(cls, autocast, compiles):
    layer = cls(128, 100)

    def run(x):
        return checkpoint(layer, x, use_reentrant=False)

    run = asp.compile(run, kernels="sparse", fullgraph=True, dynamic=True) if compiles else run
    for tokens in (70, 33):
        x = torch.randn(tokens, 128, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast):
            assert_matches_reference(run, layer, x, 0.06 if autocast else 1e-4)
    if compiles:
        assert rows(layer)["weight"]["kernel"].startswith("sparse 2:4")


@both
def test_second_derivatives(cls):
    layer, x = cls(8, 4).double(), torch.randn(4, 8, dtype=torch.float64, requires_grad=True)
    operands = [x, layer.weight]
    operands[cls is SemiSparseLinear] = straight_through(operands[cls is SemiSparseLinear])

    def penalty_gradients(y):
        first = torch.autograd.grad(y.tanh().sum(), [x, layer.weight], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), [x, layer.weight])

    expected = penalty_gradients(F.linear(*operands, layer.bias))
    torch.testing.assert_close(penalty_gradients(layer(x)), expected)


def test_dense_turns_the_kernels_off():
    layer = SemiSparseLinear(128, 128)
    asp.compile(layer, kernels="dense", backend="eager")(torch.ones(64, 128))
    assert "turned off" in rows(layer)["weight"]["kernel_reason"]


@both
@pytest.mark.parametrize(
    ("x", "message"), [(torch.ones(3, 7), r"\[3, 7\]"), (torch.ones(8).half(), "float16")]
)
def test_a_wrong_input(cls, x, message):
    with pytest.raises(ValueError, match=message):
        cls(8, 4)(x)


def test_swapping_there_and_back_keeps_parameters_hooks_masks_and_the_random_state():
    model, calls = pruned(mlp()).eval(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    parameters, masks = list(model.parameters()), asp.get_masks(model)
    optimizer, random_state = asp.decorate(torch.optim.Adam(parameters)), torch.get_rng_state()
    swap(model, {"0": SemiSparseLinear, "2": SemiSparseActivationLinear})
    assert [type(model[0]), type(model[2])] == [SemiSparseLinear, SemiSparseActivationLinear]
    train(model, optimizer, 2)
    assert_on_masks(model, masks)
    swap_back(model)
    train(model, optimizer, 1)
    assert type(model[0]) is type(model[2]) is nn.Linear and not model[0].training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert len(calls) == 3 and torch.equal(torch.get_rng_state(), random_state)


def test_without_a_config_the_layers_that_pruning_would_take():
    shared = nn.Linear(8, 8)
    model = nn.ModuleDict(
        {"a": shared, "b": shared, "odd": nn.Linear(6, 8), "kept": nn.Linear(8, 8)}
    )
    model.update({"lm_head": nn.Linear(8, 8), "attention": nn.MultiheadAttention(8, 2)})
    asp.set_excluded_layers(model, "kept")
    swap(model)
    swapped = [
        n for n, m in model.named_modules(remove_duplicate=False) if type(m) is SemiSparseLinear
    ]
    assert swapped == ["a", "b"] and model.a is model.b


def test_torchs_encoder_does_not_bypass_the_swap_in_eval():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    swap(model)
    expected = model(x, src_key_padding_mask=padding)
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        with torch.no_grad():
            torch.testing.assert_close(
                each(x, src_key_padding_mask=padding)[~padding], expected[~padding]
            )
    swap_back(model)
    assert not any(each._forward_pre_hooks for each in model.modules())


def test_current_is_the_prefix_of_a_part():
    model = mlp()
    swap(model, {"body.0": SemiSparseLinear, "head": SemiSparseLinear}, "body")
    assert [type(model[0]), type(model[2])] == [SemiSparseLinear, nn.Linear]


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("frist", SemiSparseLinear, "Did you mean 'first'"),
        ("scaled", SemiSparseLinear, "its own forward"),
        ("attention", SemiSparseLinear, "not an nn.Linear"),
        ("attention.out_proj", SemiSparseLinear, "never calls it"),
        ("first", nn.ReLU, "must be SemiSparseLinear"),
    ],
)
def test_a_bad_config_changes_nothing(name, cls, message):
    model = nn.ModuleDict({"first": nn.Linear(8, 8), "scaled": Scaled(8, 8)})
    model["attention"] = nn.MultiheadAttention(8, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        swap(model, {"first": SemiSparseLinear, name: cls})
    assert type(model.first) is nn.Linear


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Linear(8, 8), "from_dense"), (nn.ReLU(), "nothing")]
)
def test_a_swap_that_would_do_nothing_raises(model, message):
    with pytest.raises(ValueError, match=message):
        swap(model)
