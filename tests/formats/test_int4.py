"""Packing into int4, and back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asp
from asp.checkpoint.zero_counts import recognize_pattern
from asp.formats import table
from asp.formats.int4 import LEVELS
from asp.formats.table import QUANTIZED
from asp.masks.checks import infer_clear_pattern

DENSE, TWO_FOUR = QUANTIZED["dense int4"], QUANTIZED["2:4 int4"]


def test_the_layouts_by_hand():
    weight = torch.zeros(1, 32)
    weight[0, [0, 1, 6, 9]] = torch.tensor([-16.0, 13, 1, -4]) * 127
    scales, codes, indices, group_scales, shifts = TWO_FOUR.pack(weight).tensors
    assert scales.tolist() == [16 * 127] and shifts.numel() == 0
    assert group_scales[:, 0].tolist() == [127]
    # Line 0 is in the low nibbles, and line 1 in the high ones. Code 7 stands for zero.
    assert codes[0, 0].tolist() == [0 | 5 << 4, 14 | 7 << 4, 8 | 7 << 4, 7 | 7 << 4]
    assert (indices[0, 0] & 3).tolist() == [0, 1, 2, 2]
    weight[0, [16, 20]] = torch.tensor([-16.0, 11]) * -5
    _, codes, group_scales, _ = DENSE.pack(weight).tensors
    assert group_scales[:, 0].tolist() == [127, -5]
    assert codes[:, 0, 0].tolist() == [0 | 7 << 4, 7 | 7 << 4, 0 | 13 << 4, 7 | 7 << 4]


@pytest.mark.parametrize(
    ("pattern", "name", "bits"),
    [
        ((2, 4), "2:4 int4", 3.25),
        ((4, 16), "4:16 int8", 3),
        ((1, 4), "4:16 int8", 3),
        ((8, 16), "dense int4", 4.5),
        ((3, 4), "dense int4", 4.5),
    ],
)
def test_the_smallest_format_is_chosen(pattern, name, bits):
    format = table.smallest_format("int4", asp.create_mask(torch.rand(40, 64), *pattern))
    assert (format.name, format.bits_per_weight) == (name, bits)


@given(
    st.sampled_from([(1, 16), (33, 76), (5, 12, 3, 2)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_weight_comes_back_close_and_with_its_zeros(shape, is_two_four, is_smoothed, dtype):
    weight = (torch.randn(shape) * torch.rand(shape[0], *[1] * (len(shape) - 1))).to(dtype)
    kept = asp.create_mask(weight).bool() if is_two_four else torch.rand(shape) < 0.8
    format, weight = TWO_FOUR if is_two_four else DENSE, weight * kept
    packed = format.pack(weight, kept, torch.arange(shape[1]) % 2 if is_smoothed else None)
    table.check(packed)
    found = table.unpack(packed)
    assert found.dtype is dtype and (found - weight).float().norm() < 0.15 * weight.float().norm()
    assert not found[~kept].any() and not found[~kept].signbit().any()
    assert not is_two_four or torch.equal(format.kept(packed), kept)


def test_the_levels_beat_evenly_spaced_ones():
    groups = torch.randn(4096, 16)
    steps = groups.gather(1, groups.abs().argmax(dim=1, keepdim=True)) / -8
    even = (groups / steps).round().clamp(-8, 7) * steps
    ours = DENSE.unpack(DENSE.pack(groups.view(64, -1))).view_as(groups)
    assert (ours - groups).square().sum() < 0.85 * (even - groups).square().sum()
    assert len(set(LEVELS)) == 16


@pytest.mark.parametrize("format", [DENSE, TWO_FOUR], ids=["dense", "2:4"])
@pytest.mark.parametrize("is_smoothed", [False, True])
def test_errors_cancel_for_correlated_inputs(format, is_smoothed):
    x = torch.randn(2000, 10) @ torch.randn(10, 136) + 0.3 * torch.randn(2000, 136)
    weight, smoothing = torch.randn(40, 136), torch.arange(136) % 3 if is_smoothed else None
    weight *= asp.create_mask(weight) if format.is_sparse else 1
    plain, fitted = (
        (x @ (format.unpack(format.pack(weight, None, smoothing, hessian=h)) - weight).T).norm()
        for h in (None, x.T @ x)
    )
    assert fitted < 0.6 * plain


@pytest.mark.parametrize("shape", [(64, 256), (64, 200), (32, 24, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zeros_from_rounding_are_not_taken_for_pruning(shape, dtype):
    weight = (torch.randn(shape) * torch.rand(shape).sqrt()).to(dtype)
    rounded = DENSE.unpack(DENSE.pack(weight, smoothing=torch.arange(shape[1]) % 2))
    assert asp.calculate_density(rounded) < 0.9 and infer_clear_pattern(rounded, 1) is None
    assert recognize_pattern(rounded, int(rounded.count_nonzero())) is None
    assert infer_clear_pattern(weight * rounded.bool(), 1) is not None
    pruned = weight * (torch.rand(shape) < 0.7)
    assert infer_clear_pattern(DENSE.unpack(DENSE.pack(pruned)), 1) is not None
