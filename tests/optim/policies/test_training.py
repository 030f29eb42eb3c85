import copy
import io
from pathlib import Path

import pytest
import torch
from support import Recorder, assert_same_state, batch, loss_of, mlp, pruned, rows, snapshot, train

import asp

UPDATE = {"freq": 2, "start": 1, "stop": 9}
POLICIES = {
    "RigL": (asp.RigL(update=UPDATE, drop_fraction=[0.5, 0.2, 0.3]), {"sparsity": 0.8}),
    "RigL 2D": (asp.RigL(update=UPDATE), {"algo": asp.MASK_2D_BEST}),
    "SET": (asp.SET(update=UPDATE), {"sparsity": 0.8}),
    "GMP": (asp.GMP(update=UPDATE), None),
    "GMP 90%": (asp.GMP(update=UPDATE, sparsity={"type": "cubic", "final": 0.9}), None),
    "SRSTE": (asp.SRSTE(), None),
    "SRSTE, pruned": (asp.SRSTE(update={"freq": 3}), {}),
}


def start(name, seed=0, cls=torch.optim.AdamW, **options):
    model, (policy, pruning) = mlp(seed), POLICIES[name]
    optimizer = asp.decorate(cls(model.parameters(), **{"lr": 0.05, **options}), policy)
    asp.prepare(model) if pruning is None else asp.prune_model(model, **pruning)
    return model, optimizer


def assert_same_run(model, expected):
    assert_same_state(model, snapshot(expected))
    torch.testing.assert_close(asp.get_masks(model), asp.get_masks(expected))


def through_a_file(content, weights_only=True):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("how", ["the same calls", "only decorate", "load first", "pickle", "copy"])
@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("name", POLICIES)
def test_five_steps_and_five_more_equal_ten(name, cls, how):
    expected, optimizer = start(name, cls=cls)
    train(expected, optimizer, 10)
    model, optimizer = start(name, cls=cls)
    train(model, optimizer, 5)
    halfway = rows(model)
    if how in ("pickle", "copy"):
        pair = (model, optimizer)
        model, optimizer = copy.deepcopy(pair) if how == "copy" else through_a_file(pair, False)
    else:
        weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
        model, optimizer = start(name, seed=1, cls=cls)
        if how != "the same calls":
            model = mlp(seed=1)
            optimizer = cls(model.parameters())
        if how == "only decorate":
            asp.decorate(optimizer, POLICIES[name][0])
        model.load_state_dict(weights)
        optimizer.load_state_dict(saved)
        asp.decorate(optimizer, POLICIES[name][0])
    assert rows(model)["0.weight"]["changed"] == halfway["0.weight"]["changed"]
    train(model, optimizer, range(5, 10))
    assert_same_run(model, expected)


def test_the_golden_policy_state_resumes():
    golden = torch.load(Path(__file__).parent / "golden" / "srste_state_v1.pt", weights_only=True)
    model = mlp(seed=1)
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters()), asp.SRSTE(update={"freq": 3}))
    model.load_state_dict(golden["model"])
    optimizer.load_state_dict(golden["optimizer"])
    train(model, optimizer, range(5, 10))
    torch.testing.assert_close(dict(model.state_dict()), dict(golden["five steps later"]))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_a_step_that_the_scaler_skips_does_not_count(name, fused):
    def run(overflows):
        model, optimizer = start(name, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12)
        for t in range(8):
            for factor in [torch.inf] * (t in overflows) + [1]:
                optimizer.zero_grad()
                scaler.scale(loss_of(model, *batch(t)) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        return model

    assert_same_run(run({0, 1, 2, 5}), run(set()))
    plain, optimizer = start(name, fused=fused)
    train(plain, optimizer, 8)
    assert_same_run(run(set()), plain)


class CallsSuper(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("way", ["subclass", "hooks alone"])
@pytest.mark.parametrize("name", ["RigL", "SRSTE"])
def test_each_step_counts_once_however_it_is_called(name, way):
    expected, optimizer = start(name)
    train(expected, optimizer, 6)
    model, optimizer = start(name, cls=CallsSuper if way == "subclass" else torch.optim.AdamW)
    if way == "hooks alone":
        del optimizer.step
    train(model, optimizer, 6)
    assert_same_run(model, expected)


@pytest.mark.parametrize("kernels", ["auto", "sparse"])
@pytest.mark.parametrize("name", POLICIES)
def test_the_compiled_step_matches_and_does_not_recompile(name, kernels):
    expected, optimizer = start(name, lr=0.01)
    train(expected, optimizer, 10)
    (model, optimizer), recorder = start(name, lr=0.01), Recorder()

    @asp.compile(backend=recorder, kernels=kernels)
    def step(x, y):
        loss_of(model, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()

    counts = [step(*batch(t)) or len(recorder.graphs) for t in range(10)]
    assert counts[1:] == counts[1:2] * 9
    torch.testing.assert_close(asp.get_masks(model), asp.get_masks(expected))
    torch.testing.assert_close(snapshot(model), snapshot(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("is_compiled_first", [False, True])
@pytest.mark.parametrize("policy", [asp.RigL(update=None), asp.SRSTE()])
def test_sparse_weight_gradients_are_refused(policy, is_compiled_first):
    model = pruned(mlp())
    compiled = asp.compile(model, sparse_weight_grad=True, backend="eager")
    if is_compiled_first:
        compiled(batch()[0])
    first = asp.decorate(torch.optim.SGD(model.parameters()), policy)
    with pytest.raises(Exception, match=f"sparse_weight_grad=True.*{type(policy).__name__} needs"):
        compiled(batch()[0])
    second = asp.decorate(torch.optim.SGD(first.param_groups), asp.SET(update=None))
    train(compiled, second, 2)


def test_a_new_policy_starts_at_step_zero():
    model, optimizer = start("GMP")
    train(model, optimizer, 9)
    before = asp.get_masks(model)["0.weight"]
    train(model, asp.decorate(optimizer, asp.RigL(update={"steps": [0]})), 1)
    assert not torch.equal(asp.get_masks(model)["0.weight"], before)


def test_a_step_that_raises_keeps_srstes_weights_and_shadows():
    expected, optimizer = start("SRSTE")
    train(expected, optimizer, 6)
    model, optimizer = start("SRSTE")
    train(model, optimizer, 3)
    hook = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    hook.remove()
    train(model, optimizer, range(3, 6))
    assert_same_run(model, expected)


@pytest.mark.parametrize(
    ("setup", "policy", "message"),
    [
        (asp.prune_model, asp.RigL(update=None, balance_out_groups=3), "32 outputs of '0.weight'"),
        (asp.prepare, asp.SET(update=None), "still dense"),
        (asp.prune_model, asp.GMP(update={"stop": 5}), "not prepared"),
        (lambda model: asp.prune_model(model, sparsity=0.5), asp.SRSTE(), "without structure"),
        (asp.prune_model, asp.RigL, "policy must be"),
    ],
)
def test_a_policy_that_does_not_fit_raises_in_decorate(setup, policy, message):
    model = mlp()
    setup(model)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        asp.decorate(optimizer, policy)
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize(
    ("is_pruned", "has_gradient", "fraction", "message"),
    [
        (False, True, 0.3, "pruned or prepared"),
        (True, False, 0.3, "'0.weight' has none at step 0"),
        (True, True, lambda t: 2, "is 2 at step 0"),
    ],
)
def test_what_only_a_step_can_know_raises_before_it(is_pruned, has_gradient, fraction, message):
    model = pruned(mlp()) if is_pruned else mlp()
    policy = asp.RigL(update=None, drop_fraction=fraction)
    optimizer, before = asp.decorate(torch.optim.Adam(model.parameters()), policy), snapshot(model)
    if has_gradient:
        loss_of(model, *batch()).backward()
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    assert_same_state(model, before)
    assert not optimizer.state
