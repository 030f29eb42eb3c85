"""Lets an exported model call asp's ops straight from C++, without the dispatcher or Python.

AOTInductor calls a custom op directly if it is given a C function for the op, called a *shim*.
AOTInductor derives the shim's name from the op's name, and ignores the overload, so two overloads
would get the same shim. Each overload of asp's ops therefore gets an *alias*: an equivalent op
under a name of its own. The alias's shim is compiled into the model, and only forwards its
arguments to `asp_call_op` in csrc/bindings/torch_ops.h. That C function of asp's extension runs the
op with the given name.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from asp import _native
from asp._compat.library import argument_types, count_results, schema_without_name
from asp.ops.native import is_native

# For each type in an op's schema: the C parameters through which the shim receives the argument,
# and the 64-bit words in which `asp_call_op` takes it. `{0}` is the argument's name.
_C_ARGUMENTS = {
    "Tensor": ("AtenTensorHandle {0}", "uint64_t({0})"),
    "Optional[Tensor]": ("const AtenTensorHandle* {0}", "uint64_t({0} ? *{0} : nullptr)"),
    "int": ("int64_t {0}", "uint64_t({0})"),
    "bool": ("int32_t {0}", "uint64_t({0})"),
    "float": ("double {0}", "__builtin_bit_cast(uint64_t, {0})"),
    "str": ("const char* {0}", "uint64_t({0})"),
    "List[int]": ("const int64_t* {0}, int64_t {0}_count", "uint64_t({0}), uint64_t({0}_count)"),
}
# `asp_call_op` takes a version number of asp's ops (the *kernel interface*), the op's name, its
# arguments and room for its results. It returns an error message, or null on success.
_SHIM = """const char* asp_call_op(int64_t, const char*, const uint64_t*, uint64_t*);
static __attribute__((noinline)) AOTITorchError aoti_torch_cpu_{alias}({parameters}) {{
  const uint64_t arguments[] = {{{words}}};
  uint64_t results[{result_count}];
  if (const char* failure = asp_call_op({interface}, "{op}", arguments, results))
    throw std::runtime_error(failure);
  {store_results}
  return 0;
}}"""
# The aliases are defined in this namespace.
_library = torch.library.Library("asp_exported", "FRAGMENT")
SOURCES: dict[Any, str] = {}  # The C++ shim of every alias that has been defined so far.


def use_aliases(module: fx.GraphModule) -> None:
    """Replace each of asp's C++ ops in the module's graph by its alias."""
    for node in module.graph.nodes:
        if is_native(node.target):
            node.target = alias_of(node.target)
    module.recompile()


@functools.cache
def alias_of(op: Any) -> Any:
    """Define and return the alias of one overload of an op, and add its shim to `SOURCES`."""
    op_name = str(op).removeprefix("asp.").removesuffix(".default")
    alias_name = f"asp_{op_name.replace('.', '_')}"
    _library.define(alias_name + schema_without_name(op))
    alias = getattr(torch.ops.asp_exported, alias_name).default
    _library.impl(alias, op, "CompositeExplicitAutograd")
    torch.library.register_fake(alias, op, lib=_library)
    arguments, results = argument_types(op).items(), range(count_results(op))
    parameters = [_C_ARGUMENTS[type][0].format(name) for name, type in arguments]
    # For an op that returns nothing, AOTInductor passes one null pointer in place of the results.
    parameters += [f"AtenTensorHandle* result{i}" for i in results] or ["void* = nullptr"]
    SOURCES[alias] = _SHIM.format(
        alias=alias_name,
        parameters=", ".join(parameters),
        words=", ".join(_C_ARGUMENTS[type][1].format(name) for name, type in arguments),
        result_count=len(results) or 1,  # A C array cannot be empty.
        # With this number, the extension refuses a model that was compiled for other kernels.
        interface=_native.extension.kernel_interface(),
        op=op_name,
        store_results=" ".join(f"*result{i} = AtenTensorHandle(results[{i}]);" for i in results),
    )
    return alias
