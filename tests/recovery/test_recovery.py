import contextlib
import copy
import importlib
import itertools
import operator
import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_on_masks, assert_same_state, mlp, pruned, snapshot
from tiny_models import inputs_for, logits, tiny
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import asp
from asp.calibration import fast_matmuls
from asp.calibration.batches import Batch, Padding
from asp.calibration.fast_matmuls import FastMatmuls
from asp.evaluation.divergence import divergence


def batches(count=8):
    return [torch.randn(32, 16) for _ in range(count)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_feature_extractor_moves_towards_its_teacher_under_the_masks(dtype, mode):
    teacher, x = mlp().to(dtype), torch.randn(200, 16).to(dtype)
    model = pruned(copy.deepcopy(teacher)).requires_grad_(False)
    masks, before = asp.get_masks(model), (model(x) - teacher(x)).float().norm()
    with mode():
        losses = asp.distill(model, teacher, (each.to(dtype) for each in batches()))
    assert len(losses) == 128 and (model(x) - teacher(x)).float().norm() < 0.95 * before
    assert_on_masks(model, masks)
    assert_same_state(teacher, snapshot(mlp().to(dtype)))
    assert all(not p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_the_default_loss_falls_and_the_result_repeats(name):
    teacher, model, again = tiny(name), pruned(tiny(name)), pruned(tiny(name))
    theirs, ours = (logits(each).flatten(0, -2).log_softmax(1) for each in (teacher, model))
    expected = (theirs.exp() * (theirs - ours)).sum(dim=1).mean().item()
    if name == "vit":  # a classifier's blocks count most
        expected = (
            0.1 * (logits(model) - logits(teacher)).square().sum() / logits(teacher).square().sum()
        )
        expected = expected.item()
        states = (
            each(**inputs_for(each), output_hidden_states=True).hidden_states[1:]
            for each in (model, teacher)
        )
        expected += (
            sum(
                (a - b).square().sum() / b.square().sum() for a, b in zip(*states, strict=True)
            ).item()
            / 2
        )
    data, state = [inputs_for(teacher)] * 64, torch.get_rng_state()
    losses = asp.distill(model, teacher, data, steps=10)
    assert losses[0] == pytest.approx(expected, rel=1e-2) and losses[-1] < losses[0]
    assert torch.equal(torch.get_rng_state(), state)
    assert asp.distill(again, teacher, data, steps=10) == losses


def test_padding_does_not_count():
    ids, real = torch.randint(2, 96, (2, 8)), (torch.arange(8) < 5).long().expand(2, 8)
    losses = [
        asp.distill(
            pruned(tiny("bert")),
            tiny("bert"),
            [{"input_ids": each, "attention_mask": real}],
            steps=2,
        )
        for each in (ids, ids * real)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ValueError])
def test_a_failure_changes_nothing(fault):
    teacher = mlp().append(nn.BatchNorm1d(8))
    model, calls = pruned(copy.deepcopy(teacher)), iter(range(3))
    before = snapshot(model)

    def loss_fn(output, target):
        is_due = torch.is_grad_enabled() and next(calls, None) is None
        if is_due and fault is KeyboardInterrupt:
            raise fault
        return (output - target).square().mean() * (torch.nan if is_due else 1)

    with pytest.raises(fault, match="at step 3" if fault is ValueError else None):
        asp.distill(model, teacher, batches(), loss_fn=loss_fn)
    assert_same_state(model, before)
    assert model.training and teacher[3].training and teacher[3].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: asp.distill(mlp(), mlp(), batches()), "has no masks"),
        (lambda model: asp.distill(model, model, batches()), "is the model itself"),
        (lambda model: asp.distill(model, mlp(), []), "holds no batch"),
        (lambda model: asp.distill(model, mlp()[:1], batches()), "cannot compare"),
        (lambda model: asp.distill(model, mlp(), batches(), steps=0), "steps must be"),
        (lambda model: asp.sensitivity(model, [torch.full((2, 16), torch.nan)]), "'0.weight'.*NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(pruned(mlp()))


def test_sensitivity_equals_pruning_each_layer_alone():
    model, x = mlp().append(nn.Linear(8, 8)), torch.randn(50, 16)
    asp.prune_model(model, layers="2", with_mask=False)
    before, expected = snapshot(model), {}
    for name in ("0", "2", "3"):
        error = pruned(copy.deepcopy(model), layers=name)(x) - model(x)
        expected[f"{name}.weight"] = (error.square().sum() / model(x).square().sum()).item()
    harms = asp.sensitivity(model, iter([x]))
    assert harms == pytest.approx(expected)
    assert list(harms) == sorted(expected, key=expected.get, reverse=True)
    assert_same_state(model, before)


@pytest.mark.parametrize("is_addmm", [False, True])
def test_fast_products_and_the_kl_have_torchs_gradients(is_addmm):
    x, weight, bias = (
        torch.randn(each, requires_grad=True) for each in [(200, 96), (3000, 96), 3000]
    )
    wanted, results = torch.randn(200, 3000), []
    for mode in (contextlib.nullcontext(), FastMatmuls()):
        with mode:
            y = (
                torch.addmm(bias, x, weight.T.contiguous())
                if is_addmm
                else F.linear(x, weight, bias)
            )
        loss = F.kl_div((y / 9).log_softmax(1), wanted.softmax(1), reduction="sum") / 200
        if results:
            loss = divergence(
                {"logits": y / 9}, {"logits": wanted}, Padding(nn.ReLU(), Batch(0, (), {}))
            )
        results.append([loss, *torch.autograd.grad(loss * 100, [x, weight, bias])])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


PRODUCTS = {
    "linear": (F.linear, [(2, 20, 96), (40, 96), (40,)]),
    "addmm": (torch.addmm, [(40,), (20, 96), (96, 40)]),
    "convolution": (lambda *operands: F.conv2d(*operands, padding=1), [(2, 8, 6, 6), (4, 8, 3, 3)]),
    "matmul": (operator.matmul, [(2, 20, 96), (96, 40)]),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.ones(9, 9).tril().bool()),
        [(1, 2, 9, 16)] * 3,
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_emulated_16_bit_products_run_in_float32_and_round_once(name, dtype, monkeypatch):
    monkeypatch.setattr(fast_matmuls, "emulated_floats", lambda: {dtype})
    (function, shapes), seen = PRODUCTS[name], set()
    narrow = [torch.randn(each).to(dtype).requires_grad_() for each in shapes]
    wide = [each.detach().float().requires_grad_() for each in narrow]

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if re.search("mm|convolution|attention", op.__name__):
                seen.add(args[0].dtype)
            return op(*args, **(kwargs or {}))

    with Watcher(), FastMatmuls():
        y = function(*narrow)
        found = [y, *torch.autograd.grad(y, narrow, grad := torch.randn_like(y))]
    expected = [y := function(*wide), *torch.autograd.grad(y, wide, grad.float())]
    torch.testing.assert_close(found, [each.to(dtype) for each in expected])
    assert seen == {torch.float32}


def test_a_product_that_torch_refuses_stays_refused(monkeypatch):
    monkeypatch.setattr(fast_matmuls, "emulated_floats", lambda: {torch.bfloat16})
    with FastMatmuls(), pytest.raises(RuntimeError, match="same dtype"):
        F.linear(torch.ones(20, 96).bfloat16(), torch.ones(40, 96).bool())


@pytest.mark.parametrize("loss_fn", [None, F.mse_loss])
def test_a_result_that_is_worse_on_held_out_batches_is_not_kept(loss_fn):
    model = pruned(mlp())
    before = snapshot(model)
    with pytest.warns(UserWarning, match="raised the held-out loss"):
        asp.distill(model, mlp(), batches(), steps=5, lr=3, loss_fn=loss_fn)
    assert_same_state(model, before)


def test_training_that_overshoots_is_kept_as_far_as_it_helps():
    def shifted(output, target):  # training aims twice as far as the held-out batches want
        return F.mse_loss(output, target + (2 if torch.is_grad_enabled() else 1))

    model, teacher, data = pruned(mlp()), mlp(), batches()
    asp.distill(model, teacher, data, lr=0.02, loss_fn=shifted)
    x = torch.cat(data)
    assert (model(x) - teacher(x)).mean().item() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(("count", "budget"), [(16, None), (70, None), (45, 9.0)])
def test_the_held_out_batches_are_new_to_the_pruner_and_to_training(count, budget):
    data, model = batches(count), mlp()
    seen, checked = set(), set()

    def note(module, args):
        number = next(at for at, each in enumerate(data) if torch.equal(each, args[0]))
        (seen if torch.is_grad_enabled() else checked).add(number)

    asp.prune_model(model, calibration=data, max_divergence=budget)
    model.register_forward_pre_hook(note)
    fitted = snapshot(model)
    asp.distill(model, mlp(), data, steps=2 * count, lr=1e-4)
    assert checked and not checked & seen and len(checked | seen) == count
    other = [each * 2 if at in checked else each for at, each in enumerate(data)]
    assert_same_state(pruned(mlp(), calibration=other, max_divergence=budget), fitted)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        for at in itertools.count():
            assert at < 100
            yield torch.randn(32, 16)


@pytest.mark.parametrize("wrap", [iter, lambda each: torch.utils.data.DataLoader(each, None)])
def test_endless_data_is_read_as_far_as_the_steps_need(wrap):
    assert len(asp.distill(pruned(mlp()), mlp(), wrap(Endless()), steps=7)) == 7


def test_a_generator_may_fill_one_tensor_again():
    data, room = batches(), torch.empty(32, 16)
    refilled = pruned(mlp(), calibration=(room.copy_(each) for each in data))
    assert_same_state(refilled, snapshot(pruned(mlp(), calibration=data)))


def test_one_batch_leaves_nothing_to_check_on():
    with pytest.warns(UserWarning, match="holds none out"):
        asp.distill(pruned(mlp()), mlp(), batches(1), steps=3)


@torch.no_grad()
def test_an_encoders_hidden_states_count():
    teacher, model = tiny("bert").bert, pruned(tiny("bert").bert)
    ours, theirs = (
        m(**inputs_for(m), output_hidden_states=True).hidden_states for m in (model, teacher)
    )
    first, last = (
        (a - b).square().sum() / b.square().sum() for a, b in zip(ours[1:], theirs[1:], strict=True)
    )
    (loss,) = asp.distill(model, teacher, [inputs_for(model)] * 64, steps=1)
    assert loss == pytest.approx(float((first + last) / 2 + last), rel=1e-3)


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_many_layers_sensitivity_is_estimated_in_one_pass(name):
    model, calls = tiny(name), []
    data = [inputs_for(model, seed) for seed in range(16)]
    hook = model.register_forward_pre_hook(lambda *_: calls.append(1))
    harms = asp.sensitivity(model, data)
    hook.remove()
    assert len(calls) == len(data) and all(each.grad is None for each in model.parameters())
    for layer, harm in harms.items():
        exact = asp.compare(pruned(tiny(name), layers=layer), model, data).divergence
        assert exact / 2 - 3e-7 < harm < 2 * exact + 3e-7, layer  # it is of second order


def test_a_language_model_goes_to_the_lowest_perplexity_that_diverges_no_more(monkeypatch):
    divergences = {1.0: 0.122, 0.7: 0.117, 0.3: 0.114, 0.0: 0.119}
    perplexities, shares = {1.0: 49.5, 0.7: 50.1, 0.3: 51.5, 0.0: 53.4}, []
    source = importlib.import_module("asp.recovery.distill")
    scores = {key: source._Score(divergences[key], 0, perplexities[key]) for key in divergences}
    monkeypatch.setattr(source._Run, "evaluate", lambda *_, **__: scores)
    monkeypatch.setattr(source.Student, "write_back", lambda _, share, __: shares.append(share))
    asp.distill(pruned(mlp()), mlp(), batches(), steps=1)
    assert shares == [0.7]
