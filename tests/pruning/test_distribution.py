import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_state, rows, snapshot
from torch import nn

import asp


def stack(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))


def counts(model):
    return [int(layer.weight.count_nonzero()) for layer in model]


def test_erk_by_hand():
    # 600 are kept in proportion to 140 : 42, but the second layer holds only 80.
    model = stack(100, 40, 2)
    asp.prune_model(model, sparsity=1 - 600 / 4080, distribution="erk", layers=nn.Linear)
    assert counts(model) == [520, 80]
    model = stack(100, 40, 2)
    asp.prune_model(
        model, sparsity=1 - 182 / 4080, distribution="erk", method="random", layers=nn.Linear
    )
    assert counts(model) == [140, 42]


@given(st.lists(st.integers(8, 60), min_size=2, max_size=6), st.floats(0.01, 0.8))
def test_erk_meets_the_total(widths, sparsity):
    model = stack(*widths)
    total = sum(counts(model))
    asp.prune_model(model, sparsity=sparsity, distribution="erk")
    assert sum(counts(model)) == total - round(sparsity * total)


def test_global_keeps_the_largest_of_all_layers():
    model = stack(64, 32, 8)
    everything = torch.cat([layer.weight.detach().flatten() for layer in model])
    threshold = everything.abs().sort().values[round(0.7 * len(everything))]
    expected = {f"{at}.weight": layer.weight.abs() >= threshold for at, layer in enumerate(model)}
    asp.prune_model(model, sparsity=0.7, distribution="global")
    torch.testing.assert_close(asp.get_masks(model), expected)


def test_a_layer_that_global_empties_is_reported():
    model = stack(8, 8, 8)
    model[1].weight.data *= 1e-6
    with pytest.warns(UserWarning, match=r"prunes all of '1\.weight'"):
        asp.prune_model(model, sparsity=0.5, distribution="global")


def test_the_narrowest_entry_of_a_mapping_wins():
    model = stack(10, 10, 10, 10)
    asp.prune_model(model, distribution={"1": 0.9, "*": 0.5, "2.weight": 0})
    assert counts(model) == [50, 10, 100]
    assert rows(model)["2.weight"]["skipped"] == "the distribution leaves it dense"
    model = stack(10, 10, 10)
    asp.prune_model(model, sparsity=0.3, distribution={"1": 0.9})
    assert counts(model) == [70, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 0.5, "distribution": "er"}, "unknown distribution 'er'"),
        ({"distribution": "erk"}, "needs sparsity="),
        ({"distribution": {"7": 0.5}}, "'7' matches nothing"),
        ({"distribution": {"0": 1.5}}, "out of range"),
        ({"distribution": {"0": 0.5}, "n": 1}, "conflicts"),
        ({"distribution": {"0.bias": 0.5}}, "holds no weight"),
        ({"sparsity": 0.5, "distribution": "erk", "method": "from_zeros"}, "no distribution"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = stack(8, 8)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        asp.prune_model(model, **options)
    assert_same_state(model, before)
