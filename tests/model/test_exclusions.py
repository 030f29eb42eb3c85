import copy
from collections import OrderedDict

import pytest
import torch
from support import pruned, rows
from torch import nn

import asp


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
    twin = copy.deepcopy(model)
    assert left_dense(other) == []
    asp.reset_excluded_layers(model)
    assert left_dense(model) == []
    assert left_dense(twin) == ["fc1.weight", "classifier.weight"]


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
