"""A compiled model stays right, and sparse, whatever happens to its weights."""

import pytest
import torch
from support import Call, Recorder, mlp, pruned, rows, runs_sparse, train
from torch import nn, optim

import asp

BOTH = ["0.weight", "2.weight"]


def forced(model, backend="aot_eager"):
    return asp.compile(model, kernels="sparse", backend=backend)


def check(compiled, model):
    x = torch.randn(5, 16).to(model[0].weight.dtype)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))


def copy_data(model):
    for target, source in zip(model.parameters(), pruned(mlp(1, 256)).parameters(), strict=True):
        target.data.copy_(source)


def fused_step_without_asp(model):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def edit_one_entry(model):
    model[0].weight.data[100] *= 9
    asp.apply_masks(model)


ROUTES = {
    "optimizer": lambda model: train(model, asp.decorate(optim.SGD(model.parameters(), lr=0.1)), 1),
    "fused": lambda model: train(
        model, asp.decorate(optim.Adam(model.parameters(), fused=True)), 1
    ),
    "undecorated": fused_step_without_asp,
    "load": lambda model: model.load_state_dict(pruned(mlp(1, 256)).state_dict()),
    "assign": lambda model: model.load_state_dict(pruned(mlp(1, 256)).state_dict(), assign=True),
    "to": lambda model: model.bfloat16().float(),
    "data.copy_": copy_data,
    "data.mul_": lambda model: model[0].weight.data.mul_(-1),
    "data=": lambda model: setattr(model[0].weight, "data", model[0].weight.data * 2),
    "index": lambda model: model[0].weight.detach()[100].mul_(9),
    "apply_masks": edit_one_entry,
    "prune": lambda model: asp.prune_model(model, 1, 4),
}


@pytest.mark.parametrize("route", ROUTES)
def test_packing_happens_once_and_again_after_a_change(route, packings):
    model = pruned(mlp(width=256))
    compiled = forced(model)
    for _ in range(3):
        check(compiled, model)
    assert len(packings) == 2
    ROUTES[route](model)
    for _ in range(3):
        check(compiled, model)
    assert len(packings) in (3, 4)
    assert runs_sparse(model) == BOTH


def test_an_edit_is_seen_through_inductors_view_of_a_transposed_weight():
    model, x = pruned(Call(torch.matmul, (256, 512))), torch.randn(3, 256)
    compiled = forced(model, "inductor")
    with torch.no_grad():
        for row in range(4):
            model.a[row, 100:108] *= 9
            torch.testing.assert_close(compiled(x), model(x), atol=1e-3, rtol=1e-4)


def test_a_weight_that_lost_its_pattern_runs_dense_and_says_so():
    model = pruned(mlp())
    compiled = forced(model)
    check(compiled, model)
    model.load_state_dict(mlp(1).state_dict())
    with pytest.warns(UserWarning, match="has lost its 2:4 pattern"):
        check(compiled, model)
    assert runs_sparse(model) == []
    asp.apply_masks(model)
    check(compiled, model)
    assert runs_sparse(model) == BOTH


@pytest.mark.parametrize(
    "make_sparse",
    [asp.prune_model, lambda model: model.load_state_dict(pruned(mlp(1)).state_dict())],
)
def test_a_model_made_sparse_after_its_first_call_is_lowered(make_sparse):
    model = mlp()
    compiled = forced(model)
    check(compiled, model)
    check(compiled, model)
    assert rows(model)["0.weight"]["kernel_reason"] == "the weight is not sparse"
    make_sparse(model)
    check(compiled, model)
    assert runs_sparse(model) == BOTH


def test_instances_of_one_class_share_graphs_but_not_weights():
    recorder, excluded = Recorder(), pruned(mlp(4))
    asp.set_excluded_layers(excluded, ["2"])
    models = [mlp(0), pruned(mlp(1)), mlp(2), pruned(mlp(3)), excluded]
    for model in models * 2:
        check(forced(model, recorder), model)
    assert [runs_sparse(model) for model in models] == [[], BOTH, [], BOTH, ["0.weight"]]
    assert rows(models[2])["0.weight"]["kernel"] == "dense"
    assert len(recorder.graphs) == 3


def test_a_trained_weight_is_lowered_only_under_a_mask():
    model = pruned(mlp(), with_mask=False)
    model[2].requires_grad_(False)
    forced(model)(torch.ones(3, 16))
    assert runs_sparse(model) == ["2.weight"]
    assert "no mask" in rows(model)["0.weight"]["kernel_reason"]


def test_zeros_in_an_activation_are_not_taken_for_a_weight():
    recorder = Recorder()
    forced(lambda a, b: a @ b, recorder)(torch.eye(8), torch.eye(8))
    assert recorder.asp_ops() == []


def test_a_weight_that_the_graph_writes_to_is_read_afresh():
    layer = pruned(nn.Linear(16, 8), with_mask=False).requires_grad_(False)

    def forward(x):
        layer.weight[3, :4] += 1
        return layer(x)

    compiled, x = forced(forward), torch.randn(2, 16)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), layer(x))


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = pruned(mlp())
        compiled = forced(model)
        check(compiled, model)
        model.load_state_dict(pruned(mlp(1)).state_dict())
        check(compiled, model)
    assert runs_sparse(model) == BOTH
