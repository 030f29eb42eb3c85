import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asp
from asp.calibration import algebra
from asp.calibration.hessian import Hessian
from asp.masks.checks import satisfies_pattern
from asp.masks.pattern import NM, Unstructured
from asp.pruning.method import all_methods

SOLVERS = {name: all_methods()[name].solve for name in ("wanda", "sparsegpt", "admm")}
PATTERNS = [
    NM(2, 4),
    NM(3, 8),
    NM(2, 4, asp.MASK_2D_BEST),
    NM(2, 4, asp.MASK_2D_GREEDY),
    Unstructured(0.63),
]


def problem(outputs=24, inputs=160):
    x = (
        torch.randn(400, inputs).double()
        @ (torch.randn(inputs, inputs) * torch.rand(inputs, 1) ** 3).double()
    )
    return torch.randn(outputs, inputs).double(), x.T @ x


def solved(method, weight, hessian, pattern):
    values, kept = SOLVERS[method](
        weight, hessian.diagonal() if method == "wanda" else hessian, pattern, 0.01
    )
    return values * kept, kept


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_each_method_holds_the_pattern_and_beats_the_one_before(pattern):
    weight, hessian = problem()
    errors = []
    for method in SOLVERS:
        values, kept = solved(method, weight, hessian, pattern)
        assert satisfies_pattern(kept, pattern, 1)
        assert isinstance(pattern, NM) or kept.sum() == pattern.count_kept(kept.numel())
        errors.append(((values - weight) @ hessian * (values - weight)).sum())
    assert errors[0] > errors[1] > errors[2]


def test_wanda_by_hand():
    weight, squares = (
        torch.tensor([[4.0, -3, 2, 1], [1, 1, -9, 1]]),
        torch.tensor([1.0, 4, 0.25, 25]),
    )
    for pattern in (NM(2, 4), Unstructured(0.5)):
        assert SOLVERS["wanda"](weight, squares, pattern, 0)[1].int().tolist() == [
            [0, 1, 0, 1],
            [0, 0, 1, 1],
        ]


def test_sparsegpt_equals_brain_surgery_with_explicit_inverses():
    weight, hessian = problem(outputs=6)
    falling = torch.linspace(3, 1, 160).double() / hessian.diagonal().sqrt()
    hessian *= torch.outer(falling, falling)
    damped, expected = (
        algebra.add_to_diagonal(hessian, 0.01 * hessian.diagonal().mean()),
        weight.clone(),
    )
    rows = [damped[at:, at:].inverse()[0] for at in range(160)]
    for at, row in enumerate(rows):
        if at % 4 == 0:
            pivots = torch.stack([each[0] for each in rows[at : at + 4]])
            kept = asp.create_mask(expected[:, at : at + 4] ** 2 / pivots)
        expected[:, at:] -= torch.outer(expected[:, at] * ~kept[:, at % 4] / row[0], row)
    shuffled = torch.arange(160).view(-1, 4)[torch.randperm(40)].flatten()
    found, _ = solved("sparsegpt", weight[:, shuffled], hessian[shuffled][:, shuffled], NM(2, 4))
    torch.testing.assert_close(found, expected[:, shuffled])


def test_admm_ends_near_the_least_squares_values_of_its_mask():
    weight, hessian = problem(outputs=4, inputs=32)
    values, kept = solved("admm", weight, hessian, NM(2, 4))
    damped = algebra.damped(hessian, 0.01)
    for row, found, own in zip(weight, values, kept, strict=True):
        best = torch.linalg.solve(damped[own][:, own], (damped @ row)[own])
        assert (found[own] - best).norm() < 0.02 * best.norm()


@given(
    st.sampled_from([1, 7, 513, 1100]),
    st.lists(st.sampled_from([0, 3, 4500]), min_size=1, max_size=2),
)
def test_the_hessian_and_its_factors(size, counts):
    parts = [torch.randn(3, count if size < 100 else count // 9, size) for count in counts]
    sums, (x, gap, residual) = Hessian(torch.float32, True), torch.cat(parts, dim=1)
    for rows, *gaps in parts:
        sums.add(rows, gaps[0] / 2, gaps[1][:, :1])
    if len(x) == 0:
        assert sums.value() is None
        return
    close = functools.partial(torch.testing.assert_close, atol=0.01, rtol=1e-4)
    close(hessian := sums.value(), x.T @ x)
    weight = torch.randn(1, size) / size**0.5
    if gap.norm() < 2 * x.norm():
        close(sums.drift(weight), (gap / 2 @ weight.T + residual[:, :1]).T @ x)
    matrix = algebra.add_to_diagonal(hessian / len(x), 1)
    close(algebra.times_damped_inverse(weight, matrix, 0.5) @ algebra.damped(matrix, 0.5), weight)
    values, vectors = algebra.eigh_in_place(matrix.clone())
    close(vectors.T * values @ vectors, matrix)


def test_weighing_the_outputs_lowers_the_error_that_it_weighs():
    (weight, hessian), (_, factor) = problem(), problem(inputs=24)
    factor = algebra.add_to_diagonal(factor / factor.diagonal().mean(), 0.05)
    errors = []
    for blocks in ([], [factor[:12, :12], factor[12:, 12:]], [factor]):
        error = SOLVERS["admm"](weight, hessian, NM(2, 4), 0.01, None, blocks)[0] - weight
        errors.append((factor @ error @ hessian * error).sum())
    assert errors[0] > errors[1] > errors[2]
