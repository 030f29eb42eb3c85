import copy
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from support import pruned, rows
from torch import nn

import asp
from asp.folders import convert

GOLDEN = Path(__file__).parent / "golden"


def network():
    block = nn.Sequential(nn.Linear(8, 8), nn.Conv1d(8, 8, 1))
    layers = {"fc1": nn.Linear(8, 8), "fc10": nn.Linear(8, 8), "block": block}
    return nn.Sequential(OrderedDict(**layers, classifier=nn.Linear(8, 8)))


def left_dense(model):
    return [name for name, row in rows(pruned(model)).items() if row["density"] == 1]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["fc1"], ["fc1.weight"]),
        ("fc1", ["fc1.weight"]),
        (["fc10.weight"], ["fc10.weight"]),
        (["block"], ["block.0.weight", "block.1.weight"]),
        (["fc*"], ["fc1.weight", "fc10.weight"]),
        (["*.1", "classifier"], ["block.1.weight", "classifier.weight"]),
        ([nn.Conv1d], ["block.1.weight"]),
    ],
)
def test_an_entry_covers_what_it_names(entries, expected):
    model = network()
    asp.set_excluded_layers(model, entries)
    assert left_dense(model) == expected
    assert rows(model)[expected[0]]["skipped"].startswith("excluded by")


def test_exclusions_add_up_belong_to_one_model_and_reset():
    model, other = network(), network()
    asp.set_excluded_layers(model, ["fc1"])
    asp.set_excluded_layers(model, ["classifier"])
    clone = copy.deepcopy(model)
    assert left_dense(other) == []
    asp.reset_excluded_layers(model)
    assert left_dense(model) == []
    assert left_dense(clone) == ["fc1.weight", "classifier.weight"]


def test_an_exclusion_holds_for_parts_wrappers_and_replaced_layers():
    model = network()
    asp.set_excluded_layers(torch.compile(model), ["block.0", "classifier"])
    model.classifier = nn.Linear(8, 4)
    assert left_dense(model.block) == ["0.weight"]
    assert left_dense(nn.Sequential(model)) == ["0.block.0.weight", "0.classifier.weight"]


def test_either_name_of_a_shared_weight_excludes_it():
    model = network()
    model.fc10.weight = model.fc1.weight
    asp.set_excluded_layers(model, ["fc10"])
    assert left_dense(model) == ["fc1.weight"]


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        ("clasifier", ValueError, "'clasifier' matches nothing in Sequential.*'classifier'"),
        ("fc", ValueError, "Did you mean"),
        (nn.LSTM, ValueError, "LSTM matches nothing.*Conv1d"),
        (nn.Linear(1, 1), TypeError, "a Linear object"),
    ],
)
def test_a_bad_entry_raises_and_adds_nothing(entry, error, message):
    model = network()
    with pytest.raises(error, match=message):
        asp.set_excluded_layers(model, ["fc1", entry])
    assert left_dense(model) == []


def excluded(model):
    reasons = {name: row["skipped"] for name, row in rows(model).items()}
    return {name: reason for name, reason in reasons.items() if "excluded" in (reason or "")}


def with_exclusions():
    model = network()
    asp.set_excluded_layers(model, ["class*", nn.Conv1d])
    asp.set_excluded_layers(model.block, ["0.weight"])
    return model


@pytest.mark.parametrize("prepare", [pruned, lambda model: model])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_exclusions_survive_checkpoints(prepare, device, tmp_path):
    loaded = model = prepare(with_exclusions())
    for _ in range(2):
        asp.save_compressed(loaded, tmp_path)
        convert.compress(tmp_path, tmp_path, 300)
        loaded = asp.load_compressed(network().to(device), tmp_path)
    assert excluded(loaded) == excluded(model) and len(excluded(model)) == 3
    loaded.classifier = nn.Linear(8, 8)
    assert excluded(copy.deepcopy(loaded)) == excluded(model)
    asp.reset_excluded_layers(loaded)
    assert excluded(loaded) == {}


@pytest.mark.parametrize("is_decorated_first", [True, False])
def test_exclusions_travel_with_the_optimizer(is_decorated_first):
    model, fresh = pruned(with_exclusions()), network()
    optimizer = torch.optim.Adam(fresh.parameters())
    if is_decorated_first:
        asp.decorate(optimizer)
    optimizer.load_state_dict(asp.decorate(torch.optim.Adam(model.parameters())).state_dict())
    assert "asp_exclusions" not in asp.decorate(optimizer).param_groups[0]
    assert excluded(fresh) == excluded(model)


def test_the_first_stored_forms_of_exclusions_still_load():
    from_checkpoint, resumed = asp.load_compressed(network(), GOLDEN / "checkpoint_v4"), network()
    saved = torch.load(GOLDEN / "optimizer_exclusions_v1.pt", weights_only=True)
    asp.decorate(torch.optim.Adam(resumed.parameters())).load_state_dict(saved)
    assert excluded(from_checkpoint) == excluded(resumed) == excluded(with_exclusions())


def test_an_optimizers_exclusions_of_a_newer_version_are_refused():
    saved = asp.decorate(torch.optim.Adam(with_exclusions().parameters())).state_dict()
    saved["param_groups"][0]["asp_exclusions"] = {"version": 2}
    optimizer = asp.decorate(torch.optim.Adam(network().parameters()))
    with pytest.raises(ValueError, match=r"the optimizer's state.*version 1\. Upgrade asp"):
        optimizer.load_state_dict(saved)
