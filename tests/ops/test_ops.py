"""Every op in `torch.ops.asp` against torch's own checks, and the native ones on bad operands."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import asp
import asp.ops.matmul
import asp.training
from asp.formats import table
from asp.formats.panels import matrix_of, weight_of
from asp.formats.table import GENERAL, TWO_FOUR, WITH_KERNELS
from asp.ops.sparsify import masked

ops = torch.ops.asp
STEPS, LINEAR = ([2, 1], [1, 0], [1, 1]), ([], [], [], True)
formats = pytest.mark.parametrize("format", WITH_KERNELS.values(), ids=WITH_KERNELS)


def sparse(*shape):
    weight = torch.randn(shape)
    return weight * asp.create_mask(weight)


def packed_weight(format, weight):
    """Pack a 2:4 weight, after pruning it further if the format's pattern requires that."""
    if not format.is_quantized:
        return format.trimmed(format.pack(weight))
    if format.pattern is not None:
        matrix = matrix_of(weight)
        mask = asp.create_mask(matrix, format.pattern.n, format.pattern.m)
        weight = weight_of(matrix * mask, weight.shape)
    return format.pack(weight, smoothing=torch.arange(weight.shape[1]) % 3)


def packed(format, weight):
    return list(packed_weight(format, weight).tensors)


def trained(*tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]


def samples():
    """Yield each op, other than the `out` variants, with arguments for it."""
    x, w, bias = torch.randn(3, 10), sparse(6, 10), torch.randn(6)
    image, kernel, grad = torch.randn(2, 8, 6, 5), sparse(6, 8, 3, 3), torch.randn(2, 6, 3, 3)
    for format in WITH_KERNELS.values():
        tensors, kernel_tensors = packed(format, w), packed(format, kernel)
        for tokens in (x, x[0], x[:0], torch.randn(2, 20, 10)):
            yield format.linear, (tokens, *tensors, bias, 6, 10, "gelu")
        stack, ends = packed(format, sparse(32, 10)), torch.tensor([1, 3])
        for chosen in (None, torch.tensor([1, 0])):
            yield ops.experts_matmul.default, (x, stack, format.name, [2, 6, 10], chosen, ends)
        for last in (False, True):
            yield (
                format.convolution,
                (image, *kernel_tensors, bias, bias, grad, [6, 8, 3, 3], *STEPS, last, "relu"),
            )
        if format.convolution_in_place is not None:
            options = ([6, 8, 3, 3], *STEPS, False, "relu")
            residual = grad.clone()
            yield (
                format.convolution_in_place,
                (image, *kernel_tensors, bias, bias, residual, *options),
            )
        linear = (*tensors, bias, 6, 10, "silu")
        fused_arguments = {
            "add": (x, *tensors, x[:, :6], None, 6, 10, "relu"),
            "pair": (x, *linear * 2),
            "triple": (x, *linear * 3),
        }
        for fusion, op in format.fused_linears.items():
            yield op, fused_arguments[fusion]
        if format.is_quantized:
            continue
        yield getattr(ops.unpacked, format.overload), (*tensors, 6, 10)
        yield getattr(ops.check_packed, format.overload), (*tensors, 6, 10)
        yield getattr(ops.pack_into, format.overload), (w, *map(torch.zeros_like, tensors))
    tensors, kernel_tensors, flipped = (
        packed(TWO_FOUR, w),
        packed(TWO_FOUR, kernel),
        packed(GENERAL, w.T),
    )
    yield ops.layer_norm.default, (image, None, torch.randn(image.shape[-1]), 0.5)
    yield ops.attention.default, (image, image, image, torch.randn(2, 1, 6, 1), 0.5, True)
    starts = torch.tensor([0, 2, 6])
    yield ops.unpadded_attention.default, (*[image[:1]] * 3, starts, 0.5, True)
    cache, slots = (torch.zeros(8, 1, 5, 16), torch.zeros(8, 1, 16, 16)), torch.arange(6)
    yield ops.cached_attention.default, (*[image[:1]] * 3, *cache, slots, slots // 2, 0.5, 0.0)
    yield ops.checked_indices.default, (slots - 2, 4, True)
    yield ops.best_two_four.default, (x,)
    yield ops.sparsify_into.default, (w, *map(torch.zeros_like, tensors), False)
    yield ops.kept_entries.default, (grad, image, torch.rand(6, 72) < 0.5, [6, 8, 3, 3], *STEPS)
    for is_sparse in ([True], [False]):
        epilogue = (None, bias, None, "relu")
        yield ops.matmul_by_size.default, (x, w, tensors, "2:4", *epilogue, *LINEAR, is_sparse)
        yield (
            ops.matmul_by_size.default,
            (image, kernel, kernel_tensors, "2:4", *epilogue, *STEPS, True, is_sparse),
        )
        yield ops.weight_gradient.default, (x[:, :6], x, w != 0, *LINEAR, is_sparse)
        yield ops.weight_gradient.default, (grad, image, kernel != 0, *STEPS, False, is_sparse)
    yield (
        ops.differentiable_matmul.default,
        (
            *trained(x, w, bias),
            tensors,
            "2:4",
            [True],
            flipped,
            "general",
            [True],
            w != 0,
            [True],
            *LINEAR,
        ),
    )
    yield (
        ops.differentiable_matmul.default,
        (
            *trained(image, kernel, bias),
            kernel_tensors,
            "2:4",
            [True],
            [],
            "",
            [False],
            None,
            [False],
            *STEPS,
            False,
        ),
    )
    yield ops.masked_matrix.default, (x,)
    yield ops.mask_of_pattern.default, (w,)
    yield ops.read_only.default, (w,)
    yield ops.untrainable.default, (x, [w])
    yield ops.sparsify.default, (*trained(x), False)
    yield ops.sparsify_like.default, (*trained(w), masked(w), True)
    for is_weight in (False, True):
        yield ops.masked_matmul.default, (w, x, None, x.dtype, is_weight, False, False, "sparse")
        yield (
            ops.sparsifying_linear.default,
            (*trained(x, w, bias), x.dtype, is_weight, False, "sparse"),
        )


def out_variant(op):
    name = op.name().partition(".")[2]
    return getattr(op.overloadpacket, f"{name}_out" if name else "out", None)


@pytest.mark.parametrize("index", range(len(list(samples()))), ids=[str(op) for op, _ in samples()])
def test_opcheck(index):
    op, arguments = list(samples())[index]
    torch.library.opcheck(op, arguments)
    if (variant := out_variant(op)) is not None:
        expected = op(*arguments)
        out = torch.full_like(expected, torch.nan)
        torch.library.opcheck(variant, arguments, {"out": out})
        variant(*arguments, out=out)
        assert torch.equal(out, expected)


def test_no_op_is_left_out():
    checked = {form.name() for op, _ in samples() for form in (op, out_variant(op)) if form}
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("asp::")}
    assert defined - checked == {"asp::refused_gradient"}  # This op only raises.


def test_a_small_batch_gets_the_dense_matmul_with_the_same_epilogue():
    x, weight = torch.randn(3, 8), torch.randn(4, 8)
    y = ops.matmul_by_size(
        x, weight, [], "", None, None, None, "relu", *LINEAR, [False] * 3 + [True]
    )
    assert torch.equal(y, F.linear(x, weight).relu())
    x, weight, bias = torch.randn(2, 8, 6, 5), torch.randn(4, 8, 3, 3), torch.randn(4)
    y = F.conv2d(x, weight, None, *STEPS)
    fused = ops.matmul_by_size(x, weight, [], "", bias, bias, y, "relu", *STEPS, False, [False])
    torch.testing.assert_close(fused, (y * bias[:, None, None] + bias[:, None, None] + y).relu())


def released(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@formats
@pytest.mark.parametrize(
    ("x", "bias", "activation", "message"),
    [
        (torch.ones(3, 9), None, "none", r"\[3, 9\] does not fit"),
        (torch.ones(()), None, "none", "does not fit"),
        (torch.ones(3, 8).double(), None, "none", "float64"),
        (torch.ones(3, 8).long(), None, "none", "int64"),
        (torch.ones(3, 8).half(), None, "none", "expected a float32 input, got float16"),
        (torch.ones(3, 8), torch.ones(5), "none", r"bias of shape \[4\]"),
        (torch.ones(3, 8), torch.ones(4, device="meta"), "none", "on the CPU"),
        (torch.ones(3, 8), None, "tanh", "'tanh'"),
    ],
)
def test_a_bad_linear_raises(format, x, bias, activation, message):
    with pytest.raises(ValueError, match=message):
        format.linear(x, *packed(format, sparse(4, 8)), bias, 4, 8, activation)


@formats
@pytest.mark.parametrize(
    ("shape", "residual", "stride", "message"),
    [
        ((1, 7, 5, 5), None, [1, 1], "does not fit"),
        ((1, 8, 2, 5), None, [1, 1], "does not fit"),
        ((8, 5, 5), None, [1, 1], "does not fit"),
        ((1, 8, 5, 5), torch.ones(1, 4, 3, 2), [1, 1], "residual"),
        ((1, 8, 5, 5), None, [0, 1], "stride"),
        ((1, 8, 5, 5), None, [1], "pairs"),
    ],
)
def test_a_bad_convolution_raises(format, shape, residual, stride, message):
    operands = (torch.ones(shape), *packed(format, sparse(4, 8, 3, 3)), None, None, residual)
    with pytest.raises(ValueError, match=message):
        format.convolution(*operands, [4, 8, 3, 3], stride, [0, 0], [1, 1], False, "none")


@formats
@pytest.mark.parametrize(
    "damage",
    [
        lambda tensor: tensor[1:],
        lambda tensor: tensor.double(),
        lambda tensor: tensor[:1].expand(tensor.shape),
        lambda tensor: tensor[None],
        released,
    ],
)
def test_packed_tensors_of_another_shape_or_dtype_raise(format, damage):
    for index in range(len(format.tensor_names)):
        tensors = packed(format, sparse(40, 72))
        tensors[index] = damage(tensors[index])
        with pytest.raises(ValueError, match=r"damaged|float64|released"):
            format.linear(torch.ones(72), *tensors, None, 40, 72, "none")


@formats
@pytest.mark.parametrize("size", [(0, 72), (-40, 72), (49, 72), (40, 200), (2**62, 2**62)])
def test_a_size_that_the_tensors_do_not_hold_raises(format, size):
    weight = packed_weight(format, sparse(40, 72))._replace(shape=size)
    for read in (
        table.check if format.is_quantized else table.unpack,
        lambda weight: format.linear(torch.ones(72), *weight.tensors, None, *size, "none"),
    ):
        with pytest.raises(ValueError, match="no weight of shape"):
            read(weight)


@pytest.mark.usefixtures("instruction_set")
@given(st.sampled_from([1, 3]), st.integers(0, 10**6), st.sampled_from([-(2**62), -1, 999, 2**62]))
def test_an_index_that_points_outside_raises(which, position, start):
    tensors = packed(GENERAL, sparse(40, 200))
    flat = tensors[which].view(-1)
    flat[position % len(flat)] = 64 + position % 192 if which == 1 else start
    for tokens in (1, 3, 70):
        with pytest.raises(ValueError, match="damaged"):
            GENERAL.linear(torch.ones(tokens, 200), *tensors, None, 40, 200, "none")
    with pytest.raises(ValueError, match="damaged"):
        ops.unpacked.general(*tensors, 40, 200)


def test_a_bad_out_raises_and_is_left_alone():
    x, tensors = torch.ones(8, 8), packed(TWO_FOUR, sparse(8, 8))
    for out in (torch.ones(8, 7), torch.ones(8, 8).half(), torch.ones(8, 8).T, x):
        with pytest.raises(ValueError, match="`out`"):
            ops.packed_linear.two_four_out(x, *tensors, None, 8, 8, "none", out=out)
        assert (out == 1).all()


def test_packing_never_writes_past_its_room():
    tensors = packed(GENERAL, sparse(16, 64))
    assert not ops.pack_into.general(torch.ones(16, 64), *tensors)
    with pytest.raises(ValueError, match="no weight of shape"):
        ops.sparsify_into(torch.ones(64, 64), *packed(TWO_FOUR, sparse(16, 64)), False)


@pytest.mark.parametrize("wrong", range(3))
def test_a_bad_kept_gradient_raises(wrong):
    operands = [torch.ones(2, 6, 3, 3), torch.ones(2, 8, 6, 5), torch.ones(6, 72, dtype=torch.bool)]
    operands[wrong] = operands[wrong][1:]
    with pytest.raises(ValueError, match="does not fit"):
        ops.kept_entries(*operands, [6, 8, 3, 3], *STEPS)
