import gc

import pytest
import torch
import torch.nn.functional as F

import asp
from asp.kernels import records
from asp.kernels.choice import FORCED

ops = torch.ops.asp
GEOMETRY = ([2, 1], [1, 0], [1, 1], False)


def sparse(*shape):
    weight = torch.randn(shape)
    return weight * asp.create_mask(weight)


@pytest.mark.parametrize("shape", [(10,), (3, 10), (2, 20, 10), (0, 10)])
def test_opcheck_linear(shape):
    operands = (torch.randn(shape), sparse(6, 10), torch.randn(6))
    torch.library.opcheck(ops.fused_linear.default, (*operands, "gelu", FORCED))
    torch.library.opcheck(
        ops.linear.default, (*[each.requires_grad_() for each in operands], FORCED, None, False)
    )


def test_opcheck_convolution():
    x, weight, bias = torch.randn(2, 8, 6, 5), sparse(4, 8, 3, 3), torch.randn(4)
    torch.library.opcheck(
        ops.fused_convolution.default, (x, weight, bias, bias, None, *GEOMETRY, "relu", FORCED)
    )
    operands = [each.requires_grad_() for each in (x, weight, bias)]
    torch.library.opcheck(ops.convolution.default, (*operands, *GEOMETRY, FORCED, None, False))


def test_a_dense_weight_gets_the_dense_product():
    x, weight = torch.randn(3, 8), torch.randn(4, 8)
    assert torch.equal(
        ops.fused_linear(x, weight, None, "relu", FORCED), F.linear(x, weight).relu()
    )
    assert records.last_run(weight).kernel == "dense"
    x, weight, bias = torch.randn(2, 8, 6, 5), torch.randn(4, 8, 3, 3), torch.randn(4)
    y = F.conv2d(x, weight, None, *GEOMETRY[:3])
    fused = ops.fused_convolution(x, weight, bias, bias, y, *GEOMETRY, "relu", FORCED)
    torch.testing.assert_close(fused, (y * bias[:, None, None] + bias[:, None, None] + y).relu())


@pytest.mark.parametrize(
    ("x", "bias", "activation", "message"),
    [
        (torch.ones(3, 9), None, "none", r"\[3, 9\] does not fit"),
        (torch.ones(()), None, "none", "does not fit"),
        (torch.ones(3, 8).double(), None, "none", "float64"),
        (torch.ones(3, 8).long(), None, "none", "int64"),
        (torch.ones(3, 8), torch.ones(5), "none", r"bias of shape \[4\]"),
        (torch.ones(3, 8), None, "tanh", "'tanh'"),
    ],
)
def test_a_bad_linear_raises_in_python(x, bias, activation, message):
    with pytest.raises(ValueError, match=message):
        ops.fused_linear(x, sparse(4, 8), bias, activation, FORCED)


@pytest.mark.parametrize(
    ("shape", "residual", "stride", "message"),
    [
        ((1, 7, 5, 5), None, [1, 1], "does not fit"),
        ((1, 8, 2, 5), None, [1, 1], "does not fit"),
        ((8, 5, 5), None, [1, 1], "does not fit"),
        ((1, 8, 5, 5), torch.ones(1, 4, 3, 2), [1, 1], "residual"),
        ((1, 8, 5, 5), None, [0, 1], "stride"),
    ],
)
def test_a_bad_convolution_raises_in_python(shape, residual, stride, message):
    operands = (torch.ones(shape), sparse(4, 8, 3, 3), None, None, residual)
    with pytest.raises(ValueError, match=message):
        ops.fused_convolution(*operands, stride, [0, 0], [1, 1], False, "none", FORCED)


def test_a_packed_copy_goes_with_its_weight():
    gc.collect()
    weight, before = sparse(4, 8), len(records._records)
    ops.fused_linear(torch.ones(8), weight, None, "none", FORCED)
    assert len(records._records) == before + 1
    del weight
    assert len(records._records) == before
