"""The int8 and int4 kernels of every instruction set, against integer arithmetic.

Quantization leaves `integer_weight` as it is, and so too integer activations if each group of 128
spans a range of 254. So these tests can require exact results.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import asp
from asp.backends.matmul import ACTIVATIONS
from asp.formats import panels
from asp.formats.int4 import LEVELS
from asp.formats.table import QUANTIZED

pytestmark = pytest.mark.usefixtures("instruction_set")
formats = pytest.mark.parametrize("format", QUANTIZED.values(), ids=lambda format: format.name)
SCALE_GROUP = 128


def integer_weight(format, *shape):
    if format.bits == 4:
        return int4_weight(format, shape)
    weight = torch.randint(-126, 127, shape).float()
    weight[:, 0] = 127 * (2 * torch.randint(2, weight[:, 0].shape) - 1)
    return pruned_for(format, weight)


def pruned_for(format, weight):
    pattern = format.pattern
    return weight if pattern is None else weight * asp.create_mask(weight, pattern.n, pattern.m)


def int4_weight(format, shape):
    """Every group has the level 16, and every row has the group scale 127."""
    outputs, inputs = panels.matrix_shape(shape)
    levels = torch.tensor(LEVELS).float()[torch.randint(1, 15, (outputs, inputs))]
    group = 32 if format.is_sparse else 16
    levels[:, ::group] = 16
    # The products have at most 8 significant bits, so that bfloat16 holds them.
    levels[:, 1:group] = levels[:, 1:group].sign().clamp(max=0) * 3 + 1
    scales = torch.randint(-19, 20, (outputs, inputs))
    scales[:, 0] = 127 * (2 * torch.randint(2, (outputs,)) - 1)
    matrix = levels * scales.repeat_interleave(group, dim=1)[:, :inputs]
    return pruned_for(format, panels.weight_of(matrix, shape))


def integer_input(tokens, inputs):
    x = torch.randint(-127, 128, (tokens, inputs)).float()
    x[:, ::SCALE_GROUP], x[:, 1::SCALE_GROUP] = -127, 127
    return x


def linear(format, x, weight, bias=None, activation="none", **options):
    return format.linear(
        x, *format.pack(weight, **options).tensors, bias, *weight.shape, activation
    )


def exact(x, weight):
    return (x.long() @ weight.long().T).float()


@formats
@settings(max_examples=30)
@given(st.integers(0, 210), st.integers(1, 100), st.integers(1, 300), st.sampled_from([1, 2, 5]))
def test_ragged_shapes_are_exact(format, tokens, outputs, inputs, threads):
    x, weight = integer_input(tokens, inputs), integer_weight(format, outputs, inputs)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(linear(format, x, weight), exact(x, weight))
    finally:
        torch.set_num_threads(previous)


@formats
def test_every_small_count_of_tokens_is_exact(format):
    x, weight = integer_input(30, 272), integer_weight(format, 50, 272)
    for tokens in range(1, 31):
        assert torch.equal(linear(format, x[:tokens], weight), exact(x[:tokens], weight))


@formats
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("x_sign", "weight_sign"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_extreme_values_do_not_saturate(format, tokens, x_sign, weight_sign):
    x, weight = torch.full((tokens, 1024), 127.0 * x_sign), integer_weight(format, 20, 1024)
    weight = weight.bool() * 127.0 * weight_sign
    assert torch.equal(linear(format, x, weight), exact(x, weight))


@formats
def test_inputs_off_centre_are_exact(format):
    x, weight = (
        integer_input(255, 200) + torch.arange(-127, 128)[:, None],
        integer_weight(format, 20, 200),
    )
    assert torch.equal(linear(format, x, weight), exact(x, weight))


@formats
def test_extremes_that_fall_between_two_levels_do_not_wrap_around(format):
    offsets = torch.arange(-126.5, 127)[:, None] + torch.tensor(
        [-0.011, -0.01, -1e-5, 0, 1e-5, 0.01]
    )
    x, weight = torch.zeros(offsets.numel(), 16), torch.eye(16)[:2]
    x[:, :2] = offsets.view(-1, 1) + torch.tensor([-127, 127])
    torch.testing.assert_close(linear(format, x, weight), x[:, :2], atol=0.52, rtol=0)


@formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_rounded_once(format, dtype):
    x, weight = integer_input(19, 150), integer_weight(format, 21, 150)
    y = linear(format, (x / 64).to(dtype), (weight / 64).to(dtype))
    assert torch.equal(y, (exact(x, weight) / 4096).to(dtype))


@formats
def test_an_outlier_costs_only_its_own_group_precision(format):
    x, weight = integer_input(9, 2 * SCALE_GROUP), integer_weight(format, 16, 2 * SCALE_GROUP)
    x[:, :SCALE_GROUP] *= 2.0**20
    weight[:, :SCALE_GROUP], weight[:, SCALE_GROUP:] = 0, weight[:, :SCALE_GROUP].clone()
    assert torch.equal(linear(format, x, weight), exact(x, weight))


@formats
def test_smoothing_moves_magnitude_from_the_inputs_to_the_weights(format):
    x, weight, shifts = (
        integer_input(9, 70),
        integer_weight(format, 20, 70),
        torch.randint(8, (70,)),
    )
    y = linear(format, x * 2.0**shifts, weight / 2.0**shifts, smoothing=shifts)
    assert torch.equal(y, exact(x, weight))


@formats
def test_a_token_does_not_depend_on_its_batch(format):
    x, weight = (
        torch.randn(107, 300) * torch.rand(107, 1).mul(9).exp(),
        integer_weight(format, 40, 300),
    )
    alone = torch.stack([linear(format, token, weight, activation="gelu") for token in x])
    assert torch.equal(linear(format, x, weight, activation="gelu"), alone)


@formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_nan_or_inf_spoils_its_own_token_alone(format, activation, bad):
    x, weight = integer_input(12, 200), integer_weight(format, 20, 200)
    expected = linear(format, x, weight, activation=activation)
    x[3, 5] = x[10, 199] = bad
    y, others = linear(format, x, weight, activation=activation), [0, 1, 2, *range(4, 10), 11]
    assert y[[3, 10]].isnan().all() and torch.equal(y[others], expected[others])


@formats
def test_zeros_give_zeros_and_extreme_sizes_keep_their_precision(format):
    x, weight = integer_input(4, 200), integer_weight(format, 20, 200)
    x[1], weight[7] = 0, 0
    for size in (1.0, 2.0**-100, 2.0**100):
        assert torch.equal(linear(format, x * size, weight), exact(x, weight) * size)
    assert linear(format, x * 2.0**-145, weight).abs().max() < 1e-30


@formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_residual_and_activation(format, activation):
    x, weight = integer_input(11, 90), integer_weight(format, 37, 90)
    bias, residual, tensors = torch.randn(37), torch.randn(37, 11).T, format.pack(weight).tensors
    y = format.fused_linears["add"](x / 2**14, *tensors, residual, bias, 37, 90, activation)
    expected = ACTIVATIONS[activation](exact(x, weight) / 2**14 + bias + residual)
    torch.testing.assert_close(y, expected)


@formats
@pytest.mark.parametrize("tokens", [1, 30, 200])
@pytest.mark.parametrize("shifted", [(), (1,), (0, 1, 2)])
def test_joined_linears_equal_separate_ones(format, tokens, shifted):
    x, shifts, arguments = torch.randn(tokens, 200), torch.randint(4, (200,)), []
    for index, (outputs, activation) in enumerate([(70, "silu"), (9, "none"), (48, "relu")]):
        weight = integer_weight(format, outputs, 200)
        tensors = format.pack(weight, smoothing=shifts if index in shifted else None).tensors
        arguments.append(
            (*tensors, torch.randn(outputs) if index else None, outputs, 200, activation)
        )
    for op, count in ((format.fused_linears["pair"], 2), (format.fused_linears["triple"], 3)):
        results = op(x, *(arg for linear_args in arguments[:count] for arg in linear_args))
        for y, linear_args in zip(results, arguments[:count], strict=True):
            assert torch.equal(y, format.linear(x, *linear_args))


@formats
@settings(max_examples=40)
@given(
    st.sampled_from([1, 6, 16, 48, 32, 64, 96, 160, 256]),
    st.tuples(*[st.integers(1, 3)] * 6),
    st.tuples(*[st.integers(0, 2)] * 2),
    st.booleans(),
    st.booleans(),
)
def test_convolutions_are_exact(format, channels, sizes, padding, is_last, gives_last):
    kernel, stride, dilation = sizes[:2], sizes[2:4], sizes[4:]
    if format.pattern is not None and format.pattern.m > 4:
        channels = max(channels, format.pattern.m)  # So that no group spans two kernel positions.
    weight = integer_weight(format, 19, channels, *kernel)
    x = torch.randint(255, (2, channels, 8, 9)).float()
    x[:, ::4] = 254
    x = x.contiguous(memory_format=torch.channels_last) if is_last else x
    expected = F.conv2d(x.double(), weight.double(), None, stride, padding, dilation).float()
    residual, scale, bias = expected.flip(0), torch.full((19,), 2.0), torch.arange(19.0)
    steps = (weight.shape, stride, padding, dilation, gives_last, "relu")
    y = format.convolution(x, *format.pack(weight).tensors, scale, bias, residual, *steps)
    assert torch.equal(y, (2 * expected + bias[:, None, None] + residual).relu())
    assert y.is_contiguous(memory_format=torch.channels_last) or not gives_last


def convolve(format, x, weight, residual=None, smoothing=None, op=None, is_last=True):
    """A 3x3 convolution that keeps the image's size."""
    op = op or format.convolution
    tensors, steps = format.pack(weight, smoothing=smoothing).tensors, ([1, 1], [1, 1], [1, 1])
    return op(x, *tensors, None, None, residual, weight.shape, *steps, is_last, "none")


def integer_image(batch, channels, height, width):
    pixels = integer_input(batch * height * width, channels)
    return pixels.view(batch, height, width, channels).permute(0, 3, 1, 2)


@formats
@pytest.mark.parametrize("channels", [64, 256])
def test_each_pixel_has_its_own_scale(format, channels):
    weight, shifts = integer_weight(format, 20, channels, 3, 3), torch.randint(4, (channels, 1, 1))
    x = integer_image(3, channels, 21, 19) * 2.0 ** torch.randint(3, (3, 1, 21, 19))
    x, weight = x * 2.0**shifts, weight / 2.0**shifts
    expected = F.conv2d(x.double(), weight.double(), padding=1).float()
    assert torch.equal(convolve(format, x, weight, smoothing=shifts.flatten()), expected)


@formats
@pytest.mark.parametrize("channels", [16, 64])
def test_a_nan_pixel_spoils_only_the_outputs_that_see_it(format, channels):
    x, weight = torch.randn(2, channels, 6, 7), integer_weight(format, 20, channels, 3, 3)
    expected = torch.cat([convolve(format, image[None], weight) for image in x])
    x[1, 3, 0, 4], expected[1, :, :2, 3:6] = torch.nan, torch.nan
    y = convolve(format, x, weight)
    torch.testing.assert_close(y, expected, atol=0, rtol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("is_last", [False, True])
def test_a_convolution_can_overwrite_its_residual_but_not_its_input(format, is_last):
    x, weight = integer_image(2, 32, 20, 21), integer_weight(format, 32, 32, 3, 3)
    residual = x.flip(0) if is_last else x.contiguous()
    expected, op = convolve(format, x, weight, residual), format.convolution_in_place
    convolve(format, x, weight, residual, op=op, is_last=is_last)
    assert torch.equal(residual, expected)
    with pytest.raises(ValueError, match="shares memory with an input"):
        convolve(format, x, weight, x, op=op)
    with pytest.raises(ValueError, match="expected an `out` of float32"):
        convolve(format, x, weight, residual[:1], op=op, is_last=is_last)


@formats
def test_any_indices_stay_inside_the_input(format):
    """An index has too few bits to point outside its group, so the kernels need not check it."""
    x, packed = integer_input(11, 64), format.pack(integer_weight(format, 20, 64))
    # The values of a repeated index must sum within int8.
    packed.tensors[1].random_(*((-15, 16) if format.bits == 8 else (0, 256)))
    for tensor in packed.tensors[2:-1]:  # These are the indices, and any group scales.
        tensor.view(torch.uint8).random_(0, 256)
    y = format.linear(x, *packed.tensors, None, 20, 64, "none")
    assert torch.equal(y, exact(x, format.unpack(packed)))
