"""The int8 kernels of every instruction set, against integer arithmetic.

Whole numbers are not rounded where each row's largest magnitude is 127, and each group of inputs
spans 254.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import asp
from asp.backends.matmul import ACTIVATIONS
from asp.formats.table import QUANTIZED

pytestmark = pytest.mark.usefixtures("instruction_set")
PATTERNS = {"2:4 int8": (2, 4), "8:16 int8": (8, 16), "dense int8": None}
formats = pytest.mark.parametrize("format", QUANTIZED.values(), ids=QUANTIZED)
SCALE_GROUP = 128


def whole_weight(format, *shape):
    weight = torch.randint(-126, 127, shape).float()
    weight[:, 0] = 127 * (2 * torch.randint(2, weight[:, 0].shape) - 1)
    pattern = PATTERNS[format.name]
    return weight if pattern is None else weight * asp.create_mask(weight, *pattern)


def whole_input(tokens, inputs):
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
    x, weight = whole_input(tokens, inputs), whole_weight(format, outputs, inputs)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(linear(format, x, weight), exact(x, weight))
    finally:
        torch.set_num_threads(previous)


@formats
def test_every_small_count_of_tokens_is_exact(format):
    x, weight = whole_input(30, 272), whole_weight(format, 50, 272)
    for tokens in range(1, 31):
        assert torch.equal(linear(format, x[:tokens], weight), exact(x[:tokens], weight))


@formats
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("of_x", "of_weight"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_extreme_values_do_not_saturate(format, tokens, of_x, of_weight):
    x, weight = torch.full((tokens, 1024), 127.0 * of_x), whole_weight(format, 20, 1024)
    weight = weight.bool() * 127.0 * of_weight
    assert torch.equal(linear(format, x, weight), exact(x, weight))


@formats
def test_inputs_off_centre_are_exact(format):
    x, weight = (
        whole_input(255, 200) + torch.arange(-127, 128)[:, None],
        whole_weight(format, 20, 200),
    )
    assert torch.equal(linear(format, x, weight), exact(x, weight))


@formats
def test_ends_that_fall_between_two_levels_do_not_wrap_around(format):
    offsets = torch.arange(-126.5, 127)[:, None] + torch.tensor(
        [-0.011, -0.01, -1e-5, 0, 1e-5, 0.01]
    )
    x, weight = torch.zeros(offsets.numel(), 16), torch.eye(16)[:2]
    x[:, :2] = offsets.view(-1, 1) + torch.tensor([-127, 127])
    torch.testing.assert_close(linear(format, x, weight), x[:, :2], atol=0.52, rtol=0)


@formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_rounded_once(format, dtype):
    x, weight = whole_input(19, 150), whole_weight(format, 21, 150)
    y = linear(format, (x / 64).to(dtype), (weight / 64).to(dtype))
    assert torch.equal(y, (exact(x, weight) / 4096).to(dtype))


@formats
def test_an_outlier_costs_only_its_own_group_precision(format):
    x, weight = whole_input(9, 2 * SCALE_GROUP), whole_weight(format, 16, 2 * SCALE_GROUP)
    x[:, :SCALE_GROUP] *= 2.0**20
    weight[:, :SCALE_GROUP], weight[:, SCALE_GROUP:] = 0, weight[:, :SCALE_GROUP].clone()
    assert torch.equal(linear(format, x, weight), exact(x, weight))


@formats
def test_shifts_move_size_from_the_inputs_to_the_weights(format):
    x, weight, shifts = whole_input(9, 70), whole_weight(format, 20, 70), torch.randint(8, (70,))
    y = linear(format, x * 2.0**shifts, weight / 2.0**shifts, smoothing=shifts)
    assert torch.equal(y, exact(x, weight))


@formats
def test_a_token_does_not_depend_on_its_batch(format):
    x, weight = (
        torch.randn(107, 300) * torch.rand(107, 1).mul(9).exp(),
        whole_weight(format, 40, 300),
    )
    alone = torch.stack([linear(format, token, weight, activation="gelu") for token in x])
    assert torch.equal(linear(format, x, weight, activation="gelu"), alone)


@formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_nan_or_inf_spoils_its_own_token_alone(format, activation, bad):
    x, weight = whole_input(12, 200), whole_weight(format, 20, 200)
    expected = linear(format, x, weight, activation=activation)
    x[3, 5] = x[10, 199] = bad
    y, others = linear(format, x, weight, activation=activation), [0, 1, 2, *range(4, 10), 11]
    assert y[[3, 10]].isnan().all() and torch.equal(y[others], expected[others])


@formats
def test_zeros_give_zeros_and_extreme_sizes_keep_their_precision(format):
    x, weight = whole_input(4, 200), whole_weight(format, 20, 200)
    x[1], weight[7] = 0, 0
    for size in (1.0, 2.0**-100, 2.0**100):
        assert torch.equal(linear(format, x * size, weight), exact(x, weight) * size)
    assert linear(format, x * 2.0**-145, weight).abs().max() < 1e-30


@formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_residual_and_activation(format, activation):
    x, weight = whole_input(11, 90), whole_weight(format, 37, 90)
    bias, residual, own = torch.randn(37), torch.randn(37, 11).T, format.pack(weight).tensors
    y = format.fused_linears["add"](x / 2**14, *own, residual, bias, 37, 90, activation)
    expected = ACTIVATIONS[activation](exact(x, weight) / 2**14 + bias + residual)
    torch.testing.assert_close(y, expected)


@formats
@pytest.mark.parametrize("tokens", [1, 30, 200])
@pytest.mark.parametrize("shifted", [(), (1,), (0, 1, 2)])
def test_joined_linears_equal_separate_ones(format, tokens, shifted):
    x, shifts, arguments = torch.randn(tokens, 200), torch.randint(4, (200,)), []
    for at, (outputs, activation) in enumerate([(70, "silu"), (9, "none"), (48, "relu")]):
        weight = whole_weight(format, outputs, 200)
        own = format.pack(weight, smoothing=shifts if at in shifted else None).tensors
        arguments.append((*own, torch.randn(outputs) if at else None, outputs, 200, activation))
    for op, count in ((format.fused_linears["pair"], 2), (format.fused_linears["triple"], 3)):
        results = op(x, *(each for own in arguments[:count] for each in own))
        for y, own in zip(results, arguments[:count], strict=True):
            assert torch.equal(y, format.linear(x, *own))


@formats
@settings(max_examples=25)
@given(
    st.sampled_from([1, 6, 16, 48]),
    st.tuples(*[st.integers(1, 3)] * 6),
    st.tuples(*[st.integers(0, 2)] * 2),
    st.booleans(),
    st.booleans(),
)
def test_convolutions_are_exact(format, channels, sizes, padding, is_last, gives_last):
    kernel, stride, dilation = sizes[:2], sizes[2:4], sizes[4:]
    channels = max(channels, 16) if format.name == "8:16 int8" else channels  # groups within a tap
    weight = whole_weight(format, 19, channels, *kernel)
    x = torch.randint(255, (2, channels, 8, 9)).float()
    x[:, ::4] = 254
    x = x.contiguous(memory_format=torch.channels_last) if is_last else x
    expected = F.conv2d(x.double(), weight.double(), None, stride, padding, dilation).float()
    residual, scale, bias = expected.flip(0), torch.full((19,), 2.0), torch.arange(19.0)
    steps = (weight.shape, stride, padding, dilation, gives_last, "relu")
    y = format.convolution(x, *format.pack(weight).tensors, scale, bias, residual, *steps)
    assert torch.equal(y, (2 * expected + bias[:, None, None] + residual).relu())
    assert y.is_contiguous(memory_format=torch.channels_last) or not gives_last


@formats
def test_any_indices_stay_inside_the_input(format):
    """They are too narrow to point elsewhere, so the kernels need not check them."""
    x, packed = whole_input(11, 64), format.pack(whole_weight(format, 20, 64))
    packed.tensors[1].random_(-15, 16)  # so that the sum of a place's codes fits a byte
    for indices in packed.tensors[2:-1]:
        indices.random_(0, 256)
    y = format.linear(x, *packed.tensors, None, 20, 64, "none")
    assert torch.equal(y, exact(x, format.unpack(packed)))
