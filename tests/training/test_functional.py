import pytest
import torch
import torch.nn.functional as F
from support import Recorder

import asp
from asp.training import GRADIENT_TYPE, Backend
from asp.training import semi_structured_sparsify as sparsify
from asp.training import semi_structured_sparsify_like as sparsify_like

TILE = torch.tensor([[9.0, -8, 1, 2], [-7, 6, 2, 1], [1, 2, -5, 4], [2, 1, 3, -9]])


def test_the_default_keeps_magnitude_and_the_signed_algo_keeps_values():
    corners = torch.block_diag(torch.ones(2, 2), torch.ones(2, 2))
    for options in ({}, {"algo": "largest_abs_values_greedy", "backend": Backend.CUSPARSELT}):
        assert torch.equal(sparsify(TILE, **options), TILE * corners)
    assert sparsify(TILE, "largest_values_greedy", "cutlass").tolist() == [
        [9, 0, 0, 2],
        [0, 6, 2, 0],
        [0, 2, 0, 4],
        [2, 0, 3, 0],
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7,), (6, 10), (3, 5, 9), (0, 4), (4, 0)])
def test_any_shape_with_the_gradient_straight_through(shape, dtype):
    x = torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape)))).requires_grad_()
    y, grad = sparsify(x), torch.randn(shape, dtype=dtype)
    matrix = torch.atleast_2d(x).flatten(0, -2)
    assert torch.equal(y, x * asp.create_mask(matrix, algo=asp.MASK_2D_BEST).reshape(shape))
    assert torch.equal(torch.autograd.grad(y, x, grad)[0], grad)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("gradient", GRADIENT_TYPE)
def test_sparsify_like(gradient, compiles):
    def run(x, other):
        return sparsify_like(x, pattern=sparsify(other), gradient=gradient)

    x, other, grad = torch.randn(3, 6, 12).unbind()
    kept = sparsify(other) != 0
    run = asp.compile(run, backend="aot_eager", fullgraph=True) if compiles else run
    y = run(x.requires_grad_(), other)
    y.backward(grad)
    assert torch.equal(y, x * kept)
    assert torch.equal(x.grad, grad if gradient is GRADIENT_TYPE.STE else grad * kept)


def gated(x, w):
    gate = sparsify(x)
    return F.linear(F.silu(gate) * sparsify_like(x.cos(), gate), w)


@pytest.mark.parametrize(
    ("function", "is_sparse"),
    [
        (lambda x, w: F.linear(x, sparsify(w), w[:, 0]), True),
        (lambda x, w: F.linear(sparsify(x), w, w[:, 0]), True),
        (lambda x, w: F.linear(sparsify(x), sparsify(w)), True),
        (lambda x, w: x @ sparsify(w).T, True),
        (lambda x, w: torch.addmm(w[:, 0], sparsify(x).flatten(0, 1), w.T, alpha=2), True),
        (lambda x, w: F.linear(F.gelu(sparsify(x)) * 2, w), True),
        (gated, True),
        (lambda x, w: F.linear(sparsify(x).add_(1), w), False),
        (lambda x, w: F.linear(sparsify(x).exp(), w), False),
    ],
)
def test_a_linear_that_consumes_a_result_runs_sparse(function, is_sparse):
    x, w = torch.randn(3, 7, 20, requires_grad=True), torch.randn(10, 20, requires_grad=True)
    recorder = Recorder()
    actual = asp.compile(function, kernels="sparse", backend=recorder, fullgraph=True)(x, w)
    expected, grad = function(x, w), torch.randn_like(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, w), grad) for y in (actual, expected)))
    assert ("asp.sparsifying_linear.default" in recorder.asp_ops()) == is_sparse


def test_a_result_from_outside_the_graph_runs_sparse_and_a_dense_successor_is_right():
    x, w, recorder = torch.randn(5, 16), torch.randn(8, 16, requires_grad=True), Recorder()
    compiled = asp.compile(lambda x, w: F.linear(x, w), kernels="sparse", backend=recorder)
    for weight in (sparsify(w), w * 1):
        torch.testing.assert_close(compiled(x, weight.detach().requires_grad_()), x @ weight.T)
    assert recorder.asp_ops() == ["asp.sparsifying_linear.default"]


def test_through_inductor_under_autocast():
    x, w = torch.randn(33, 20, requires_grad=True), torch.randn(10, 20, requires_grad=True)
    with torch.autocast("cpu"):
        ys = asp.compile(gated, kernels="sparse", fullgraph=True)(x, w), gated(x, w)
    torch.testing.assert_close(*ys, atol=0.05, rtol=0.02)
    gradients = (torch.autograd.grad(y.sum(), (x, w)) for y in ys)
    torch.testing.assert_close(*gradients, atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparsify(TILE.long()), "int64"),
        (lambda: sparsify([1.0]), "list"),
        (lambda: sparsify(TILE.sum()), "scalar"),
        (lambda: sparsify(TILE, algo="best"), "'best'"),
        (lambda: sparsify(TILE, backend="triton"), "'triton'"),
        (lambda: sparsify_like(TILE, TILE), "not 2:4"),
        (lambda: sparsify_like(TILE, sparsify(TILE)[:2]), r"\[2, 4\]"),
        (lambda: sparsify_like(TILE, sparsify(TILE), "ste"), "GRADIENT_TYPE"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
