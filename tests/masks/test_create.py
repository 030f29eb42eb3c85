import itertools

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asp
from asp.masks import matrix
from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Unstructured

ALGOS = list(asp.MaskAlgo)


@st.composite
def patterns(draw, sizes=(2, 3, 4, 5, 8)):
    m = draw(st.sampled_from(sizes))
    return draw(st.integers(1, m - 1)), m


@st.composite
def weights(draw, shape):
    """Draw integer weights, so that sums are exact. A small range gives many ties."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    spread = draw(st.sampled_from([1, 3, 100_000]))
    return torch.randint(-spread, spread + 1, shape, generator=generator).float()


def by_falling_magnitude(values):
    return sorted(range(len(values)), key=lambda index: -abs(values[index]))


def best_total_by_networkx(tile, n):
    graph = nx.DiGraph()
    for line in range(len(tile)):
        graph.add_node(("row", line), demand=-n)
        graph.add_node(("column", line), demand=n)
    for row, column in itertools.product(range(len(tile)), repeat=2):
        cost = -abs(int(tile[row, column]))
        graph.add_edge(("row", row), ("column", column), capacity=1, weight=cost)
    return -nx.min_cost_flow_cost(graph)


def test_each_algorithm_on_a_small_matrix():
    weight = torch.tensor([[9.0, -8, 7, 1], [-9, 1, 8, 2], [7, 9, -8, 3], [1, 2, 3, 4]])
    expected = {
        "mask_1d": [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 1, 1]],
        "mask_2d_greedy": [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]],
    }
    for algo, mask in expected.items():
        assert asp.create_mask(weight, algo=algo).int().tolist() == mask
    best = asp.create_mask(weight, algo=asp.MASK_2D_BEST)
    assert weight.abs()[best].sum() == best_total_by_networkx(weight, 2)


@given(patterns(sizes=(2, 3, 4, 8, 16, 40)), st.integers(1, 50), st.data())
def test_1d_keeps_the_largest_of_each_group_and_the_first_of_equals(pattern, columns, data):
    n, m = pattern
    weight = data.draw(weights((3, columns)))
    mask = asp.create_mask(weight, n, m)
    for row, start in itertools.product(range(3), range(0, columns, m)):
        winners = by_falling_magnitude(weight[row, start : start + m].tolist())[:n]
        assert mask[row, start : start + m].nonzero()[:, 0].tolist() == sorted(winners)


@given(patterns(), st.data())
def test_greedy_follows_its_rule(pattern, data):
    n, m = pattern
    weight = data.draw(weights((2 * m, 2 * m)))
    expected = torch.zeros_like(weight, dtype=torch.bool)
    for top, left in itertools.product((0, m), repeat=2):
        tile, kept = (matrix[top : top + m, left : left + m] for matrix in (weight, expected))
        for index in by_falling_magnitude(tile.flatten().tolist()):
            row, column = divmod(index, m)
            kept[row, column] = kept[row].sum() < n and kept[:, column].sum() < n
    assert torch.equal(asp.create_mask(weight, n, m, asp.MASK_2D_GREEDY), expected)


@pytest.mark.parametrize("sizes", [(2, 3, 4), (5, 8), (16,)])
@given(data=st.data())
def test_best_equals_the_min_cost_flow(sizes, data):
    n, m = data.draw(patterns(sizes))
    weight = data.draw(weights((m, 2 * m)))
    mask = asp.create_mask(weight, n, m, asp.MASK_2D_BEST)
    for tile, kept in zip(weight.split(m, dim=1), mask.split(m, dim=1), strict=True):
        assert kept.sum(0).tolist() == kept.sum(1).tolist() == [n] * m
        assert int(tile.abs()[kept].double().sum()) == best_total_by_networkx(tile, n)


@pytest.mark.parametrize(("n", "m"), [(2, 4), (4, 8)])
def test_best_sees_differences_that_a_float32_sum_would_lose(n, m):
    weight = torch.randint(0, 3, (m, m)).float() + 2.0**23
    kept = asp.create_mask(weight, n, m, asp.MASK_2D_BEST)
    assert int(weight[kept].double().sum()) == best_total_by_networkx(weight, n)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
@pytest.mark.parametrize("algo", ALGOS)
def test_scale_and_sign_do_not_matter(algo, scale):
    weight = torch.randn(16, 16)
    assert torch.equal(
        asp.create_mask(-scale * weight, algo=algo), asp.create_mask(weight, algo=algo)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8])
def test_scores_are_wide_whatever_the_dtype_and_autocast(dtype):
    weight = (30 * torch.randn(64, 64)).to(dtype)
    with torch.autocast("cpu"):
        mask = asp.create_mask(weight, algo=asp.MASK_2D_BEST)
    assert torch.equal(mask, asp.create_mask(weight.double(), algo=asp.MASK_2D_BEST))


@pytest.mark.parametrize("algo", ALGOS)
@given(
    pattern=patterns(), shape=st.lists(st.integers(1, 9), min_size=2, max_size=4), data=st.data()
)
def test_any_shape_passes_its_check_and_pruning_twice_changes_nothing(algo, pattern, shape, data):
    weight = data.draw(weights(shape))
    once = weight * asp.create_mask(weight, *pattern, algo)
    assert asp.check_sparsity(once, *pattern, algo)
    assert torch.equal(once * asp.create_mask(once, *pattern, algo), once)
    if algo is not asp.MASK_1D:
        assert asp.check_sparsity(once.transpose(0, 1), *pattern)


def test_a_convolutions_groups_run_along_its_input_channels():
    mask = asp.create_mask(torch.randn(5, 8, 3, 3))
    assert (mask.reshape(5, 2, 4, 3, 3).sum(dim=2) == 2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(sparsity=st.floats(0.001, 0.999), data=st.data())
def test_unstructured_keeps_the_exact_count_of_the_largest(dtype, sparsity, data):
    weight = data.draw(weights((7, 13))).to(dtype) / 7
    mask = choose_mask(weight, Unstructured(sparsity), input_dim=1)
    winners = by_falling_magnitude(weight.flatten().tolist())[: 91 - round(91 * sparsity)]
    assert mask.flatten().nonzero()[:, 0].tolist() == sorted(winners)


@pytest.mark.parametrize("pattern", [*(NM(2, 4, algo) for algo in ALGOS), Unstructured(0.7)])
def test_chunks_do_not_change_the_mask(pattern, monkeypatch):
    weight = torch.randint(-4, 5, (37, 24)).float()
    whole = choose_mask(weight, pattern, input_dim=1)
    monkeypatch.setattr(matrix, "_CPU_CHUNK", 100)
    assert torch.equal(choose_mask(weight, pattern, input_dim=1), whole)


@pytest.mark.parametrize("pattern", [*(NM(2, 4, algo) for algo in ALGOS), Unstructured(0.7)])
def test_no_scratch_tensor_grows_with_the_weight(pattern):
    weight = torch.randn(2048, 2048)
    with torch.profiler.profile(profile_memory=True) as profile:
        choose_mask(weight, pattern, input_dim=1)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= weight.numel()


def test_an_empty_weight_has_an_empty_mask():
    assert asp.create_mask(torch.empty(0, 8)).shape == (0, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(4, 4), 4, 4), ValueError, "n=4, m=4.*1 <= n < m"),
        ((torch.ones(4, 4), 0, 4), ValueError, "n=0"),
        ((torch.ones(4, 4), 2.0, 4), TypeError, "n=2.0"),
        ((torch.ones(4, 4), 2, 4, "best"), ValueError, "'best'.*mask_2d_best"),
        ((torch.ones(()),), ValueError, r"shape \[\]"),
        ((torch.full((4, 4), torch.nan),), ValueError, "NaN or inf"),
        ((torch.ones(4, 4, device="meta"),), ValueError, "meta"),
        (([[1.0] * 4],), TypeError, "list"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        asp.create_mask(*arguments)
