"""Recognising matmuls in calls, in torch-level graphs and in ATen-level graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from asp.graph import matmuls

MATRIX = torch.ones(4, 4)


def traced(function):
    """Return the nodes of `function(x, w)`: x, w, and the node that computes the result."""
    x, weight, *_, result, _ = fx.symbolic_trace(function).graph.nodes
    return x, weight, result


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "expected"),
    [
        ("linear", "xw", {}, ("x", "w", None, {})),
        ("linear", "", {"bias": "b", "weight": "w", "input": "x"}, ("x", "w", "b", {})),
        ("addmm", "bxw", {"alpha": 2}, ("x", "w", "b", {"alpha": 2})),
        ("__matmul__", "xw", {}, ("x", "w", None, {})),
        ("_grouped_mm", "xwo", {}, ("x", "w", None, {"offs": "o"})),
        ("conv2d", ("x", "w", "b", 2), {"groups": 3}, ("x", "w", "b", {"stride": 2, "groups": 3})),
    ],
)
def test_operands_are_found_by_position_or_by_name(name, args, kwargs, expected):
    assert matmuls.is_matmul(name)
    assert matmuls.matmul_operands(name, args, kwargs) == expected


def test_a_transposed_convolution_takes_its_groups_before_its_dilation():
    *_, options = matmuls.matmul_operands("conv_transpose2d", ("x", "w", None, 1, 0, 0, 3, 2), {})
    assert (options["groups"], options["dilation"]) == (3, 2)


def test_either_operand_of_a_matmul_can_be_the_weight():
    left, right, node = traced(lambda a, b: a @ b)
    readings = [(found.input, found.weight, found.input_dim) for found in matmuls.matmuls_of(node)]
    assert readings == [(left, right, -2), (right, left, -1)]


@pytest.mark.parametrize("level", ["torch", "aten"])
@pytest.mark.parametrize(
    ("function", "input_dims"),
    [
        (lambda x, w: F.linear(x, w), [1]),
        (lambda x, w: x @ w, [0]),
        (lambda x, w: w @ x, [1]),
        (lambda x, w: x.mm(w.t()), [1]),
        (lambda x, w: x @ w.clone().permute(1, 0).transpose(-1, -2), [0]),
        (lambda x, w: torch.addmm(x, x, w), [0]),
        (lambda x, w: F.linear(x, w) + x @ w, [1, 0]),
        (lambda x, w: F.embedding(x.long(), w), [None]),
        (lambda x, w: torch.addmm(w, x, x), []),
        (lambda x, w: F.linear(w, x), []),
        (lambda x, w: x @ (w * 2), []),
    ],
)
def test_a_weights_input_dimension_follows_casts_and_transposes(function, input_dims, level):
    if level == "torch":
        module = fx.symbolic_trace(function)
    else:
        module = make_fx(function, pre_dispatch=True)(MATRIX.clone(), MATRIX.clone())
    _, weight = module.graph.find_nodes(op="placeholder")
    assert list(matmuls.weight_uses(weight, MATRIX)) == input_dims


@pytest.mark.parametrize(
    ("function", "input_dims"),
    [
        (lambda x, w: F.conv1d(x, w), [1]),
        (lambda x, w: F.conv_transpose1d(x, w), [0]),
        (lambda x, w: torch.bmm(x, w), []),
    ],
)
def test_weights_with_three_dimensions(function, input_dims):
    _, weight, _ = traced(function)
    assert list(matmuls.weight_uses(weight, torch.ones(4, 4, 4))) == input_dims


def test_a_users_function_is_not_taken_for_torchs_function_of_the_same_name():
    def linear(x, weight):
        return x

    graph = fx.Graph()
    node = graph.call_function(linear, (graph.placeholder("x"), graph.placeholder("w")))
    assert matmuls.operation_name(node) == ""
    assert not list(matmuls.matmuls_of(node))


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (lambda x, w: x + w, []),
        (lambda x, w: x.add_(w), ["x"]),
        (lambda x, w: F.relu(w, True), ["w"]),
        (lambda x, w: torch.neg(x, out=w), ["w"]),
        (lambda x, w: torch.ops.aten.add_.Tensor(w, x), ["w"]),
    ],
)
def test_each_spelling_of_an_in_place_write(function, written):
    *_, node = traced(function)
    assert [argument.name for argument in matmuls.written_nodes(node)] == written
