"""The autotuner runs against a made-up clock: no test here depends on real time."""

import pytest
import torch
from support import Recorder, pruned, rows
from torch import nn

import asp
from asp.backends import autotune
from asp.backends.cpu import Cpu
from asp.compiler.autotuning_inputs import MatmulTuner


@pytest.fixture
def timings(monkeypatch, untuned):
    """Sparse wins from 100 tokens on. Lists the token count of each timing."""
    now, counts = [0.0], []

    def candidates(self, tokens):
        counts.append(tokens)
        costs = (1.0, 2.0 if tokens >= 100 else 0.5)
        return [lambda cost=cost: now.__setitem__(0, now[0] + cost) for cost in costs]

    monkeypatch.setattr(MatmulTuner, "candidates", candidates)
    monkeypatch.setattr(autotune, "perf_counter", lambda: now[0])
    with torch.no_grad():
        yield counts


def layer():
    return pruned(nn.Linear(512, 512))


def test_a_node_is_lowered_only_where_sparse_wins_and_the_summary_follows(timings):
    model, recorder = layer(), Recorder()
    compiled = asp.compile(model, backend=recorder, dynamic=False)
    for tokens, kernel, ratio in [(8, "dense", "0.50x"), (128, "sparse", "2.00x")] * 2:
        compiled(torch.ones(tokens, 512))
        assert rows(model)["weight"]["kernel"].startswith(kernel)
        assert ratio in rows(model)["weight"]["kernel_reason"]
    assert len(recorder.asp_ops()) == 1
    assert timings == [8, 128]


def test_a_layer_that_lost_is_timed_again_once_it_is_pruned_further(timings):
    model = layer()
    compiled = asp.compile(model, backend="eager")
    for options in ({}, {}, {"sparsity": 0.9}):
        compiled(torch.ones(8, 512))
        asp.prune_model(model, **options)
    assert timings == [8]
    compiled(torch.ones(8, 512))
    assert timings == [8, 8]


def test_layers_of_one_shape_share_a_timing(timings):
    asp.compile(nn.Sequential(layer(), layer()), backend="eager")(torch.ones(128, 512))
    assert timings == [128]


def test_a_changing_token_count_costs_a_bounded_number_of_timings(timings):
    model = layer()
    compiled = asp.compile(model, backend="eager", dynamic=True)
    for tokens in range(2, 6000, 37):
        x = torch.randn(tokens, 512)
        torch.testing.assert_close(compiled(x), model(x))
        assert (rows(model)["weight"]["kernel"] == "dense") == (tokens <= 128)
    assert len(timings) <= 11


def test_a_tiny_layer_is_not_even_timed(timings):
    model = pruned(nn.Linear(16, 16))
    asp.compile(model, backend="eager")(torch.ones(4, 16))
    assert "too small" in rows(model)["weight"]["kernel_reason"]
    assert timings == []


def test_deterministic_mode_never_looks_at_the_clock(timings):
    model = layer()
    torch.use_deterministic_algorithms(True)
    try:
        asp.compile(model, backend="eager")(torch.ones(64, 512))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in rows(model)["weight"]["kernel_reason"]
    assert timings == []


@pytest.mark.parametrize("training", [False, True])
def test_real_timings_leave_results_and_the_random_state_alone(training):
    model = pruned(nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(4096, 64)))
    x = torch.randn(2, 64, 10, 10)
    random_state = torch.get_rng_state()
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(asp.compile(model, backend="eager")(x), model(x))
    assert all("the speed of dense" in row["kernel_reason"] for row in rows(model).values())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_surprising_loss_gets_a_longer_rematch(timings, monkeypatch):
    clock, busy_until = [0.0], 12.0  # other load levels the laps of the first race

    def lap(cost):
        clock[0] += 1.0 if clock[0] < busy_until else cost

    monkeypatch.setattr(autotune, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Cpu, "wins_by_heuristic", lambda *_: True)
    monkeypatch.setattr(MatmulTuner, "candidates", lambda *_: [lambda: lap(0.25), lambda: lap(0.5)])
    model = layer()
    asp.compile(model, backend="eager")(torch.ones(128, 512))
    assert "2.00x" in rows(model)["weight"]["kernel_reason"]


def in_a_new_process(monkeypatch, tokens=128, model=None):
    monkeypatch.setattr(autotune, "_decisions", {})
    torch.compiler.reset()
    model = model or layer()
    asp.compile(model, backend="eager")(torch.ones(tokens, model.in_features))
    return rows(model)["weight"]["kernel"], rows(model)["weight"]["kernel_reason"]


@pytest.mark.parametrize("tokens", [8, 128])
def test_a_decision_on_disk_serves_the_next_process(timings, monkeypatch, tokens):
    assert in_a_new_process(monkeypatch, tokens) == in_a_new_process(monkeypatch, tokens)
    assert timings == [tokens]


@pytest.mark.parametrize("change", ["processor", "version", "shape"])
def test_it_serves_no_other_machine_version_or_shape(timings, monkeypatch, change):
    in_a_new_process(monkeypatch)
    if change == "processor":
        monkeypatch.setattr("asp.backends.cpu.processor_id", lambda: "another")
    if change == "version":
        monkeypatch.setattr("asp.backends.tuning_cache._software", lambda: "another")
    in_a_new_process(monkeypatch, model=pruned(nn.Linear(256, 512)) if change == "shape" else None)
    assert timings == [128, 128]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"",
        lambda text: b"\xff\xfe\0" * 9,
        lambda text: b"[1, 2]",
        lambda text: b"[" * 60_000,
        lambda text: text.replace(b'"kernel": "sparse', b'"kernel": "spares'),
    ],
)
def test_a_damaged_cache_is_ignored_and_mended(timings, monkeypatch, untuned, damage):
    expected = in_a_new_process(monkeypatch)
    (file,) = untuned.rglob("*.json")
    file.write_bytes(damage(file.read_bytes()))
    assert in_a_new_process(monkeypatch) == in_a_new_process(monkeypatch) == expected
    assert timings == [128, 128]


def test_a_cache_that_cannot_be_written_only_costs_time(timings, monkeypatch, untuned):
    untuned.write_text("a file in the folder's place")
    assert in_a_new_process(monkeypatch) == in_a_new_process(monkeypatch)
    assert timings == [128, 128]


def test_a_surprising_loss_under_load_is_not_kept_for_good(timings, monkeypatch, untuned):
    monkeypatch.setattr(Cpu, "wins_by_heuristic", lambda *_: True)
    monkeypatch.setattr(autotune, "_measure", lambda *_: (0.9, False))
    assert in_a_new_process(monkeypatch)[0] == "dense"
    assert not untuned.exists()


def test_nothing_is_timed_once_the_graph_runs(timings):
    compiled = asp.compile(layer(), backend="eager", dynamic=True)
    compiled(torch.ones(3, 512))
    before = list(timings)
    for tokens in (9, 70, 300, 5000):
        compiled(torch.ones(tokens, 512))
    assert timings == before != []
