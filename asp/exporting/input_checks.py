"""Generates the C++ that checks an exported model's inputs at the start of every call.

`asp.export` compiles a model with AOTInductor. That code reads its inputs as raw memory, so it
would misread any dtype, shape or layout that it was not compiled for. torch's own checks are off
unless an environment variable is set, and they cover neither dynamic strides nor sizes that must
agree between inputs.

The checks are part of the compiled model, so they also protect programs that run it without Python.
A failed check throws "wrong dtype for input 0: ...", or the same with "shape" or "layout".
`asp.runtime.archive` turns that message into a TypeError or a ValueError.

`Captured` is the traced model. Its `fake_inputs` are the inputs as traced, with symbolic sizes.
`torch.export` assumes that every dynamic size is at least 2. `verified_sizes` lists values of the
symbols, some of them 1, at which the graph was tested and found to match the model anyway.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from asp._compat.ahead_of_time import cpp_source, python_source, shape_guards, symbolic_shape
from asp.exporting.capture import Captured

# `asp_report_failure` saves the message for Python to read, as AOTInductor may drop the text of an
# exception. `STATEMENTS` is replaced by the checks for one model.
_SOURCE = """
// asp's extension defines these. They are weak, since a model without asp's ops runs without asp.
extern "C" __attribute__((weak)) void asp_report_failure(const char* cause);
extern "C" __attribute__((weak)) void* asp_release_gil();
extern "C" __attribute__((weak)) void asp_acquire_gil(void* state);

// Throws the message, followed by the shape if one is given.
[[noreturn]] static __attribute__((noinline)) void asp_refuse(
    const char* message, std::initializer_list<int64_t> shape = {}) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? " [" : ", ") + std::to_string(size);
  const std::string cause = sizes.empty() ? message : message + sizes + "]";
  if (asp_report_failure) asp_report_failure(cause.c_str());
  throw std::runtime_error(cause);
}

// Checks the layout, the dtype and the number of dimensions, and returns the sizes.
static __attribute__((noinline)) const int64_t* asp_checked_sizes(
    AtenTensorHandle tensor, int64_t rank, int32_t dtype, int32_t other_dtype,
    const char* wrong_layout, const char* wrong_dtype, const char* wrong_rank) {
  int32_t actual_dtype, device, layout;
  int64_t actual_rank, count, expected_stride = 1, *sizes, *strides;
  if (aoti_torch_get_device_type(tensor, &device) || device != aoti_torch_device_type_cpu() ||
      aoti_torch_get_layout(tensor, &layout) || layout != aoti_torch_layout_strided() ||
      aoti_torch_get_dtype(tensor, &actual_dtype) || aoti_torch_get_dim(tensor, &actual_rank) ||
      aoti_torch_get_numel(tensor, &count) || aoti_torch_get_sizes(tensor, &sizes) ||
      aoti_torch_get_strides(tensor, &strides))
    asp_refuse(wrong_layout);
  if (actual_dtype != dtype && actual_dtype != other_dtype) asp_refuse(wrong_dtype);
  if (actual_rank != rank) asp_refuse(wrong_rank);
  for (int64_t dim = rank - 1; dim >= 0 && count; expected_stride *= sizes[dim--]) {
    if (sizes[dim] > 1 && strides[dim] != expected_stride) asp_refuse(wrong_layout);
  }
  return sizes;
}

// The model keeps its list of inputs until it returns. For that long, this class releases the GIL.
template <class Inputs>
struct AspWithoutGil : Inputs {
  void* const state = asp_release_gil ? asp_release_gil() : nullptr;
  explicit AspWithoutGil(Inputs&& inputs) : Inputs(std::move(inputs)) {}
  // When Python exits, it ends a daemon thread by unwinding its stack from here.
  ~AspWithoutGil() noexcept(false) {
    if (state) asp_acquire_gil(state);
  }
};

template <class Inputs>
static AspWithoutGil<Inputs> asp_check_inputs(Inputs inputs) {
  STATEMENTS
  return AspWithoutGil<Inputs>(std::move(inputs));
}
"""


def input_checks(captured: Captured, allow_float32: bool = False) -> str:
    """Return the source of `asp_check_inputs`, which enforces the trace's assumptions.

    Compiling may add assumptions, and only those made before this call are enforced. With
    `allow_float32`, any floating-point input may also be float32. A language model needs that when
    its float16 key-value cache overflows and is converted.
    """
    statements = [*_tensor_checks(captured, allow_float32), *_size_checks(captured)]
    return _SOURCE.replace("STATEMENTS", "\n  ".join(statements))


def _tensor_checks(captured: Captured, allow_float32: bool) -> Iterator[str]:
    """Yield statements that check an input's layout, dtype and rank, and define `sizes<index>`."""
    for index, (name, fake) in enumerate(captured.fake_inputs.items()):
        dtype = str(fake.dtype).removeprefix("torch.")
        other_dtype = "float32" if allow_float32 and fake.is_floating_point() else dtype
        messages = (
            _message("layout", index, f"{name} must be a contiguous, dense tensor on the CPU"),
            _message("dtype", index, f"{name} must be {fake.dtype}"),
            _message("shape", index, f"{name} must have {fake.dim()} dimensions"),
        )
        yield (
            f"const int64_t* sizes{index} = asp_checked_sizes(inputs[{index}], {fake.dim()}, "
            f"aoti_torch_dtype_{dtype}(), aoti_torch_dtype_{other_dtype}(), {', '.join(messages)});"
        )


def _size_checks(captured: Captured) -> Iterator[str]:
    """Yield statements that check the inputs' sizes.

    The trace gives each dynamic size as an expression over symbols such as `s0`. The statements
    first compute each symbol from an input and check its range. They then check every input's whole
    shape, and last the *guards*: other conditions on the symbols, which the trace relies on.
    """
    names = list(captured.fake_inputs)
    shapes = [symbolic_shape(fake) for fake in captured.fake_inputs.values()]
    guards, ranges = shape_guards(captured.fake_inputs.values())
    origins = _symbol_origins(shapes)
    labels = {}  # How messages spell each symbol, such as "x.shape[0]".
    for symbol, (index, dim, scale, offset) in origins.items():
        size = f"{names[index]}.shape[{dim}]"
        is_plain = (scale, offset) == (1, 0)
        labels[str(symbol)] = size if is_plain else f"(({size} - {offset}) // {scale})"
        yield f"const int64_t {symbol} = (sizes{index}[{dim}] - ({offset})) / {scale};"
        # The second bound is the least symbol at which the size, `scale * symbol + offset`, is at
        # least 1. The line after it allows a symbol of 1 if the graph was verified there.
        lower = max(int(ranges[symbol].lower), -((offset - 1) // scale))
        lower = 1 if any(sizes.get(symbol) == 1 for sizes in captured.verified_sizes) else lower
        requirement = f"{size} must be at least {lower * scale + offset} for this export"
        yield _require(f"{symbol} >= {lower}", index, requirement)
        if (upper := ranges[symbol].upper).is_Integer and upper < 2**63:
            requirement = f"{size} must be at most {upper * scale + offset} for this export"
            yield _require(f"{symbol} <= {upper}", index, requirement)

    def readable(expression: Any) -> str:
        """Spell an expression for a message, with the inputs' sizes in place of the symbols."""
        return re.sub(r"\bs\d+\b", lambda symbol: labels[symbol[0]], python_source(expression))

    for index, shape in enumerate(shapes):
        sizes = [f"int64_t({cpp_source(size)})" for size in shape]
        matches = " && ".join(f"sizes{index}[{dim}] == {size}" for dim, size in enumerate(sizes))
        allowed = f"the export's dynamic_shapes allow [{', '.join(map(readable, shape))}]"
        requirement = f"{allowed}, so {names[index]} must have shape"
        yield _require(matches or "true", index, requirement, ", ".join(sizes))

    for guard in dict.fromkeys(guards):
        if guard.free_symbols and guard.free_symbols <= origins.keys():
            condition = cpp_source(guard)
            if _is_harmless_at_one(guard, captured):  # Evaluate it with 2 in place of each 1.
                ones_as_two = ", ".join(f"{s} = {s} == 1 ? 2 : {s}" for s in origins)
                condition = f"[{ones_as_two}] {{ return {condition}; }}()"
            index = min(origins[symbol][0] for symbol in guard.free_symbols)
            yield _require(condition, index, f"{names[index]} must satisfy {readable(guard)}")


def _symbol_origins(shapes: list[list[Any]]) -> dict[Any, tuple[int, int, int, int]]:
    """Find, for each symbol, the first size that determines it.

    Returns `(index, dim, scale, offset)` by symbol, meaning that size `dim` of input `index` equals
    `scale * symbol + offset`.
    """
    origins: dict[Any, tuple[int, int, int, int]] = {}
    for index, shape in enumerate(shapes):
        for dim, size in enumerate(shape):
            for symbol in size.free_symbols:
                scale, offset = size.diff(symbol), size.subs(symbol, 0)
                if scale.is_Integer and scale > 0 and offset.is_Integer:
                    origins.setdefault(symbol, (index, dim, int(scale), int(offset)))
    return origins


def _is_harmless_at_one(guard: Any, captured: Captured) -> bool:
    """Return whether the guard excludes a size of 1 at which the graph was verified to be right.

    Such a guard is checked with 2 in place of each 1. An equation never counts as harmless, because
    that replacement would make sizes of 1 and 2 look equal.
    """
    return getattr(guard, "rel_op", None) != "==" and any(
        guard.free_symbols <= sizes.keys() and not guard.subs(sizes)
        for sizes in captured.verified_sizes
    )


def _require(condition: str, index: int, requirement: str, shape: str = "") -> str:
    """Return a statement that refuses the shape of input `index` unless `condition` holds.

    `requirement` is the message. `shape` lists C++ expressions, whose values are appended to it.
    """
    return f"if (!({condition})) asp_refuse({_message('shape', index, requirement)}, {{{shape}}});"


def _message(fault: str, index: int, requirement: str) -> str:
    """Return the message as a C++ string literal. `fault` is "dtype", "shape" or "layout"."""
    message = f"wrong {fault} for input {index}: {requirement}"
    return json.dumps(message.encode("ascii", "backslashreplace").decode())
