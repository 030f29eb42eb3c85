import pytest
import torch

import asp
from asp.masks.checks import infer_pattern
from asp.masks.pattern import Unstructured


def test_the_2d_check_rejects_a_1d_mask():
    weight = torch.tensor([[1.0, 1, 0, 0]] * 4)
    assert asp.check_sparsity(weight)
    assert not asp.check_sparsity(weight, algo=asp.MASK_2D_BEST)
    assert not asp.check_sparsity(weight.T, algo=asp.MASK_2D_GREEDY)


def test_one_overfull_group_fails_even_in_a_ragged_end():
    weight = torch.zeros(3, 7)
    weight[2, 4:] = torch.tensor([1e-40, torch.nan, -1])
    assert not asp.check_sparsity(weight)
    assert asp.check_sparsity(weight, 3, 4)


def test_density_counts_minus_zero_as_zero():
    assert asp.calculate_density(torch.tensor([0.0, -0.0, 0.0, 2.0])) == 0.25


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (3, 4), (4, 8), (2, 8), (8, 16)])
def test_a_pattern_is_read_back_from_the_zeros(n, m):
    weight = torch.randn(32, 64)
    assert infer_pattern(weight, 1) is None
    assert str(infer_pattern(weight * asp.create_mask(weight, n, m), 1)) == f"{n}:{m}"


def test_scattered_zeros_are_unstructured():
    weight = torch.randn(32, 64)
    assert isinstance(infer_pattern(weight * (weight > 0), 1), Unstructured)
