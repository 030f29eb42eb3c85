"""Private torch APIs: its shared libraries, the schemas of its ops, oneDNN and cuSPARSELt."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def libtorch() -> int:
    """Return a handle with which `dlsym` finds the C functions of torch and its OpenMP runtime."""
    return ctypes.CDLL(torch._C.__file__)._handle


def out_tag() -> int:
    """Return the number of `torch.Tag.out`, or -1 if this version of torch lacks that tag.

    The tag tells Inductor that an op is an `out` variant, which writes into a given tensor.
    """
    return getattr(getattr(torch.Tag, "out", None), "value", -1)


def is_op(target: object) -> bool:
    """Return whether `target` is one overload of an op, such as `torch.ops.aten.add.Tensor`."""
    return isinstance(target, torch._ops.OpOverload)


def op_namespace(target: object) -> str | None:
    """Return the namespace, such as "aten", of an op or its overload, and None for other values."""
    module = getattr(target, "__module__", None) or ""
    namespace = module.removeprefix("torch._ops")
    return None if namespace == module else namespace.lstrip(".")


def is_higher_order(target: object) -> bool:
    """Return whether `target` is an op that takes a subgraph, such as `torch.cond`."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def argument_types(op: Any) -> dict[str, str]:
    """Return the type of each argument in the op's schema, by the argument's name."""
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


def count_results(op: Any) -> int:
    return len(op._schema.returns)


def schema_without_name(op: Any) -> str:
    """Return the part of the op's schema that looks like "(Tensor x) -> Tensor"."""
    return "(" + str(op._schema).partition("(")[2]


def bound_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `op` by name, including the defaults."""
    by_name = {arg.name: kwargs.get(arg.name, arg.default_value) for arg in op._schema.arguments}
    by_name.update(zip(by_name, args, strict=False))
    return by_name


def fused_attention_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return by name the arguments of the fused op that `nn.MultiheadAttention` calls."""
    return bound_arguments(torch.ops.aten._native_multi_head_attention.default, args, kwargs)


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the arguments of a call of `op` that its schema says are modified in place."""
    for argument in op._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield bound_arguments(op, args, kwargs)[argument.name]


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` with oneDNN instead of torch's default BLAS library."""
    # The last four arguments ask for no bias and no fused activation.
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")  # type: ignore[no-any-return]


@functools.cache
def emulated_floats() -> frozenset[torch.dtype]:
    """Return the 16-bit float dtypes for which this processor has no matmul instructions."""
    has_onednn, onednn = torch.backends.mkldnn.is_available(), torch.ops.mkldnn
    # oneDNN reports bfloat16 support on every AVX-512 processor, even if it has to emulate it.
    emulates_bf16 = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    is_native = {
        torch.bfloat16: has_onednn and onednn._is_mkldnn_bf16_supported() and not emulates_bf16,
        torch.float16: has_onednn and onednn._is_mkldnn_fp16_supported(),
    }
    return frozenset(dtype for dtype in is_native if not is_native[dtype])


# cuSPARSELt is NVIDIA's library for 2:4 sparse matmuls. torch's bindings return garbage for
# operands whose shape or layout the library does not support, so backends/cusparselt.py enforces
# those rules first.
def cusparselt_compress(matrix: Tensor) -> Tensor:
    """Convert a contiguous 2:4 matrix to cuSPARSELt's own layout.

    That layout is private to the library and may change, so never save the result to a file.
    """
    return torch._cslt_compress(matrix)


def cusparselt_mm(compressed: Tensor, b: Tensor, bias: Tensor | None, transposes: bool) -> Tensor:
    """Compute `compressed @ b + bias[:, None]`. With `transposes`, return its transpose."""
    # `alg_id` selects one of cuSPARSELt's algorithms. Only 0 is safe: the others have been reported
    # to give wrong results.
    return torch._cslt_sparse_mm(compressed, b, bias=bias, transpose_result=transposes, alg_id=0)
