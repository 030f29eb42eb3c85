import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import mlp, pruned, rows, train
from torch import nn

import asp


def layer_of(values):
    layer = nn.Linear(len(values[0]), len(values), bias=False)
    layer.weight.data = torch.tensor(values, dtype=torch.float32)
    return layer


def step(layer, optimizer, gradient):
    layer.weight.grad = torch.as_tensor(gradient, dtype=torch.float32)
    optimizer.step()


def still(layer, policy):
    return asp.decorate(torch.optim.SGD(layer.parameters(), lr=0), policy)


def mask(layer):
    return asp.get_masks(layer)["weight"].int().tolist()


def test_rigl_by_hand():
    layer = pruned(layer_of([[9, 0, -1, 0], [0, 2, 0, -8]]), sparsity=0.5)
    # 9 and -8 survive. The best gradients elsewhere are 7, at a pruned entry, and -6, at the 2.
    step(
        layer, still(layer, asp.RigL(update=None, drop_fraction=0.5)), [[0, 1, 3, 7], [2, -6, 5, 0]]
    )
    assert mask(layer) == [[1, 0, 0, 1], [0, 1, 0, 1]]
    assert layer.weight.tolist() == [[9, 0, 0, 0], [0, 2, 0, -8]]
    assert rows(layer)["weight"]["changed"] == 2 / 8
    assert "25.00% changed" in str(asp.summary(layer))


def test_rigl_by_hand_within_two_of_four():
    layer = pruned(layer_of([[9, 0, -7, 0], [0, 2, 0, -1]]))
    # The largest gradients lie in the first group, which stays full.
    step(
        layer,
        still(layer, asp.RigL(update=None, drop_fraction=0.5)),
        [[0, 50, 0, 60], [3, 1, 0, 2]],
    )
    assert mask(layer) == [[1, 0, 1, 0], [1, 0, 0, 1]]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_balanced_blocks_by_hand(is_transposed):
    def oriented(matrix):
        return torch.tensor(matrix).T.tolist() if is_transposed else matrix

    layer = pruned(layer_of(oriented([[9, 8, 7, 0], [0, 0, 0, 1]])), sparsity=0.5)
    blocks = {"balance_in_groups" if is_transposed else "balance_out_groups": 2}
    optimizer = still(layer, asp.RigL(update=None, drop_fraction=0.5, **blocks))
    step(layer, optimizer, oriented([[0, 20, 30, 40], [1, 3, 2, 0]]))
    assert mask(layer) == oriented([[1, 0, 0, 1], [0, 1, 0, 1]])


def test_rigl_grows_by_the_accumulated_gradient_and_not_the_momentum():
    layer = pruned(layer_of([[9, 1, 0, 0]]))
    sgd = torch.optim.SGD(layer.parameters(), lr=0, momentum=0.9, nesterov=True, foreach=True)
    asp.decorate(sgd, asp.RigL(update={"steps": [1]}, drop_fraction=0.5))
    step(layer, sgd, [[0, 0, 100, 0]])
    sgd.zero_grad()
    for x in ([0.0, 0, 5, 2], [0.0, 0, -4, 1]):
        layer(torch.tensor(x)).sum().backward()
    sgd.step()
    assert mask(layer) == [[1, 0, 0, 1]]


def test_a_zero_gradient_moves_nothing():
    layer = pruned(nn.Linear(8, 8), sparsity=0.7)
    before = mask(layer)
    step(layer, still(layer, asp.RigL(update=None)), torch.zeros(8, 8))
    assert mask(layer) == before


@pytest.mark.parametrize(
    ("cls", "fresh"),
    [(torch.optim.Adam, {"exp_avg": 0, "exp_avg_sq": 0}), (torch.optim.Rprop, {"step_size": 0.01})],
)
def test_grown_weights_start_afresh(cls, fresh):
    model = pruned(mlp(), sparsity=0.8)
    optimizer = asp.decorate(cls(model.parameters(), lr=0.01), asp.RigL(update={"steps": [3]}))
    before = asp.get_masks(model)["0.weight"]
    train(model, optimizer, 4)
    after, weight = asp.get_masks(model)["0.weight"], model[0].weight
    assert (after & ~before).any() and not weight[after & ~before].any()
    for name, value in fresh.items():
        assert (optimizer.state[weight][name][after & ~before] == value).all()
        assert (optimizer.state[weight][name][after & before] != value).any()


@given(
    st.sampled_from([asp.RigL, asp.SET]),
    st.sampled_from([(2, 4), (1, 4), (4, 8), None]),
    st.sampled_from(list(asp.MaskAlgo)),
    st.sampled_from([(16, 16), (7, 18), (6, 8, 3)]),
    st.floats(0, 1),
)
def test_counts_and_patterns_are_kept(policy, pattern, algo, shape, fraction):
    layer = nn.Linear(shape[1], shape[0]) if len(shape) == 2 else nn.Conv1d(shape[1], *shape[::2])
    if pattern is None:
        asp.prune_model(layer, sparsity=0.8)
    else:
        asp.prune_model(layer, *pattern, algo, layers="weight")
    optimizer = still(layer, policy(update=None, drop_fraction=fraction))
    before, old = asp.get_masks(layer)["weight"], layer.weight.detach().clone()
    step(layer, optimizer, torch.randn(shape))
    after = asp.get_masks(layer)["weight"]
    assert after.sum() == before.sum()
    assert pattern is None or asp.check_sparsity(after, *pattern, algo)
    assert torch.equal(layer.weight, old * after)
    if algo is not asp.MASK_2D_GREEDY and shape == (16, 16):
        largest = old.abs().flatten().topk(int((1 - fraction) * int(before.sum()))).indices
        assert after.flatten()[largest].all()
        assert fraction < 0.9 or not torch.equal(after, before)


def test_set_draws_from_its_own_generator():
    def masks(seed):
        model = pruned(mlp(), sparsity=0.8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        before = torch.get_rng_state()
        train(model, asp.decorate(optimizer, asp.SET(update=None, seed=seed)), 2)
        assert torch.equal(torch.get_rng_state(), before)
        return asp.get_masks(model)["0.weight"]

    assert torch.equal(masks(0), masks(0)) and not torch.equal(masks(0), masks(1))


def test_gmp_by_hand():
    layer = layer_of([[1, -8, 3, 7], [2, -4, 5, 6]])
    asp.prepare(layer)
    optimizer = still(layer, asp.GMP(sparsity=[0.25, 0.75], update={"steps": [1, 2]}))
    seen = [step(layer, optimizer, torch.zeros(2, 4)) or mask(layer) for _ in range(3)]
    assert seen == [[[1] * 4] * 2, [[0, 1, 1, 1], [0, 1, 1, 1]], [[0, 1, 0, 1], [0, 0, 0, 0]]]


@pytest.mark.parametrize("algo", list(asp.MaskAlgo))
def test_gmp_ramps_to_the_prepared_pattern_and_never_regrows(algo):
    model = mlp()
    asp.prepare(model, algo=algo)
    assert rows(model)["0.weight"]["pattern"] == "dense"
    policy = asp.GMP(update={"freq": 2, "stop": 10})
    optimizer = asp.decorate(torch.optim.Adam(model.parameters(), lr=0.05), policy)
    previous = asp.get_masks(model)["0.weight"]
    for t in range(12):
        train(model, optimizer, range(t, t + 1))
        now = asp.get_masks(model)["0.weight"]
        assert not (now & ~previous).any()
        if algo is not asp.MASK_2D_GREEDY:
            assert (~now).sum() == round(256 * (1 - (1 - min(t // 2, 4) / 4) ** 3))
        previous = now
    assert asp.check_sparsity(model[0].weight, algo=algo)
    assert rows(model)["0.weight"]["pattern"] == "2:4"


@pytest.mark.parametrize("uses_closure", [False, True])
@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.AdamW])
def test_srste_equals_the_papers_dense_formulation(cls, uses_closure):
    layer, x = nn.Linear(16, 8, bias=False), torch.randn(32, 16)
    dense = nn.Parameter(layer.weight.detach().clone())
    asp.prepare(layer)
    optimizer = asp.decorate(cls(layer.parameters(), lr=0.05), asp.SRSTE(decay=0.1))
    reference, kept, seen = cls([dense], lr=0.05), torch.ones(8, 16, dtype=torch.bool), set()

    def closure():
        optimizer.zero_grad()
        (layer(x) - x[:, :8]).square().mean().backward()

    for _ in range(12):
        optimizer.step(closure) if uses_closure else (closure(), optimizer.step())
        sparse = (dense.detach() * kept).requires_grad_()
        (x @ sparse.T - x[:, :8]).square().mean().backward()
        dense.grad = sparse.grad + 0.1 * ~kept * dense.detach()
        reference.step()
        kept = asp.create_mask(dense)
        torch.testing.assert_close(layer.weight, dense * kept)
        seen.add(str(mask(layer)))
    assert len(seen) > 2


def test_srste_is_sparse_before_its_first_update_and_still_after_its_last():
    model = mlp()
    asp.prepare(model, 1, 4)
    policy = asp.SRSTE(update={"steps": [5]})
    optimizer, seen = asp.decorate(torch.optim.Adam(model.parameters(), lr=0.1), policy), []
    for t in range(9):
        train(model, optimizer, range(t, t + 1))
        assert asp.check_sparsity(model[0].weight, 1, 4)
        seen.append(asp.get_masks(model)["0.weight"])
    assert [t for t in range(1, 9) if not torch.equal(seen[t], seen[t - 1])] == [5]
