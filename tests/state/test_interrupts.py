"""Wherever Ctrl-C interrupts a call, the model ends up either unchanged or fully changed."""

import contextlib
import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import batch, mlp, pruned, train
from torch import nn

import asp
from asp.pruning import permute

SOURCE, POINTS = str(Path(asp.__file__).parent), 40
BATCHES = [batch(seed, 32)[0] for seed in range(4)]


def dense(seed=0):
    first, relu, last = mlp(seed, width=64)
    return nn.Sequential(first, relu, nn.Linear(64, 64), relu, nn.Linear(64, 64), relu, last)


def sparse():
    return pruned(dense())


def on_meta():
    return dense().to("meta")


CALLS = {
    "magnitude": (dense, lambda model, _: asp.prune_model(model)),
    "admm": (dense, lambda model, _: asp.prune_model(model, calibration=BATCHES)),
    "budget": (dense, lambda m, _: asp.prune_model(m, calibration=BATCHES, max_divergence=9)),
    "permute": (dense, lambda m, _: asp.prune_model(m, permute=True, example_inputs=BATCHES[0])),
    "distill": (sparse, lambda model, _: asp.distill(model, dense(), BATCHES, steps=2)),
    "sensitivity": (dense, lambda model, _: asp.sensitivity(model, BATCHES[:1])),
    "swap": (dense, lambda model, _: asp.training.swap_linear_with_semi_sparse_linear(model)),
    "pack": (sparse, lambda model, _: asp.pack(model)),
    "unpack": (lambda: asp.pack(sparse()), lambda model, _: asp.unpack(model)),
    "quantize": (sparse, lambda model, _: asp.quantize(model, calibration=BATCHES)),
    "load": (sparse, asp.load_compressed),
    "load packed": (dense, lambda model, path: asp.load_compressed(model, path, packed=True)),
    "load on meta": (on_meta, asp.load_compressed),
}


def lines_run(call, stop=None, functions=None):
    """Count the lines of asp (or of `functions`) that `call` runs. Interrupt it at line `stop`."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if functions and frame.f_code.co_name not in functions:
            return None
        count += event == "line"
        if count == stop:
            raise KeyboardInterrupt  # Raising also ends the tracing.
        return trace

    def run():
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            call()

    # The tracer can interrupt a `with` just before it exits, which leaves modes such as no_grad on.
    # Those modes are thread-local, so a separate thread keeps them from leaking into other tests.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
    return count


def observable_state(model):
    state, masks = model.state_dict(keep_vars=True), asp.get_masks(model)
    return (
        [(type(module), module.training) for module in model.modules()],
        [(k, v.requires_grad, v.is_meta or v.tolist()) for k, v in state.items()],
        {name: mask.tolist() for name, mask in masks.items()},
    )


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_leaves_no_mixed_model(tmp_path, monkeypatch, name):
    monkeypatch.setattr(permute, "_MIN_WORK", 1e5)
    (build, call), outcomes = CALLS[name], set()
    asp.save_compressed(pruned(dense(1), 4, 8), tmp_path)
    call(model := build(), tmp_path)
    ends, model = [observable_state(build()), observable_state(model)], build()
    lines = lines_run(lambda: call(model, tmp_path))
    for stop in range(1, lines, max(lines // POINTS, 1)):
        model = build()
        lines_run(lambda model=model: call(model, tmp_path), stop)
        assert observable_state(model) in ends, f"after {stop} lines"
        outcomes.add(ends.index(observable_state(model)))
    assert 0 in outcomes


def test_an_optimizer_carries_on_after_an_undone_pack():
    model = sparse()
    optimizer, masks = asp.decorate(torch.optim.AdamW(model.parameters())), asp.get_masks(model)
    clone = copy.deepcopy(model)
    lines = lines_run(lambda: asp.pack(clone))
    lines_run(lambda: asp.pack(model), lines - 20)
    train(model, optimizer, 2)
    torch.testing.assert_close({n: model.get_parameter(n) != 0 for n in masks}, masks)


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("distill", {"write_back", "_overwrite_weights"}),
        ("distill", {"_put"}),
        ("sensitivity", {"_put"}),
        ("budget", {"_put"}),
    ],
)
def test_an_interrupt_while_weights_are_swapped_or_written_leaves_no_mixed_model(name, functions):
    (build, call), model = CALLS[name], CALLS[name][0]()
    lines = lines_run(lambda: call(model, None), functions=functions)
    ends = [observable_state(build()), observable_state(model)]
    assert lines
    for stop in range(2, lines, lines // 7 | 1):
        parameters = list((model := build()).parameters())
        lines_run(lambda model=model: call(model, None), stop, functions)
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert observable_state(model) in ends, f"after {stop} lines"
