import pytest
import torch
import torch.nn.functional as F
from support import Call, batch, loss_of, mlp, pruned, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import asp
from asp.backends import autotune

LAYERS = {
    "linear": (lambda: nn.Linear(36, 21), (3, 11, 36)),
    "one token": (lambda: nn.Linear(36, 20), (36,)),
    "matmul": (lambda: Call(lambda x, a: x @ a, (36, 20)), (70, 36)),
    "conv": (lambda: nn.Conv2d(8, 12, (3, 2), padding=(3, 0), dilation=(1, 2)), (2, 8, 7, 9)),
    "1x1": (lambda: nn.Conv2d(8, 12, 1).to(memory_format=torch.channels_last), (2, 8, 1, 1)),
    "strided": (lambda: nn.Conv2d(8, 12, 3, 2).to(memory_format=torch.channels_last), (2, 8, 8, 9)),
    "conv1d": (lambda: nn.Conv1d(8, 6, 3, padding="same"), (8, 30)),
}


def gradients(run, model, x):
    y = run(x)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    names, parameters = zip(("x", x), *model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(y, parameters, grad), strict=True))


def kept_gradients(model, x):
    masks = asp.get_masks(model)
    return {name: each * masks.get(name, 1) for name, each in gradients(model, model, x).items()}


def sparsely(model, **options):
    defaults = {"kernels": "sparse", "sparse_weight_grad": True, "backend": "aot_eager"}
    return asp.compile(model, fullgraph=True, **{**defaults, **options})


@pytest.mark.parametrize("options", [{"algo": asp.MASK_2D_BEST}, {}, {"sparsity": 0.8}], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_both_gradients_run_sparse_and_match_dense(name, options):
    make, shape = LAYERS[name]
    model, x = pruned(make(), **options), torch.randn(shape, requires_grad=True)
    actual = gradients(sparsely(model), model, x)
    torch.testing.assert_close(actual, kept_gradients(model, x), atol=1e-4, rtol=1e-4)
    (row,) = rows(model).values()
    assert row["weight_grad_kernel"].startswith("sparse")
    if name != "strided":
        assert row["input_grad_kernel"].startswith("sparse 2:4" if "algo" in options else "sparse")


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradients_are_the_same_where_dense_wins(name):
    make, shape = LAYERS[name]
    model, x = pruned(make()), torch.randn(shape, requires_grad=True)
    actual = gradients(sparsely(model, kernels="auto"), model, x)
    torch.testing.assert_close(actual, kept_gradients(model, x), atol=1e-4, rtol=1e-4)
    assert [row["weight_grad_kernel"] for row in rows(model).values()] == ["dense"]


@pytest.mark.parametrize("autocast", [False, True])
def test_through_inductor_with_checkpointing_and_dynamic_shapes(autocast):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(2), nn.Linear(16, 24))
    pruned(model, algo=asp.MASK_2D_BEST)
    compiled = sparsely(
        lambda x: checkpoint(model, x, use_reentrant=False), backend="inductor", dynamic=True
    )
    tolerance = 0.2 if autocast else 1e-4
    for size in (2, 5):
        x = torch.randn(size, 8, 6, 6, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast):
            actual, expected = gradients(compiled, model, x), kept_gradients(model, x)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance / 10)


def test_attention_projections_get_their_part_of_the_mask():
    model, x = pruned(nn.MultiheadAttention(16, 2)), torch.randn(5, 2, 16, requires_grad=True)

    def attend(x):
        return model(x, x.sin(), x.cos())[0]

    actual, expected = (gradients(run, model, x) for run in (sparsely(attend), attend))
    for name, mask in asp.get_masks(model).items():
        expected[name] *= mask
    torch.testing.assert_close(actual, expected)


def test_a_kept_weight_that_is_zero_gets_its_gradient_and_a_new_mask_counts_at_once():
    model, x = pruned(nn.Linear(32, 16)), torch.randn(8, 32, requires_grad=True)
    compiled = sparsely(model)
    for seed in (1, 2):
        model.reset_parameters()
        asp.prune_model(model, method="random", seed=seed)
        model.weight.data[:8] = 0
        asp.apply_masks(model)
        actual = gradients(compiled, model, x)
        torch.testing.assert_close(actual, kept_gradients(model, x))
        assert torch.equal(actual["weight"] != 0, asp.get_masks(model)["weight"])


def test_a_whole_step_trains_as_the_eager_one_does():
    models = [pruned(mlp(), algo=asp.MASK_2D_BEST) for _ in range(2)]
    for model, wrap in zip(
        models,
        (
            lambda step: step,
            asp.compile(kernels="sparse", sparse_weight_grad=True, backend="aot_eager"),
        ),
        strict=True,
    ):
        optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), lr=0.01))

        @wrap
        def step(x, y, model=model, optimizer=optimizer):
            loss_of(model, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()

        for index in range(4):
            step(*batch(index))
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert "weight gradient: sparse 2:4" in str(asp.summary(models[1]))


def test_each_gradient_is_tuned_once(monkeypatch, untuned):
    timings, measure = [], autotune._measure
    monkeypatch.setattr(autotune, "_measure", lambda *args: timings.append(1) or measure(*args))
    model = pruned(nn.Linear(128, 128), algo=asp.MASK_2D_BEST)
    compiled, x = sparsely(model, kernels="auto"), torch.randn(64, 128, requires_grad=True)
    for _ in range(3):
        torch.testing.assert_close(gradients(compiled, model, x), kept_gradients(model, x))
    row = rows(model)["weight"]
    assert all("the speed of dense" in row[f"{name}_grad_reason"] for name in ("input", "weight"))
    assert 2 <= len(timings) <= 3  # a square weight and its transpose may be one problem


def test_no_tokens():
    model, x = pruned(nn.Linear(8, 8)), torch.ones(0, 8, requires_grad=True)
    torch.testing.assert_close(gradients(sparsely(model), model, x), kept_gradients(model, x))


def test_the_option_conflicts_with_dense_kernels():
    with pytest.raises(ValueError, match='kernels="dense"'):
        asp.compile(F.linear, kernels="dense", sparse_weight_grad=True)
