"""The race runs against a made-up clock: no test here depends on real time."""

import pytest
import torch
from support import Recorder, pruned, rows
from torch import nn

import asp
from asp.kernels import choice, linear


@pytest.fixture
def races(monkeypatch):
    """Sparse wins from 100 tokens on. Lists the token count of each race."""
    now, counts = [0.0], []

    def contenders(self, weight, dtype, tokens):
        counts.append(tokens)
        costs = (1.0, 2.0 if tokens >= 100 else 0.5)
        return [lambda _, cost=cost: now.__setitem__(0, now[0] + cost) for cost in costs]

    monkeypatch.setattr(linear._Linear, "contenders", contenders)
    monkeypatch.setattr(choice, "perf_counter", lambda: now[0])
    monkeypatch.setattr(choice, "_decisions", {})
    with torch.no_grad():
        yield counts


def layer():
    return pruned(nn.Linear(512, 512))


def test_a_node_is_lowered_only_where_sparse_wins_and_the_summary_follows(races):
    model, recorder = layer(), Recorder()
    compiled = asp.compile(model, backend=recorder, dynamic=False)
    for tokens, kernel, ratio in [(8, "dense", "0.50x"), (128, "sparse", "2.00x")] * 2:
        compiled(torch.ones(tokens, 512))
        assert rows(model)["weight"]["kernel"].startswith(kernel)
        assert ratio in rows(model)["weight"]["kernel_reason"]
    assert len(recorder.asp_ops()) == 1
    assert races == [8, 128]


def test_a_layer_that_lost_races_again_once_it_is_pruned_further(races):
    model = layer()
    compiled = asp.compile(model, backend="eager")
    for options in ({}, {}, {"sparsity": 0.9}):
        compiled(torch.ones(8, 512))
        asp.prune_model(model, **options)
    assert races == [8]
    compiled(torch.ones(8, 512))
    assert races == [8, 8]


def test_layers_of_one_shape_share_a_race(races):
    asp.compile(nn.Sequential(layer(), layer()), backend="eager")(torch.ones(128, 512))
    assert races == [128]


def test_a_changing_token_count_costs_a_bounded_number_of_races(races):
    model = layer()
    compiled = asp.compile(model, backend="eager", dynamic=True)
    for tokens in range(2, 6000, 37):
        x = torch.randn(tokens, 512)
        torch.testing.assert_close(compiled(x), model(x))
        assert (rows(model)["weight"]["kernel"] == "dense") == (tokens <= 128)
    assert len(races) <= 11


def test_a_tiny_layer_is_not_even_raced(races):
    model = pruned(nn.Linear(16, 16))
    asp.compile(model, backend="eager")(torch.ones(4, 16))
    assert "too small" in rows(model)["weight"]["kernel_reason"]
    assert races == []


def test_deterministic_mode_never_looks_at_the_clock(races):
    model = layer()
    torch.use_deterministic_algorithms(True)
    try:
        asp.compile(model, backend="eager")(torch.ones(64, 512))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in rows(model)["weight"]["kernel_reason"]
    assert races == []


@pytest.mark.parametrize("training", [False, True])
def test_real_races_leave_results_and_the_random_state_alone(training):
    model = pruned(nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(4096, 64)))
    x = torch.randn(2, 64, 10, 10)
    random_state = torch.get_rng_state()
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(asp.compile(model, backend="eager")(x), model(x))
    assert all("the speed of dense" in row["kernel_reason"] for row in rows(model).values())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_surprising_loss_gets_a_longer_rematch(races, monkeypatch):
    clock, busy_until = [0.0], 12.0  # other load levels the laps of the first race

    def lap(cost):
        clock[0] += 1.0 if clock[0] < busy_until else cost

    monkeypatch.setattr(choice, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(choice, "by_rule", lambda *_: choice.Run("sparse", "by rule"))
    monkeypatch.setattr(
        linear._Linear, "contenders", lambda *_: [lambda _: lap(0.25), lambda _: lap(0.5)]
    )
    model = layer()
    asp.compile(model, backend="eager")(torch.ones(128, 512))
    assert "2.00x" in rows(model)["weight"]["kernel_reason"]
