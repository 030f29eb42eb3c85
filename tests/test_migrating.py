"""Calls that users bring from Paddle, Apex and Cerebras work, or point to asp's way."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from support import mlp, pruned
from torch import nn

import asp


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int32, ">f4"])
def test_paddle_passes_arrays_and_single_rows(dtype):
    row = np.array([8, 1, 0, -7, 0, 0, 2, 3], dtype)[::-1]
    mask = asp.create_mask(row)
    assert isinstance(mask, np.ndarray) and mask.tolist() == [1, 1, 0, 0, 1, 0, 0, 1]
    assert asp.calculate_density(row) == 5 / 8
    assert asp.check_sparsity(row * mask) and not asp.check_sparsity(row)
    assert asp.create_mask(torch.tensor(row.tolist())).tolist() == mask.tolist()


@pytest.mark.parametrize(
    "convert", [torch.Tensor.float, torch.Tensor.byte, lambda t: t.int().numpy()]
)
def test_a_custom_mask_is_zeros_and_ones_of_any_dtype(convert):
    class Custom(nn.Linear):
        pass

    first_two = torch.tensor([True, True, False, False]).repeat(16, 4)
    asp.add_supported_layer(Custom, mask_fn=lambda scores, *, n, m: convert(first_two))
    assert torch.equal(pruned(Custom(16, 16)).weight != 0, first_two)
    asp.add_supported_layer(Custom, mask_fn=lambda scores, *, n, m: first_two * 0.5)
    with pytest.raises(ValueError, match="zeros and ones"):
        asp.prune_model(Custom(16, 16))


def test_a_policy_pickles_and_shows_its_arguments():
    policy = asp.RigL(update={"freq": 10})
    assert pickle.loads(pickle.dumps(policy)) == policy
    assert "drop_fraction" in inspect.signature(asp.RigL).parameters


def test_pruning_again_points_to_srste():
    model = pruned(mlp())
    with pytest.warns(UserWarning, match="moved no mask.*SRSTE") as caught:
        asp.prune_model(model)
    assert caught[0].filename == __file__
    assert asp.prune_model(model, 1, 4).to_dict()["layers"][0]["pattern"] == "1:4"
