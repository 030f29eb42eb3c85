"""An optimizer that nobody decorated keeps masks, and leaves models without masks alone."""

import subprocess
import sys

import pytest
import torch
from support import (
    Recorder,
    assert_on_masks,
    assert_same_state,
    batch,
    loss_of,
    mlp,
    pruned,
    snapshot,
    train,
)
from torch import optim
from torch._dynamo.utils import counters
from torch.optim import optimizer as optimizer_module

import asp


class Wrapper(optim.Optimizer):
    """Steps an inner optimizer that has the same parameters."""

    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        return self.inner.step(closure)


@pytest.mark.parametrize(
    "build",
    [optim.AdamW, lambda p: optim.Adam(p, fused=True), lambda p: optim.LBFGS(p, 0.1, 3), Wrapper],
)
@pytest.mark.parametrize("dense_steps", [0, 2])
def test_it_trains_exactly_as_a_decorated_one(build, dense_steps):
    model, reference = mlp(), mlp()
    pairs = [(model, build(model.parameters()))]
    pairs.append((reference, asp.decorate(build(reference.parameters()))))
    for network, optimizer in pairs:
        train(network, optimizer, dense_steps)
        train(pruned(network), optimizer, 3)
    assert_on_masks(model, asp.get_masks(reference))
    assert_same_state(model, snapshot(reference))


def test_a_masked_group_that_is_added_later_is_noticed():
    model = pruned(mlp(), layers="2")
    masks, optimizer = asp.get_masks(model), optim.Adam(model[0].parameters())
    train(model, optimizer, 1)
    assert "step" not in vars(optimizer)
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, 1)
    assert_on_masks(model, masks)


def test_an_inner_optimizer_does_not_disturb_the_policy_of_its_wrapper():
    model, reference = pruned(mlp()), pruned(mlp())
    train(model, asp.decorate(Wrapper(model.parameters()), asp.SRSTE()), 4)
    train(reference, asp.decorate(optim.SGD(reference.parameters(), lr=0.1), asp.SRSTE()), 4)
    assert_same_state(model, snapshot(reference))


def test_loaded_masks_are_restored_at_the_first_step():
    model, fresh = pruned(mlp()), mlp(1)
    optimizer, resumed = optim.Adam(model.parameters()), optim.Adam(fresh.parameters())
    train(model, optimizer, 1)
    train(fresh, resumed, 1)
    fresh.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    train(fresh, resumed, 1)
    assert_on_masks(fresh, asp.get_masks(model))


def test_a_model_that_is_unpickled_in_a_new_process_keeps_its_masks(tmp_path):
    torch.save(pruned(mlp()), tmp_path / "model.pt")
    code = (
        "import asp, sys, torch\n"
        "model = torch.load(sys.argv[1], weights_only=False)\n"
        "model(torch.ones(16)).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
        "assert model[0].weight.count_nonzero() == 256"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


def compiled_step(model, backend):
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=backend)
    def step():
        loss_of(model, *inputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    inputs = batch()
    return step


def test_a_compiled_step_without_masks_has_no_more_graphs_breaks_or_recompiles(monkeypatch):
    def compilation():
        torch.compiler.reset()
        counters.clear()
        step = compiled_step(mlp(), recorder := Recorder())
        for _ in range(3):
            step()
            pruned(mlp())
        return len(recorder.graphs), dict(counters["graph_break"]), dict(counters["frames"])

    pruned(mlp())
    assert optimizer_module._global_optimizer_pre_hooks
    with_hook = compilation()
    monkeypatch.setattr(optimizer_module, "_global_optimizer_pre_hooks", {})
    assert with_hook == compilation()


def test_a_compiled_step_keeps_masks_that_came_after_it_was_compiled():
    other, model = pruned(mlp(1)), mlp()
    step = compiled_step(model, "eager")
    step()
    for network, run in ((pruned(model), step), (other, compiled_step(other, "eager"))):
        masks = asp.get_masks(network)
        for _ in range(2):
            run()
            assert_on_masks(network, masks)


def test_an_optimizer_without_graph_breaks_still_compiles_whole():
    class Plain(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(1)

    pruned(mlp())
    optimizer = Plain((model := mlp()).parameters(), {})
    torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    torch.testing.assert_close(model[0].weight, mlp()[0].weight + 1)
