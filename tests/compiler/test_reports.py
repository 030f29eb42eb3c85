"""The summary says what ran last, and gives every masked layer that ran dense a reason."""

import pytest
import torch
from support import mlp, pruned, rows, runs_sparse
from tiny_models import tiny
from torch import nn

import asp
from asp.compiler.backend import DynamoBackend
from asp.state.runs import STACKED_EXPERTS


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def reports(model):
    masked = (row for row in rows(model).values() if row["masked"])
    return {row["name"]: (row["kernel"], row["kernel_reason"]) for row in masked}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.last, self.unused = nn.LSTM(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.last(self.rnn(x)[0])


def test_code_that_dynamo_skipped_or_never_met():
    asp.add_supported_layer(nn.LSTM, weights={"weight_ih_l0": 1})
    model = pruned(Tagger())
    assert set(reports(model).values()) == {(None, None)}
    compiled = asp.compile(model, kernels="sparse", backend="eager")
    compiled(x := torch.randn(8, 2, 16))
    with torch.profiler.profile() as profile:
        compiled(x)
    sparse_calls = [event.name for event in profile.events()].count("asp::packed_linear")
    assert runs_sparse(model) == ["last.weight"] * sparse_calls
    assert all(kernel and reason for kernel, reason in reports(model).values())
    assert "recurrent" in reports(model)["rnn.weight_ih_l0"][1]
    assert "not called" in reports(model)["unused.weight"][1]


def test_a_model_that_was_skipped_as_a_whole():
    model = pruned(mlp())
    model.forward = torch.compiler.disable(model.forward)
    asp.compile(model, backend="eager")(torch.ones(16))
    assert all(kernel == "dense" and "skipped" in why for kernel, why in reports(model).values())


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_stacked_experts(implementation):
    model = pruned(tiny("mixtral")).eval()
    model.set_experts_implementation(implementation)
    asp.compile(model, backend="eager")(torch.tensor([[3, 5, 7]]))
    experts = [report for name, report in reports(model).items() if "experts" in name]
    assert experts and set(experts) == {("dense", STACKED_EXPERTS)}
    assert all(kernel and reason for kernel, reason in reports(model).values())


@pytest.mark.parametrize("is_function", [False, True])
def test_an_exceeded_recompile_limit(is_function):
    model = pruned(mlp())
    options = {"kernels": "sparse", "backend": "eager", "dynamic": False}
    with torch._dynamo.config.patch(accumulated_recompile_limit=2):
        compiled = asp.compile((lambda x: model(x)) if is_function else model, **options)
        for tokens, is_compiled in [(1, True), (2, True), (3, False), (2, True), (4, False)]:
            compiled(torch.ones(tokens, 16))
            assert len(runs_sparse(model)) == 2 * is_compiled
            assert ("recompile limit" in reports(model)["0.weight"][1]) != is_compiled


def test_torchs_own_compile_at_least_warns_of_the_limit():
    model = pruned(mlp())
    with torch._dynamo.config.patch(accumulated_recompile_limit=1):
        compiled = torch.compile(model, backend=DynamoBackend("sparse", "eager"))
        compiled(torch.ones(1, 16))
        assert "recompile limit" not in reports(model)["0.weight"][1]
        compiled(torch.ones(2, 16))
    assert "recompile limit" in reports(model)["0.weight"][1]


def test_the_later_of_two_compiled_forms_speaks():
    model, x = pruned(mlp()), torch.ones(16)
    sparse, dense = (asp.compile(model, kernels=k, backend="eager") for k in ("sparse", "dense"))
    for compiled in (sparse, dense) * 2:
        compiled(x)
        assert bool(runs_sparse(model)) == (compiled is sparse)
