"""Packing into int8, and back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asp
from asp.formats import table
from asp.formats.table import QUANTIZED


def quantize(weight, kept=None, *arguments, **options):
    format = table.smallest_format("int8", weight if kept is None else kept)
    return format.pack(weight, kept, *arguments, **options)


def test_the_layout_by_hand():
    weight = torch.zeros(1, 16)
    weight[0, [1, 3, 6, 12, 13]] = torch.tensor([254.0, -2, 0.1, 4, 6])
    ranges, codes, indices, shifts = QUANTIZED["2:4 int8"].pack(weight).tensors
    assert ranges.tolist() == [254] and shifts.numel() == 0
    assert codes[:2, 0].tolist() == [[127, -1, 0, 0], [0, 0, 2, 3]]
    # Lines 0 and 1 in the low bits: places (1, 3), (2, 2) and (1, 0), (0, 1).
    assert (indices[0, 0] & 15).tolist() == [1 | 1 << 2, 3 | 0 << 2, 2 | 0 << 2, 2 | 1 << 2]
    _, codes, indices, _ = QUANTIZED["8:16 int8"].pack(weight).tensors
    assert codes[:2, 0].tolist() == [[127, -1, 0, 2], [3, 0, 0, 0]]
    assert indices[0, 0].tolist() == [place | 13 << 4 for place in (1, 3, 6, 12)]


def test_the_four_of_sixteen_layout_by_hand():
    weight = torch.zeros(1, 32)
    weight[0, [1, 3, 6, 15, 16, 29]] = torch.tensor([254.0, -2, 0.1, 4, 6, -8])
    _, codes, indices, _ = QUANTIZED["4:16 int8"].pack(weight).tensors
    assert codes[:, 0].tolist() == [[127, -1, 0, 2], [3, -4, 0, 0]]
    assert indices[:, 0].tolist() == [[1 | 0 << 4, 3 | 13 << 4, 6 | 13 << 4, 15 | 13 << 4]]


@pytest.mark.parametrize("shape", [(768, 768), (384, 384), (2048, 576)])
def test_four_of_sixteen_takes_at_most_3_2_bits_a_weight(shape):
    weight = torch.randn(shape)
    weight *= asp.create_mask(weight, 4, 16)
    packed = quantize(weight, smoothing=torch.ones(shape[1]))
    assert 8 * sum(tensor.nbytes for tensor in packed.tensors) <= 3.2 * weight.numel()


@pytest.mark.parametrize("shape", [(200, 256), (200, 32, 3, 3)])
@pytest.mark.parametrize("pattern", [(1, 1), (2, 4), (4, 16)])
def test_rounding_errors_cancel_for_the_mean_input(shape, pattern):
    weight, means = torch.randn(shape), torch.rand(shape[1]) + 0.5
    kept = asp.create_mask(weight, *pattern).bool() if pattern != (1, 1) else weight.bool()
    weight, shifts, biases = weight * kept, torch.arange(shape[1]) % 2, []
    factors = (2.0**shifts).view(-1, *[1] * (len(shape) - 2))
    steps = (weight * factors).abs().flatten(1).amax(dim=1) / 127
    for moments in (None, (means, torch.ones(shape[1]))):
        errors = table.unpack(quantize(weight, kept, shifts, moments)) - weight
        assert ((errors * factors).abs().flatten(1).amax(dim=1) < steps).all()
        assert not errors[~kept].any()
        biases.append((errors.movedim(1, -1) @ means).reshape(len(weight), -1).sum(dim=1).norm())
    assert biases[1] < biases[0] / 3


@pytest.mark.parametrize("mean", [0, 1, 1e30, torch.inf])
@pytest.mark.parametrize("variance", [0, 1, torch.inf, torch.nan])
def test_any_moments_leave_a_weight_that_needs_no_rounding_as_it_is(mean, variance):
    weight = torch.randint(-127, 128, (20, 64)).float()
    weight[:, 0] = 127
    moments = torch.rand(64).double() * mean, torch.rand(64).double() * variance
    assert torch.equal(table.unpack(quantize(weight, moments=moments)), weight)


@given(
    st.sampled_from([(2, 4), (1, 4), (1, 2), (4, 8), (3, 8), (8, 16), (4, 16), (2, 8), (3, 4)]),
    st.sampled_from([(1, 16), (33, 48), (5, 32, 3, 2)]),
    st.floats(0, 1),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_weight_comes_back_within_half_a_step_and_with_its_mask(pattern, shape, share, dtype):
    weight = (torch.randn(shape) ** 5).to(dtype)  # many round to zero
    kept = asp.create_mask(torch.rand(shape), *pattern).bool() & (torch.rand(shape) < share)
    packed = quantize(weight := weight * kept, kept)
    table.check(packed)
    ranges = weight.abs().flatten(1).amax(dim=1).float()
    errors = (table.unpack(packed).float() - weight).abs().flatten(1).amax(dim=1)
    assert (errors <= ranges * (0.5 / 127 + torch.finfo(dtype).eps)).all()
    if pattern != (3, 4):
        assert torch.equal(QUANTIZED[packed.format].kept(packed), kept)


@pytest.mark.parametrize(
    ("pattern", "format"),
    [
        ((1, 4), "4:16"),
        ((2, 8), "4:16"),
        ((4, 16), "4:16"),
        ((5, 16), "8:16"),
        ((2, 4), "2:4"),
        ((4, 8), "8:16"),
        ((8, 16), "8:16"),
        ((16, 32), "dense"),
    ],
)
def test_the_narrowest_format_that_fits_is_chosen(pattern, format):
    weight = torch.randn(600, 512)  # several chunks, of which only the last has the pattern
    weight[:-20] *= asp.create_mask(weight[:-20], 1, 4)
    weight[-20:] *= asp.create_mask(weight[-20:], *pattern)
    packed = quantize(weight)
    assert packed.format == f"{format} int8"
    torch.testing.assert_close(table.unpack(packed), weight, atol=0.03, rtol=0)
