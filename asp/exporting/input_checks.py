"""C++ that checks an export's inputs, for programs that load the file without asp's Python.

AOTInductor's code reads its inputs as raw memory, so it would misread any other dtype, shape or
layout than it was compiled for. torch's own checks are off unless an environment variable is set,
and they cover neither dynamic strides nor sizes that must agree between inputs.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from asp._compat.ahead_of_time import cpp_source
from asp.runtime.shapes import describe_shapes
from asp.runtime.sizes_of_one import Sizes

_SOURCE = """
[[noreturn]] static __attribute__((noinline)) void asp_refuse(int input, const char* requirement) {
  throw std::runtime_error("input " + std::to_string(input) + " must " + requirement + ".");
}

// Checks the device, the dtype and the layout, and returns the sizes.
static __attribute__((noinline)) const int64_t* asp_checked_sizes(
    AtenTensorHandle tensor, int input, int64_t rank, int32_t dtype, int32_t other_dtype,
    const char* requirement) {
  int32_t actual_dtype = -1, device = -1, layout = -1;
  int64_t actual_rank = -1, count = 0, expected_stride = 1, *sizes, *strides;
  if (aoti_torch_get_device_type(tensor, &device) || device != aoti_torch_device_type_cpu() ||
      aoti_torch_get_layout(tensor, &layout) || layout != aoti_torch_layout_strided())
    asp_refuse(input, "be a plain tensor on the CPU");
  if (aoti_torch_get_dtype(tensor, &actual_dtype) || aoti_torch_get_dim(tensor, &actual_rank) ||
      aoti_torch_get_numel(tensor, &count) || aoti_torch_get_sizes(tensor, &sizes) ||
      aoti_torch_get_strides(tensor, &strides) || actual_rank != rank ||
      (actual_dtype != dtype && actual_dtype != other_dtype))
    asp_refuse(input, requirement);
  for (int64_t dim = rank - 1; dim >= 0 && count; expected_stride *= sizes[dim--]) {
    if (sizes[dim] > 1 && strides[dim] != expected_stride) asp_refuse(input, "be contiguous");
  }
  return sizes;
}

template <class Inputs>
static Inputs asp_check_inputs(Inputs inputs) {
  STATEMENTS
  return inputs;
}
"""


def input_checks(
    fakes: Sequence[Tensor], proven: Sequence[Sizes], also_float32: Collection[int] = ()
) -> str:
    """The source of `asp_check_inputs`, which makes the same checks as `Shapes` does in Python.

    Args:
        fakes: The inputs as they were traced.
        proven: Sizes with a 1 among them that the graph is known to serve.
        also_float32: Indices of inputs that may be float32 instead of their traced dtype.
    """
    return _SOURCE.replace("STATEMENTS", "\n  ".join(_statements(fakes, proven, also_float32)))


def _statements(
    fakes: Sequence[Tensor], proven: Sequence[Sizes], also_float32: Collection[int]
) -> Iterator[str]:
    shapes = describe_shapes(fakes, proven, cpp_source)
    for index, fake in enumerate(fakes):
        dtype = str(fake.dtype).removeprefix("torch.")
        other = "float32" if index in also_float32 else dtype
        yield (
            f"const int64_t* sizes{index} = asp_checked_sizes(inputs[{index}], {index}, "
            f"{fake.dim()}, aoti_torch_dtype_{dtype}(), aoti_torch_dtype_{other}(), "
            f'"be {dtype} with {fake.dim()} dimensions");'
        )
    for symbol, (index, dim, scale, rest) in shapes["symbols"].items():
        least, most = shapes["bounds"][symbol]
        yield f"const int64_t {symbol} = (sizes{index}[{dim}] - ({rest})) / {scale};"
        size = f"in dimension {dim}"
        yield _require(f"{symbol} >= {least}", index, f"be at least {least * scale + rest} {size}")
        if most is not None and most < 2**63:
            yield _require(f"{symbol} <= {most}", index, f"be at most {most * scale + rest} {size}")
    for index, (fake, sizes) in enumerate(zip(fakes, shapes["sizes"], strict=True)):
        equalities = [f"sizes{index}[{dim}] == ({size})" for dim, size in enumerate(sizes)]
        yield _require(" && ".join(equalities) or "true", index, f"have shape {list(fake.shape)}")
    for condition, counts_one_as_two in shapes["conditions"].items():
        captures = [f"{name} = {name} == 1 ? 2 : {name}" for name in shapes["symbols"]]
        test = f"[{', '.join(captures) if counts_one_as_two else '&'}] {{ return {condition}; }}()"
        message = json.dumps(f"the sizes of the inputs must satisfy {condition}.")
        yield f"if (!{test}) throw std::runtime_error({message});"


def _require(condition: str, index: int, requirement: str) -> str:
    return f"if (!({condition})) asp_refuse({index}, {json.dumps(requirement)});"
