"""asp's layer norm kernel on every instruction set, against torch's in float64."""

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.usefixtures("instruction_set")


def layer_norm(x, weight=None, bias=None, **out):
    return torch.ops.asp.layer_norm(x, weight, bias, 1e-5, **out)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (1,), (5, 7), (2, 3, 100), (90, 768), (2, 9001)])
@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_equals_torchs(shape, has_weight, has_bias):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    operands = [torch.randn(shape[-1]) if has else None for has in (has_weight, has_bias)]
    doubles = [None if operand is None else operand.double() for operand in operands]
    expected = F.layer_norm(x.double(), shape[-1:], *doubles).float()
    torch.testing.assert_close(layer_norm(x, *operands), expected)


def test_a_large_mean_does_not_spoil_the_variance():
    x = torch.randn(4, 4096) + 1000
    expected = F.layer_norm(x.double(), [4096]).float()
    torch.testing.assert_close(layer_norm(x), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_or_inf_spoils_its_own_row_alone(bad):
    x = torch.randn(3, 70)
    expected = torch.stack([layer_norm(row) for row in x])
    x[1, 69], expected[1] = bad, torch.nan
    torch.testing.assert_close(layer_norm(x), expected, atol=0, rtol=0, equal_nan=True)


def test_bad_operands_are_refused():
    x = torch.randn(3, 8)
    for arguments, out, message in [
        ((x.double(),), {}, "expected a float32 input"),
        ((x[0, 0],), {}, "with a last dimension"),
        ((x, x[0, :7]), {}, "expected a weight of shape"),
        ((x, None, x), {}, "expected a bias of shape"),
        ((x,), {"out": x}, "shares memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer_norm(*arguments, **out)
