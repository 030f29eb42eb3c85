"""Packing into int8, and back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asp
from asp.formats import table
from asp.formats.table import QUANTIZED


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


@given(
    st.sampled_from([(2, 4), (1, 4), (1, 2), (4, 8), (3, 8), (8, 16), (3, 4)]),
    st.sampled_from([(1, 16), (33, 48), (5, 32, 3, 2)]),
    st.floats(0, 1),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_weight_comes_back_within_half_a_step_and_with_its_mask(pattern, shape, share, dtype):
    weight = (torch.randn(shape) ** 5).to(dtype)  # many round to zero
    kept = asp.create_mask(torch.rand(shape), *pattern).bool() & (torch.rand(shape) < share)
    packed = table.quantize(weight := weight * kept, "int8", kept)
    table.check(packed)
    ranges = weight.abs().flatten(1).amax(dim=1).float()
    errors = (table.unpack(packed).float() - weight).abs().flatten(1).amax(dim=1)
    assert (errors <= ranges * (0.5 / 127 + torch.finfo(dtype).eps)).all()
    if pattern != (3, 4):
        assert torch.equal(QUANTIZED[packed.format].kept(packed), kept)


@pytest.mark.parametrize(
    ("pattern", "format"),
    [((1, 4), "2:4"), ((2, 4), "2:4"), ((4, 8), "8:16"), ((8, 16), "8:16"), ((16, 32), "dense")],
)
def test_the_narrowest_format_that_fits_is_chosen(pattern, format):
    weight = torch.randn(600, 512)  # several chunks, of which only the last has the pattern
    weight[:-20] *= asp.create_mask(weight[:-20], 1, 4)
    weight[-20:] *= asp.create_mask(weight[-20:], *pattern)
    packed = table.quantize(weight, "int8")
    assert packed.format == f"{format} int8"
    torch.testing.assert_close(table.unpack(packed), weight, atol=0.03, rtol=0)
