"""Has an exported model call asp's ops from C++, without the dispatcher or Python.

AOTInductor calls a C function that is named after an op, whatever the overload. So each overload
gets a twin op of its own name. The twin's function is compiled into the model, and only passes its
arguments to `asp_call_op` (csrc/bindings/torch_ops.h).
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from asp import _native
from asp._compat.ahead_of_time import argument_types, count_results, signature_of
from asp.ops.native import is_native

# By an argument's type: its C parameters, and the words that stand for it.
_PASSED = {
    "Tensor": ("AtenTensorHandle {0}", "uint64_t({0})"),
    "Optional[Tensor]": ("const AtenTensorHandle* {0}", "uint64_t({0} ? *{0} : nullptr)"),
    "int": ("int64_t {0}", "uint64_t({0})"),
    "bool": ("int32_t {0}", "uint64_t({0})"),
    "float": ("double {0}", "__builtin_bit_cast(uint64_t, {0})"),
    "str": ("const char* {0}", "uint64_t({0})"),
    "List[int]": ("const int64_t* {0}, int64_t {0}_count", "uint64_t({0}), uint64_t({0}_count)"),
}
_FUNCTION = """
const char* asp_call_op(int64_t, const char*, const uint64_t*, uint64_t*);
static __attribute__((noinline)) AOTITorchError aoti_torch_cpu_{twin}({parameters}) {{
  const uint64_t arguments[] = {{{words}}};
  uint64_t results[{count}];
  if (const char* failure = asp_call_op({interface}, "{name}", arguments, results))
    throw std::runtime_error(failure);
  {stores}
  return 0;
}}"""
_library = torch.library.Library("asp_exported", "FRAGMENT")
_functions: dict[Any, str] = {}


def use_twins(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if is_native(node.target):
            node.target = twin(node.target)


def shims() -> dict[Any, str]:
    """The function of every twin so far."""
    return dict(_functions)


@functools.cache
def twin(op: Any) -> Any:
    name = str(op).removeprefix("asp.").removesuffix(".default")
    own_name = f"asp_{name.replace('.', '_')}"
    _library.define(own_name + signature_of(op))
    own_op = getattr(torch.ops.asp_exported, own_name).default
    _library.impl(own_op, op, "CompositeExplicitAutograd")
    torch.library.register_fake(own_op, op, lib=_library)
    passed = [[each.format(own) for each in _PASSED[type]] for own, type in argument_types(op)]
    parameters, words = zip(*passed, strict=True)
    results = range(count_results(op))
    _functions[own_op] = _FUNCTION.format(
        twin=own_name,
        parameters=", ".join([*parameters, *(f"AtenTensorHandle* result{at}" for at in results)]),
        words=", ".join(words),
        count=len(results) or 1,
        interface=_native.extension.kernel_interface(),
        name=name,
        stores=" ".join(f"*result{at} = AtenTensorHandle(results[{at}]);" for at in results),
    ).lstrip()
    return own_op
