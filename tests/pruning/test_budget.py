import copy
import pickle

import pytest
import torch
from support import assert_on_masks, assert_same_state, pruned, rows, snapshot
from torch import nn

import asp
from asp.pruning import pattern_search, pattern_steps


class Branches(nn.Module):
    """Each layer counts for less than the last."""

    def __init__(self, count=8, decay=0.7):
        super().__init__()
        self.decay = decay
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(count))

    def forward(self, x):
        return sum(layer(x.roll(at, 1)) * self.decay**at for at, layer in enumerate(self.layers))


@pytest.fixture(autouse=True)
def the_same_times_on_every_processor(monkeypatch):
    monkeypatch.setattr(pattern_steps, "_TIMES_WITH_VNNI", pattern_steps._TIMES_WITHOUT_VNNI)


def batches(count=16):
    return list(torch.randn(count, 128, 32))


@pytest.mark.parametrize("method", ["admm", "wanda"])
def test_the_layers_that_matter_least_are_pruned_most_and_new_data_stays_in_budget(method):
    dense, data, densities = Branches(), batches(), []
    for limit in (0.004, 0.03, 1):
        model = pruned(Branches(), method=method, calibration=data, max_divergence=limit)
        found = asp.compare(model, dense, batches()).divergence
        assert found <= 1.2 * limit and (limit == 1 or found > 0.4 * limit)
        layers = list(rows(pickle.loads(pickle.dumps(model))).values())
        ranks = [["dense", "8:16", "2:4"].index(each["pattern"]) for each in layers]
        assert ranks == sorted(ranks)
        assert all(f"max_divergence={limit}" in (e["choice"] or e["skipped"]) for e in layers)
        densities.append(sum(each["density"] for each in layers))
    assert densities[0] > densities[1] > densities[2] == 4 and set(ranks) == {2}


def test_the_budget_holds_on_new_documents():
    def build():
        return nn.Sequential(nn.Embedding(4000, 32), Branches())

    def document(number, windows):  # each has a dozen words of its own
        return list(torch.randint(12, (windows, 1, 64)) + 12 * number)

    model = build()
    dense, data = copy.deepcopy(model), []
    for number, windows in enumerate([8, 2, 2, 2, 2, 16]):
        data += document(number, windows)
    asp.prune_model(model, calibration=data, max_divergence=0.02)
    new = [each for number in range(10, 40) for each in document(number, 1)]
    assert asp.compare(model, dense, new).divergence <= 1.2 * 0.02


def test_mixed_patterns_train_save_and_quantize(tmp_path):
    model = pruned(Branches(decay=0.9), calibration=batches(), max_divergence=0.055)
    patterns, masks = [each["pattern"] for each in rows(model).values()], asp.get_masks(model)
    assert set(patterns) == {"dense", "8:16", "2:4"}
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters()))
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()
    assert_on_masks(model, masks)
    asp.save_compressed(model, tmp_path)
    loaded = asp.quantize(asp.load_compressed(Branches(decay=0.9), tmp_path))
    assert [each["pattern"] for each in rows(loaded).values()] == patterns
    assert asp.compare(loaded, model, batches(1)).divergence < 1e-3


def test_the_number_of_attempts_does_not_grow_with_depth(monkeypatch):
    attempts, attempt = [], pattern_search._Search.attempt
    monkeypatch.setattr(
        pattern_search._Search, "attempt", lambda *a: attempts.append(1) or attempt(*a)
    )
    pruned(Branches(30), method="wanda", calibration=batches(4), max_divergence=0.01)
    assert 1 < len(attempts) <= 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"max_divergence": 1e-9},
            r"mildest attempt gives a divergence of 0\.0(09|10).*asp quantize",
        ),
        ({"max_divergence": 0}, "no pruning fits"),
        ({"max_divergence": -1}, "must be a non-negative number"),
        ({"max_divergence": float("nan")}, "must be a non-negative number"),
        ({"max_divergence": "0.1"}, "must be a non-negative number"),
        ({"max_divergence": 0.1, "calibration": None}, "needs calibration"),
        ({"max_divergence": 0.1, "calibration": batches(1)}, "two or more"),
    ],
)
def test_a_budget_that_cannot_be_met_changes_nothing(options, cause):
    model = Branches(4)
    before = copy.deepcopy(snapshot(model))
    with pytest.raises(ValueError, match=cause):
        asp.prune_model(model, **{"calibration": batches(4), **options})
    assert_same_state(model, before)
    assert not asp.get_masks(model)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_the_budget_is_used_also_where_the_estimates_mislead(monkeypatch, share):
    steps = pattern_search.ranked_steps
    skewed = [1.0] * 20 + [1e2, 1e3, 1e4, 1e5]  # in truth all do the same harm
    monkeypatch.setattr(pattern_search, "ranked_steps", lambda jobs, _: steps(jobs, skewed))
    dense, data = Branches(24, decay=1), batches()
    whole = asp.compare(pruned(copy.deepcopy(dense), method="wanda", calibration=data), dense, data)
    limit = share * whole.divergence
    model = pruned(copy.deepcopy(dense), method="wanda", calibration=data, max_divergence=limit)
    assert 0.8 * limit < asp.compare(model, dense, batches()).divergence < 1.2 * limit


def test_a_layer_that_keeps_an_earlier_pattern_says_so():
    model = pruned(pruned(Branches(), 8, 16), calibration=batches(), max_divergence=0.004)
    assert rows(model)["layers.0.weight"]["choice"].startswith("stays 8:16 for max_divergence")
