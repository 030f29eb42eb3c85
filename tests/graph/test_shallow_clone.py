import functools
import threading
import types

import pytest
import torch
from torch import nn

from asp.graph.shallow_clone import shallow_clone


class Counter:
    __slots__ = ("calls", "never_set")

    def __init__(self):
        self.calls = 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.history, self.cache = {"outputs": []}, types.SimpleNamespace(total=torch.zeros(()))
        self.counter, self.lock = Counter(), threading.Lock()

    def forward(self, x):
        self.last = self.norm(self.linear(x))
        self.history["outputs"].append(self.last)
        self.cache.total += 1
        self.counter.calls += 1
        return self.last


def test_a_pass_of_the_clone_leaves_the_model_untouched():
    model, x = Stateful(), torch.randn(8, 4)
    clone = shallow_clone(model)
    output = clone(x)
    assert clone.norm.num_batches_tracked == clone.cache.total == clone.counter.calls == 1
    assert model.norm.num_batches_tracked == model.cache.total == model.counter.calls == 0
    assert model.history == {"outputs": []} and not hasattr(model, "last")
    assert torch.equal(output, model(x))


def test_parameters_and_resources_are_shared():
    model = Stateful()
    clone = shallow_clone(model)
    assert list(map(id, clone.parameters())) == list(map(id, model.parameters()))
    assert clone.lock is model.lock


def test_references_between_modules_point_into_the_clone():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, shared)
    shared.owner, model.call = [model], shared.forward
    clone = shallow_clone(model)
    assert clone[0] is clone[1] is clone.call.__self__ is not shared
    assert clone[0].owner[0] is clone


def test_parameters_are_replaced_in_the_clone_only():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = original = model[0].weight
    replacement = nn.Parameter(torch.zeros(4, 4))
    clone = shallow_clone(model, parameters={id(original): replacement})
    assert clone[0].weight is clone[1].weight is replacement
    assert model[0].weight is original and clone[0].bias is model[0].bias


@pytest.mark.parametrize("keep", [False, True])
def test_forward_hooks_run_only_on_request_and_pre_hooks_always(keep):
    model, calls = nn.Linear(4, 4), []
    model.register_forward_pre_hook(lambda *_: calls.append("pre"))
    model.register_forward_hook(lambda *_: calls.append("post"))
    shallow_clone(model, keep)(torch.ones(4))
    assert calls == (["pre", "post"] if keep else ["pre"])
    calls.clear()
    model(torch.ones(4))
    assert calls == ["pre", "post"]


@pytest.mark.parametrize("wrap", [torch.no_grad(), functools.partial])
def test_a_wrapped_forward_runs_the_clone(wrap):
    model = Stateful()
    model.forward = wrap(model.forward)
    clone = shallow_clone(model)
    clone(torch.randn(8, 4))
    assert (clone.counter.calls, model.counter.calls) == (1, 0)


def test_the_entries_of_a_vocabulary_are_not_copied():
    model = nn.Linear(4, 4)
    model.vocabulary = {index: [index] for index in range(5000)}
    assert shallow_clone(model).vocabulary[0] is model.vocabulary[0]
