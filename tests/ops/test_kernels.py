"""The C++ kernels against plain references, on every instruction set that this CPU has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import asp
from asp import _native
from asp.backends.cpu import CPU
from asp.backends.matmul import ACTIVATIONS, LINEAR, Epilogue, Geometry
from asp.formats.panels import DTYPES
from asp.formats.table import GENERAL, TWO_FOUR, pack, unpack
from asp.masks.pattern import NM
from asp.ops.sparsify import masked, masked_and_packed
from asp.state.mask import Mask

pytestmark = pytest.mark.usefixtures("instruction_set")

dtypes = st.sampled_from(list(DTYPES))
activations = st.sampled_from(list(ACTIVATIONS))
structures = st.sampled_from(["2:4", "2:4", "gappy", "4:8", 0.0, 0.1, 0.5, 1.0])
seeds = st.integers(0, 2**31)


def packed_weight(shape, structure="2:4", dtype=torch.float32):
    weight = torch.randn(shape)
    if isinstance(structure, float):
        return (weight * (torch.rand(shape) < structure)).to(dtype)
    weight *= asp.create_mask(weight, *((4, 8) if structure == "4:8" else (2, 4)))
    if structure == "gappy":  # groups with one non-zero, or none
        weight *= torch.rand(shape) < 0.8
    return weight.to(dtype)


def multiply(x, packed, bias=None, activation="none"):
    return CPU.run(x, packed, LINEAR, Epilogue(bias=bias, activation=activation))


def assert_rounds_to(actual, exact):
    """Within float32's error in the sums, and one rounding to the output's dtype."""
    tolerance = max(torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=2e-4)


@given(st.integers(1, 70), st.integers(1, 200), structures, dtypes, st.integers(0, 2), seeds)
def test_packing_is_lossless(outputs, inputs, structure, dtype, layout, seed):
    torch.manual_seed(seed)
    weight = packed_weight((outputs, inputs), structure, dtype)
    strided = [weight, weight.T.contiguous().T, weight.repeat_interleave(2, dim=1)[:, ::2]][layout]
    assert torch.equal(unpack(pack(strided)), weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_keeps_every_finite_or_infinite_16_bit_value(dtype):
    source = torch.bfloat16 if dtype is torch.float32 else dtype
    values = (
        torch.arange(-(2**15), 2**15)
        .short()
        .view(source)
        .to(dtype)
        .nan_to_num(1, torch.inf, -torch.inf)
    )
    weight = torch.stack([values, torch.zeros_like(values)], dim=1).reshape(256, 512)
    packed = pack(weight)
    assert packed.format == TWO_FOUR.name
    assert torch.equal(unpack(packed), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", [(4, 16), (1, 4), (8, 16)])
@pytest.mark.parametrize("shape", [(64, 256), (133, 1000)])
def test_few_tokens_with_a_pattern_in_the_general_format(shape, pattern, dtype):
    """Most lines of these weights take the kernel's path for inputs within a window of 16."""
    weight, x = torch.randn(shape), torch.randn(26, shape[1]).to(dtype)
    weight = (weight * asp.create_mask(weight, *pattern)).to(dtype)
    weight[5, 64:80] = 0  # This gives the lines of one slab no window.
    packed = GENERAL.pack(weight)
    for tokens in range(1, 27):
        assert_rounds_to(multiply(x[:tokens], packed), x[:tokens].double() @ weight.double().T)


@given(st.integers(0, 39), st.integers(0, 23), st.sampled_from([1.0, 1e-42, torch.nan]))
def test_one_extra_entry_keeps_a_weight_off_the_two_four_kernel(row, group, value):
    weight = packed_weight((40, 96))
    assert pack(weight).format == TWO_FOUR.name
    four = weight[row, 4 * group : 4 * group + 4]
    four[(four == 0).nonzero()[0]] = value
    assert pack(weight).format == GENERAL.name


@given(
    st.one_of(st.integers(0, 26), st.integers(0, 150)),
    st.integers(1, 70),
    st.integers(1, 300),
    structures,
    dtypes,
    activations,
    st.booleans(),
    seeds,
)
def test_linear(tokens, outputs, inputs, structure, dtype, activation, has_bias, seed):
    torch.manual_seed(seed)
    weight, x = (
        packed_weight((outputs, inputs), structure, dtype),
        torch.randn(tokens, inputs).to(dtype),
    )
    bias = torch.randn(outputs).to(dtype) if has_bias else None
    exact = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    assert_rounds_to(multiply(x, pack(weight), bias, activation), ACTIVATIONS[activation](exact))


@pytest.mark.parametrize("structure", ["2:4", 0.2])
def test_every_token_count_up_to_two_tiles(structure):
    weight, x = packed_weight((35, 330), structure), torch.randn(200, 330)
    packed, exact = pack(weight), x.double() @ weight.double().T
    for tokens in range(1, 201):
        assert_rounds_to(multiply(x[:tokens].clone(), packed), exact[:tokens])


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("structure", ["2:4", 0.2])
def test_an_input_with_any_strides(tokens, structure):
    weight, room = packed_weight((35, 44), structure), torch.randn(2 * tokens, 88)
    views = [room[::2, :44], room[:tokens, ::2], room.view(88, -1).T[:tokens, :44]]
    for x in (*views, room[:1, :44].expand(tokens, 44)):
        exact = x.double() @ weight.double().T
        assert_rounds_to(multiply(x, pack(weight)), exact)
        assert_rounds_to(CPU.run_transposed(x, pack(weight)), exact.T)


@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_the_thread_count_does_not_change_a_bit(tokens):
    weight, x = packed_weight((2100, 132)), torch.randn(tokens, 132)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(multiply(x, pack(weight)))
    finally:
        torch.set_num_threads(before)
    assert_rounds_to(results[0], x.double() @ weight.double().T)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(activation):
    x = torch.cat(
        [torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -200, 200, 1e30, torch.nan])]
    )
    y = multiply(x[:, None], pack(torch.ones(1, 1)), None, activation)[:, 0]
    exact = ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(y.double(), exact, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_outputs_round_as_torch_does(dtype):
    scales = torch.logspace(-30, 17, 4000, base=2)
    sums = torch.cat(
        [torch.randn(4000) * scales, torch.arange(2048.0, 2100), torch.tensor([65519.0, 65520])]
    )
    y = multiply(torch.zeros(1, dtype=dtype), pack(torch.ones(len(sums), 1, dtype=dtype)), sums)
    assert torch.equal(y, sums.to(dtype))


@pytest.mark.parametrize("tokens", [3, 40])
def test_nan_stays_within_its_token(tokens):
    x = torch.randn(tokens, 30)
    x[1] = torch.nan
    is_nan = multiply(x, pack(packed_weight((20, 30)))).isnan()
    assert is_nan[1].all()
    assert is_nan.sum() == 20


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(
    st.builds(Geometry, pairs(1, 3), pairs(0, 3), pairs(1, 2), st.booleans()),
    pairs(1, 3),
    pairs(5, 19),
    st.tuples(st.integers(0, 3), st.integers(1, 80), st.integers(1, 40)),
    st.integers(0, 2),
    structures,
    dtypes,
    st.booleans(),
    seeds,
)
def test_convolution(geometry, kernel, image, sizes, layout, structure, dtype, is_fused, seed):
    torch.manual_seed(seed)
    batch, channels, outputs = sizes
    weight = packed_weight((outputs, channels, *kernel), structure, dtype)
    x = torch.randn(batch, channels, *image).to(dtype)
    x = [
        x,
        x.contiguous(memory_format=torch.channels_last),
        x.repeat_interleave(2, dim=3)[..., ::2],
    ][layout]
    exact, epilogue = F.conv2d(x.double(), weight.double(), None, *geometry[:3]), ()
    if is_fused:
        scale, bias, residual = (
            torch.rand(outputs),
            torch.randn(outputs),
            torch.randn(exact.shape).to(dtype),
        )
        exact = (exact * scale[:, None, None] + bias[:, None, None] + residual).relu()
        epilogue = (scale, bias, residual, "relu")
    packed = pack(weight)
    y = CPU.run(x, packed, geometry, Epilogue(*epilogue))
    assert y.is_contiguous(memory_format=geometry.memory_format)
    assert_rounds_to(y, exact)
    assert torch.equal(unpack(packed), weight)


@given(
    st.integers(1, 14), st.integers(1, 90), st.sampled_from([1, 1e-3, 1e3]), st.booleans(), seeds
)
def test_the_best_mask_is_the_one_that_other_devices_pick(rows, columns, spread, has_ties, seed):
    torch.manual_seed(seed)
    weight = torch.randn(rows, columns) * spread ** torch.randn(rows, columns)
    weight = weight.round() if has_ties else weight
    for algo in (asp.MASK_1D, asp.MASK_2D_BEST):
        native, by_torch = (
            asp.create_mask(scores, algo=algo) for scores in (weight, weight.double())
        )
        assert torch.equal(native, by_torch)


@given(st.integers(1, 70_000), st.sampled_from([*DTYPES, torch.float64]))
def test_masking_clears_every_bit_of_the_pruned_entries(size, dtype):
    weight, kept = torch.full((1, size), -torch.inf, dtype=dtype), torch.rand(1, size) < 0.5
    Mask(kept, NM(2, 4), 1, "weight").apply(weight)
    assert torch.equal(weight.signbit(), kept)
    assert torch.equal(weight != 0, kept)


def test_many_python_threads_at_once():
    packed = pack(packed_weight((300, 200)))
    inputs = [torch.randn(tokens, 200) for tokens in (1, 5, 20, 150) * 8]
    expected = [multiply(x, packed) for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(lambda x: multiply(x, packed), inputs), expected))


def test_the_kernels_borrow_torchs_threads():
    assert _native.shares_torchs_threads


@given(st.integers(1, 140), st.integers(1, 100), dtypes, dtypes, st.booleans(), seeds)
def test_sparsifying_is_masking_then_packing(rows, columns, source, dtype, has_ties, seed):
    torch.manual_seed(seed)
    matrix = torch.randn(rows, columns)
    matrix = (matrix.round() if has_ties else matrix).to(source)
    kept = asp.create_mask(matrix.double(), algo=asp.MASK_2D_BEST)  # float64 takes torch's path
    expected = torch.where(kept, matrix, 0)
    assert torch.equal(masked(matrix), expected)
    assert not masked(matrix)[~kept].signbit().any()
    assert torch.equal(unpack(masked_and_packed(matrix, dtype, False)), expected.to(dtype))
    assert torch.equal(unpack(masked_and_packed(matrix, dtype, True)), expected.to(dtype).T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_sparsifying_keeps_what_is_not_finite(value):
    matrix = torch.randn(9, 40)
    matrix[2, 7], matrix[4:8, 12:16] = value, value
    result = masked(matrix)
    assert int((~result.isfinite()).sum()) == 1 + 8
    assert asp.check_sparsity(result, algo=asp.MASK_2D_BEST)


@given(
    st.integers(1, 3),
    st.sampled_from([(1, 1), (1, 700), (7, 9), (13, 11)]),
    st.sampled_from([1, 5, 40, 300]),
    st.sampled_from([3, 36, 70]),
    st.sampled_from([(1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 2, 2)]),
    structures,
    dtypes,
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_kept_entries_of_a_gradient(batch, size, outputs, inputs, steps, structure, dtype, layout):
    torch.manual_seed(outputs + inputs)
    kernel, *steps = steps
    geometry = Geometry(*[(step, step) for step in steps], False)
    kept = packed_weight((outputs, inputs, kernel, kernel), structure) != 0
    x = torch.randn(batch, inputs, *size).to(dtype, memory_format=layout)
    grad = torch.randn(geometry.output_shape(x, kept.shape)).to(dtype, memory_format=layout)
    exact = torch.nn.grad.conv2d_weight(x.double(), kept.shape, grad.double(), *geometry[:3])
    actual = CPU.kept_gradient(grad, x, kept, geometry)
    assert_rounds_to(actual, exact * kept)
    assert not actual[~kept].any()
