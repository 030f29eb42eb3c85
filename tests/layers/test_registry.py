import pytest
import torch
from support import assert_same_state, pruned, rows, snapshot
from torch import nn

import asp


class Mixer(nn.Module):
    def __init__(self, shape=(8, 6)):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return torch.einsum("bi,io->bo", x, self.kernel)


class SubMixer(Mixer):
    pass


def first_of_each_group(scores, *, n, m):
    return (torch.arange(scores.shape[1]) % m < n).expand_as(scores)


@pytest.mark.parametrize("layer", [Mixer, "Mixer"])
def test_a_registered_layer_and_its_subclasses_are_pruned_until_removed(layer):
    asp.add_supported_layer(layer, weights={"kernel": 0})
    assert asp.check_sparsity(pruned(SubMixer()).kernel.T)
    asp.remove_supported_layer(layer)
    with pytest.raises(ValueError, match=r"nothing to prune.*add_supported_layer"):
        asp.prune_model(SubMixer())


def test_the_most_specific_entry_wins():
    asp.add_supported_layer(SubMixer, weights={"kernel": 0}, mask_fn=first_of_each_group)
    asp.add_supported_layer(Mixer, weights={"kernel": 0})
    kept = asp.get_masks(pruned(SubMixer()))["kernel"]
    assert kept.all(dim=1).int().tolist() == [1, 1, 0, 0, 1, 1, 0, 0]


def test_each_matrix_of_a_stack_gets_its_own_tiles():
    asp.add_supported_layer(Mixer, weights={"kernel": -1})
    model = pruned(Mixer((3, 6, 8)), algo=asp.MASK_2D_BEST)
    assert all(asp.check_sparsity(matrix, algo=asp.MASK_2D_BEST) for matrix in model.kernel)
    assert rows(model)["kernel"]["density"] == 0.5


@pytest.mark.parametrize(
    ("mask_fn", "message"),
    [
        (lambda scores, n, m: scores >= 0, "'1.kernel' returned a mask that is not 2:4"),
        (lambda scores, n, m: scores, "boolean tensor.*float32"),
        (lambda scores, n, m: scores.T < 0, r"shape \[6, 8\]"),
    ],
)
def test_a_bad_mask_fn_is_refused_and_changes_nothing(mask_fn, message):
    asp.add_supported_layer(Mixer, weights={"kernel": 0}, mask_fn=mask_fn)
    model = nn.Sequential(nn.Linear(8, 8), Mixer())
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        asp.prune_model(model)
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("weights", "message"), [(None, "'weight'"), ({"kernel": 2}, "dimension 2")]
)
def test_an_entry_that_does_not_fit_its_layer_is_named(weights, message):
    asp.add_supported_layer(Mixer, weights=weights)
    with pytest.raises(ValueError, match=message):
        asp.prune_model(Mixer())


def test_bad_registrations_raise():
    with pytest.raises(TypeError, match="type or its class name"):
        asp.add_supported_layer(Mixer())
    with pytest.raises(TypeError, match="input dimension"):
        asp.add_supported_layer(Mixer, weights=["kernel"])
    with pytest.raises(ValueError, match="not a registered layer"):
        asp.remove_supported_layer(Mixer)
