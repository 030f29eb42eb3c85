import copy
import pickle

import pytest
import torch
from support import assert_on_masks, assert_same_state, batch, loss_of, mlp, pruned, snapshot, train
from torch import nn, optim

import asp


class Noisy(optim.SGD):
    """Changes the weights on both sides of `super().step()`, which fires the hooks again."""

    def step(self, closure=None):
        self.shake()
        super().step(closure)
        self.shake()

    def shake(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(0.01)


class Hookless(optim.Optimizer):
    """Skips `Optimizer.__init__`, as some third-party wrappers do."""

    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.1)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.zero_grad = self.inner.zero_grad

    def step(self, closure=None):
        return self.inner.step(closure)


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda p: optim.AdamW(p),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "foreach": lambda p: optim.Adam(p, foreach=True),
    "adagrad": lambda p: optim.Adagrad(p),
    "adafactor": lambda p: optim.Adafactor(p),
    "lbfgs": lambda p: optim.LBFGS(p, max_iter=3, line_search_fn="strong_wolfe"),
    "muon": lambda p: optim.Muon([weight for weight in p if weight.dim() == 2]),
    "subclass": lambda p: Noisy(p, lr=0.1),
    "hookless": Hookless,
}


@pytest.mark.parametrize("decorate_first", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_masks_hold_even_against_momentum_from_dense_training(name, decorate_first):
    model = mlp()
    optimizer = OPTIMIZERS[name](model.parameters())
    if decorate_first:
        assert asp.decorate(optimizer) is optimizer
    train(model, optimizer, 2)
    masks, before = asp.get_masks(pruned(model)), snapshot(model)
    train(model, asp.decorate(optimizer), 3)
    assert_on_masks(model, masks)
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_a_step_equals_a_plain_step_then_masking():
    model, reference = pruned(mlp()), pruned(mlp(), with_mask=False)
    train(model, asp.decorate(optim.AdamW(model.parameters())), 4)
    plain = optim.AdamW(reference.parameters())
    for step in range(4):
        train(reference, plain, range(step, step + 1))
        for name, mask in asp.get_masks(model).items():
            reference.get_parameter(name).data.mul_(mask)
    assert_same_state(model, snapshot(reference))


def test_lbfgs_solves_the_sparse_problem():
    layer = pruned(nn.Linear(16, 1, bias=False).double())
    kept = asp.get_masks(layer)["weight"][0]
    x, y = torch.randn(40, 16).double(), torch.randn(40, 1).double()
    optimizer = asp.decorate(optim.LBFGS(layer.parameters(), max_iter=100, tolerance_change=0))

    def closure():
        optimizer.zero_grad()
        loss = loss_of(layer, x, y)
        loss.backward()
        return loss

    optimizer.step(closure=closure)
    best = torch.linalg.lstsq(x[:, kept], y).solution[:, 0]
    torch.testing.assert_close(layer.weight[0, kept], best, atol=1e-5, rtol=0)


def test_several_optimizers_and_groups_added_later():
    model = pruned(mlp())
    masks = asp.get_masks(model)
    first, second = (asp.decorate(optim.Adam(model[0].parameters())) for _ in range(2))
    train(model, first, 1)
    second.add_param_group({"params": model[2].parameters()})
    for optimizer in (second, first, second):
        train(model, optimizer, 1)
        assert_on_masks(model, masks)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_see_each_step(scheduler_first):
    model = pruned(mlp())
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    if not scheduler_first:
        asp.decorate(optimizer)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    asp.decorate(optimizer)
    for _ in range(2):
        train(model, optimizer, 1)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert_on_masks(model, asp.get_masks(model))


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_grad_scaler_with_an_overflow(fused):
    model = pruned(mlp())
    masks, scaler = asp.get_masks(model), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = asp.decorate(optim.AdamW(model.parameters(), fused=fused))
    for factor in (1.0, torch.inf, 1.0):
        before = snapshot(model)
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = loss_of(model, *batch()) * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model[0].weight, before["0.weight"]) == (factor == torch.inf)
        assert_on_masks(model, masks)


def test_the_users_hooks_fire_once_and_see_masked_weights():
    model, seen = pruned(mlp()), []
    optimizer = optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: seen.append(asp.check_sparsity(model[0].weight)))
    train(model, asp.decorate(asp.decorate(optimizer)), 2)
    assert seen == [True, True]


def test_a_step_taken_before_decorating_keeps_the_masks_too():
    model = pruned(mlp())
    optimizer = optim.Adam(model.parameters())
    step = optimizer.step
    asp.decorate(optimizer)
    loss_of(model, *batch()).backward()
    step()
    assert asp.check_sparsity(model[0].weight)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))]
)
def test_a_copied_optimizer_is_decorated(duplicate):
    model = pruned(mlp())
    clone, optimizer = duplicate((model, asp.decorate(optim.Adam(model.parameters()))))
    train(clone, optimizer, 2)
    assert_on_masks(clone, asp.get_masks(model))


def test_masks_follow_a_change_of_memory_format():
    layer = pruned(nn.Conv2d(8, 4, 3))
    masks, optimizer = asp.get_masks(layer), asp.decorate(optim.SGD(layer.parameters(), lr=0.1))
    layer.to(memory_format=torch.channels_last)(torch.randn(1, 8, 5, 5)).sum().backward()
    optimizer.step()
    assert_on_masks(layer, masks)


def test_training_is_dense_again_after_remove_masks():
    model = pruned(mlp())
    optimizer = asp.decorate(optim.Adam(model.parameters()))
    train(model, optimizer, 1)
    asp.remove_masks(model)
    train(model, optimizer, 1)
    assert not asp.check_sparsity(model[0].weight)


def load(model, source):
    model.load_state_dict(source.state_dict())


def copy_data(model, source):
    for target, value in zip(model.parameters(), source.parameters(), strict=True):
        target.data.copy_(value)


@pytest.mark.filterwarnings("ignore:.*keeps their zeros")
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("route", [load, copy_data])
@pytest.mark.parametrize(
    ("old", "new", "new_seed"),
    [
        ({}, {}, 1),
        ({"algo": asp.MASK_2D_BEST}, {}, 1),
        ({}, {"n": 4, "m": 8}, 1),
        ({}, {"sparsity": 0.6}, 1),
        ({"sparsity": 0.6}, {"sparsity": 0.6}, 1),
        ({"n": 1}, {}, 0),
        ({"sparsity": 0.9}, {"sparsity": 0.5}, 0),
    ],
)
def test_an_old_mask_never_destroys_newly_loaded_sparse_weights(
    old, new, new_seed, route, steps_before
):
    model, source = pruned(mlp(), **old), pruned(mlp(new_seed), **new)
    optimizer = asp.decorate(optim.Adam(model.parameters()))
    train(model, optimizer, steps_before)
    route(model, source)
    train(model, optimizer, 2)
    assert_on_masks(model, asp.get_masks(source))


def test_apply_masks_does_not_destroy_them_either():
    model, source = pruned(mlp()), pruned(mlp(1))
    load(model, source)
    asp.apply_masks(model)
    assert_same_state(model, snapshot(source))


def test_dense_weights_are_masked_with_a_warning():
    model = pruned(mlp())
    masks, optimizer = asp.get_masks(model), asp.decorate(optim.Adam(model.parameters()))
    load(model, mlp(1))
    with pytest.warns(UserWarning, match=r"'0.weight' and 1 more .* lost the 2:4 pattern"):
        train(model, optimizer, 1)
    assert_on_masks(model, masks)


@pytest.mark.parametrize("decorate", [asp.decorate, lambda optimizer: optimizer])
@pytest.mark.parametrize("name", ["weight_norm", "orthogonal"])
def test_a_parametrization_that_would_fill_the_zeros_is_refused(name, decorate):
    model = pruned(mlp())
    getattr(nn.utils.parametrizations, name)(model[0])
    optimizer, before = decorate(optim.Adam(model.parameters())), snapshot(model)
    with pytest.raises(RuntimeError, match=r"'0\.weight' is now computed"):
        train(model, optimizer, 1)
    assert_same_state(model, before)
    assert "remove it to prune" in str(asp.summary(model))
    asp.remove_masks(model[0])
    train(model, optimizer, 1)


def test_a_parametrization_that_scales_the_masked_parameter_keeps_the_zeros():
    model = pruned(mlp())
    nn.utils.parametrizations.spectral_norm(model[0])
    train(model, optim.Adam(model.parameters()), 2)
    assert asp.check_sparsity(model[0].weight)


def test_a_model_is_not_an_optimizer():
    with pytest.raises(TypeError, match="got Sequential"):
        asp.decorate(mlp())
