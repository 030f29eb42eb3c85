"""The format table in C++ (csrc/core/formats.h) against the one in Python, and unknown formats."""

import ctypes

import pytest
import torch

from asp import _native
from asp.formats import panels
from asp.formats.table import FLOAT, QUANTIZED, WITH_KERNELS

DONE, UNSUPPORTED = 0, 4  # Values of AspStatus.
FORMAT_COUNT, DTYPE_COUNT, ACTIVATION_COUNT = len(WITH_KERNELS), len(panels.DTYPES), 5


def with_fusion(fusion):
    return [format for format in WITH_KERNELS.values() if fusion in format.fusions]


# For each op: the formats that have it, and how many weights and other tensors it takes.
OPS = {
    "packed_linear": (WITH_KERNELS.values(), 1, 1),
    "packed_convolution": (WITH_KERNELS.values(), 1, 1),
    "packed_linear_add": (with_fusion(panels.RESIDUAL), 1, 2),
    "packed_linear_pair": (with_fusion(panels.PAIR), 2, 1),
    "packed_linear_triple": (with_fusion(panels.TRIPLE), 3, 1),
    "pack_into": (FLOAT.values(), 1, 1),
    "unpacked": (FLOAT.values(), 1, 0),
    "check_packed": (FLOAT.values(), 1, 0),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_has_one_overload_for_each_format_in_the_python_table(name):
    formats, weights, other_tensors = OPS[name]
    overloads = getattr(torch.ops.asp, name).overloads()
    assert {overload.removesuffix("_out") for overload in overloads} == {
        format.overload for format in formats
    }
    for format in formats:
        types = [str(arg.type) for arg in _native.op(name, format.overload)._schema.arguments]
        assert types.count("Tensor") == weights * len(format.tensor_names) + other_tensors


@pytest.mark.parametrize("name", OPS)
def test_no_two_overloads_have_the_same_argument_names(name):
    """Inductor finds an op's `out` variant by those names."""
    schemas = [_native.op(name, format.overload)._schema for format in OPS[name][0]]
    assert len({tuple(arg.name for arg in schema.arguments) for schema in schemas}) == len(schemas)


class Matmul(ctypes.Structure):
    """AspMatmul. It can also stand for an AspWeight or an AspSparsify, which start the same."""

    _fields_ = (
        ("format", ctypes.c_int),
        ("dtype", ctypes.c_int),
        ("sizes", ctypes.c_int64 * 3),
        ("weight_arrays", ctypes.c_void_p * 7),
        ("other_arrays", ctypes.c_void_p * 5),
        ("activation", ctypes.c_int),
        ("tokens", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


def call(function, matmuls, *arguments):
    """Call the C API. All the arrays are null, so only an empty or a rejected call is valid."""
    library = ctypes.CDLL(_native.extension.__file__)
    return getattr(library, function)((Matmul * len(matmuls))(*matmuls), *arguments)


ONE = ctypes.c_int64(1)
CALLS_WITH_A_WEIGHT = {
    "asp_check": (ONE,),
    "asp_pack": (None,),
    "asp_unpack": (None, ONE),
    "asp_linear": (ONE,),
    "asp_convolve": (None,),
    "asp_sparsify": (),
}


@pytest.mark.parametrize("function", CALLS_WITH_A_WEIGHT)
@pytest.mark.parametrize(
    ("format", "dtype"), [(FORMAT_COUNT, 0), (-1, 0), (1000, 0), (0, DTYPE_COUNT), (0, -1)]
)
def test_an_unknown_format_or_dtype_is_an_error_in_the_c_api(function, format, dtype):
    for tokens in (0, 1):
        matmul = Matmul(format, dtype, tokens=tokens)
        assert call(function, [matmul], *CALLS_WITH_A_WEIGHT[function]) == UNSUPPORTED


@pytest.mark.parametrize("function", ["asp_linear", "asp_convolve"])
def test_the_c_api_knows_every_format_and_activation_and_no_others(function):
    arguments = CALLS_WITH_A_WEIGHT[function]
    for format in range(FORMAT_COUNT):
        for activation in range(ACTIVATION_COUNT + 1):
            expected = DONE if activation < ACTIVATION_COUNT else UNSUPPORTED
            assert call(function, [Matmul(format, activation=activation)], *arguments) == expected


def test_linears_that_run_together_must_have_one_format():
    for second, expected in ((0, DONE), (1, UNSUPPORTED), (FORMAT_COUNT, UNSUPPORTED)):
        assert call("asp_linear", [Matmul(0), Matmul(second)], ctypes.c_int64(2)) == expected


@pytest.mark.parametrize("function", ["asp_pack", "asp_unpack", "asp_sparsify"])
def test_the_c_api_does_not_treat_a_quantized_format_as_a_float_one(function):
    for format in range(len(FLOAT), len(FLOAT) + len(QUANTIZED)):
        assert call(function, [Matmul(format)], *CALLS_WITH_A_WEIGHT[function]) == UNSUPPORTED
