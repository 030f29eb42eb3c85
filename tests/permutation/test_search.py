import itertools

import pytest
import torch

from asp.permutation.search import best_order, kept_total


def kept(columns, n, m):
    return columns.view(-1, m, columns.shape[1]).topk(n, dim=1).values.sum().item()


@pytest.mark.parametrize(("n", "m", "rows"), [(2, 4, 5), (1, 4, 33), (3, 5, 16)])
def test_it_finds_the_best_split_into_two_groups(instruction_set, n, m, rows):
    columns = torch.rand(2 * m, rows)
    splits = (
        [*own, *set(range(2 * m)) - set(own)] for own in itertools.combinations(range(2 * m), m)
    )
    best = max(kept(columns[split], n, m) for split in splits)
    order = best_order(columns, n, m, 1e7)
    assert kept_total(columns if order is None else columns[order], n, m) == pytest.approx(best)


@pytest.mark.parametrize(("count", "rows"), [(132, 3), (300, 700), (36, 5000)])
def test_ragged_blocks_give_a_better_permutation_whatever_the_threads(instruction_set, count, rows):
    columns, threads = torch.rand(count, rows), torch.get_num_threads()
    order = best_order(columns, 2, 4, 3e7)
    assert sorted(order.tolist()) == list(range(count))
    assert kept(columns[order], 2, 4) > kept(columns, 2, 4)
    torch.set_num_threads(1)
    try:
        assert torch.equal(best_order(columns, 2, 4, 3e7), order)
    finally:
        torch.set_num_threads(threads)
