import pytest
import torch
from support import Recorder, assert_on_masks, batch, loss_of, mlp, pruned, runs_sparse, snapshot
from torch import optim

import asp

ONE_GRAPH = {
    "sgd": lambda p: optim.SGD(p, lr=0.05),
    "nesterov": lambda p: optim.SGD(p, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": lambda p: optim.SGD(p, lr=0.01, momentum=0.5, dampening=0.3, maximize=True),
    "adam": lambda p: optim.Adam(p, amsgrad=True),
    "adamw": lambda p: optim.AdamW(p),
    "foreach": lambda p: optim.AdamW(p, foreach=True),
    "adamax": lambda p: optim.Adamax(p),
    "nadam": lambda p: optim.NAdam(p),
    "radam": lambda p: optim.RAdam(p),
    "nadam as on a GPU": lambda p: optim.NAdam(p, foreach=True),
    "radam as on a GPU": lambda p: optim.RAdam(p, foreach=True),
    "rmsprop": lambda p: optim.RMSprop(p, lr=0.001, momentum=0.9, centered=True),
}
OTHERS = {
    "fused": lambda p: optim.AdamW(p, fused=True),
    "adagrad": lambda p: optim.Adagrad(p),
    "adafactor": lambda p: optim.Adafactor(p),
    "muon": lambda p: optim.Muon([weight for weight in p if weight.dim() == 2]),
}


class Run:
    def __init__(self, make_optimizer, compile=lambda step: step, schedule=None):
        self.model = model = pruned(mlp())
        self.optimizer = optimizer = make_optimizer(model.parameters())
        schedule = schedule or (lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        self.scheduler = schedule(optimizer)
        asp.decorate(optimizer)

        def step(x, y):
            loss = loss_of(model, x, y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        self.step = compile(step)

    def train(self, steps):
        for step in range(steps):
            self.step(*batch(step))
            self.scheduler.step()
        return self


def assert_matches_eager(run, eager):
    torch.testing.assert_close(snapshot(run.model), snapshot(eager.model), atol=1e-5, rtol=1e-4)
    assert_on_masks(run.model, asp.get_masks(eager.model))


@pytest.mark.parametrize("name", ONE_GRAPH)
def test_one_graph_holds_the_update_and_then_the_masks(name):
    recorder = Recorder()
    Run(ONE_GRAPH[name], asp.compile(backend=recorder)).train(2)
    nodes = list(
        [graph for graph in recorder.graphs if "torch.where" in graph.code][-1].graph.nodes
    )
    selects = [node for node in nodes if node.target is torch.where and "mask" in node.args[0].name]
    assert len(selects) == 2
    for select in selects:
        weight = select.args[1]
        writes = [user for user in weight.users if str(user.target).endswith("_")]
        assert len(writes) >= 2
        assert all(nodes.index(write) < nodes.index(select) for write in writes[:-1])
        assert writes[-1].args == (weight, select)


def test_the_graphs_take_no_masks_that_would_keep_them_out_of_torchs_cache():
    recorder = Recorder()
    Run(ONE_GRAPH["adamw"], asp.compile(backend=recorder)).train(1)
    assert any(list(graph.parameters()) for graph in recorder.graphs)
    assert not any(map(asp.get_masks, recorder.graphs))


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("name", ONE_GRAPH)
def test_it_matches_eager_and_a_new_rate_or_mask_does_not_recompile(name):
    run = Run(ONE_GRAPH[name], asp.compile(kernels="sparse", backend="aot_eager")).train(2)
    eager = Run(ONE_GRAPH[name]).train(2)
    for job in (run, eager):
        job.model.load_state_dict(mlp(1).state_dict())
        asp.prune_model(job.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        run.train(4)
    assert_matches_eager(run, eager.train(4))
    assert type(run.optimizer.param_groups[0]["lr"]) is float
    assert runs_sparse(run.model) == ["0.weight", "2.weight"]


@pytest.mark.parametrize("name", ["nesterov", "adamw", "rmsprop"])
def test_one_cycle_moves_the_momentum_too_without_recompiling(name):
    def schedule(optimizer):
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)

    run = Run(ONE_GRAPH[name], asp.compile(backend="aot_eager"), schedule).train(3)
    with torch.compiler.set_stance("fail_on_recompile"):
        run.train(5)
    assert_matches_eager(run, Run(ONE_GRAPH[name], schedule=schedule).train(3).train(5))


@pytest.mark.parametrize("name", ["nesterov", "adamw"])
@pytest.mark.parametrize(
    "compile", [asp.compile(kernels="sparse"), torch.compile], ids=["asp", "torch"]
)
def test_through_inductor(name, compile):
    run = Run(ONE_GRAPH[name], compile).train(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        run.train(3)
    assert_matches_eager(run, Run(ONE_GRAPH[name]).train(2).train(3))


@pytest.mark.parametrize("name", OTHERS)
def test_other_optimizers_are_right(name):
    run = Run(OTHERS[name], asp.compile(backend="eager")).train(3)
    assert_matches_eager(run, Run(OTHERS[name]).train(3))


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.Adam])
def test_closures_and_hooks(kind):
    def losses(compile):
        model, steps = pruned(mlp()), []
        optimizer = asp.decorate(kind(model.parameters(), lr=0.01))
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        x, y = batch()

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            return loss

        step = compile(lambda: optimizer.step(closure))
        result = [step().item() for _ in range(3)]
        assert len(steps) == 3
        assert asp.check_sparsity(model[0].weight)
        return result

    assert losses(asp.compile(backend="aot_eager")) == pytest.approx(losses(lambda f: f), rel=1e-3)


def test_many_optimizers_in_one_process_all_get_their_graph():
    recorder = Recorder()
    for _ in range(12):
        model = pruned(mlp())
        optimizer = asp.decorate(optim.SGD(model.parameters(), lr=0.1))
        loss_of(model, *batch()).backward()
        asp.compile(optimizer.step, backend=recorder)()
    assert len(recorder.graphs) == 12
