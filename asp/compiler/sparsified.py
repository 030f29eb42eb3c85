"""Lower the products that consume a result of `asp.training`'s sparsifying functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from asp._compat.dynamo import example_value, is_transformed
from asp._native import has_memory
from asp.backends.cpu import CPU
from asp.backends.devices import backend_for
from asp.compiler import mask_lookup
from asp.compiler.match import Unsupported, require_linear
from asp.compiler.rewrite import replace_linear
from asp.compiler.weights import Scope, is_written, origin_of
from asp.graph.matmuls import CASTS, Matmul, is_transpose, matmuls_of, operation_name
from asp.masks.checks import calculate_density, holds
from asp.masks.pattern import MASK_2D_BEST, NM
from asp.training import ops

Inputs = Mapping[fx.Node, Any]  # the graph's, with their values
_KEEPS_ZEROS = (*CASTS, "relu", "gelu", "silu", "tanh", "abs", "neg", "square", "detach", "dropout")
_SCALINGS = ("mul", "imul", "truediv", "itruediv", "div")
_RESHAPES = ("view", "reshape", "flatten", "unsqueeze", "squeeze")


def lower_sparsified(scope: Scope, inputs: Inputs, kernels: str) -> None:
    for node in list(scope.module.graph.nodes):
        if node.target is ops.sparsifying_linear:
            node.update_arg(len(node.args) - 1, kernels)
        # Of a matmul's two readings, the first has the weight on the right, as a linear does.
        product = next(matmuls_of(node), None)
        if product is not None and kernels != "dense" and _takes_sparsified(product, scope, inputs):
            options = (
                example_value(node).dtype,
                _is_sparsified(product.weight, inputs),
                True,
                kernels,
            )
            replace_linear(
                product, lambda *operands, rest=options: ops.sparsifying_linear(*operands, *rest)
            )


def _takes_sparsified(product: Matmul, scope: Scope, inputs: Inputs) -> bool:
    output = example_value(product.node)
    if product.operation.startswith("conv") or not isinstance(output, Tensor):
        return False
    if not any(_is_sparsified(each, inputs) for each in (product.weight, product.input)):
        return False
    origin = origin_of(product.weight, scope)
    if origin is not None and mask_lookup.mask_of(origin[0].parameter):
        return False  # a pruned weight need not be packed on every call
    try:
        require_linear(product)
    except Unsupported:
        return False
    return not (output.is_nested or is_transformed(output))


def _is_sparsified(node: Any, inputs: Inputs) -> bool:
    """Whether the node's zeros are 2:4 both ways.

    On the CPU packing checks that on every call, so a good guess will do. On a GPU nothing does.
    """
    value = example_value(node) if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or value.dim() == 0 or not value.is_floating_point():
        return False
    may_guess = value.is_cpu and backend_for(value) is CPU
    if not may_guess and is_written(node):
        return False
    if node.target is ops.sparsify:
        return True
    if node.target is ops.sparsify_like:
        return may_guess or _is_sparsified(node.args[1], inputs)
    if node in inputs:  # sparsified outside this graph
        return may_guess and _has_pattern(inputs[node])
    operation = operation_name(node).removesuffix("_")
    if operation in _SCALINGS and may_guess:  # zero times inf is not zero
        operands = node.args[:2]
    elif operation in _KEEPS_ZEROS + _RESHAPES:
        operands = node.args[:1]
    else:
        return value.dim() == 2 and is_transpose(node) and _is_sparsified(node.args[0], inputs)
    return any(_is_sparsified(each, inputs) and _has_rows_of(each, value) for each in operands)


def _has_rows_of(node: Any, value: Tensor) -> bool:
    own = example_value(node)
    return statically_known_true(
        sym_eq((own.numel(), own.shape[-1]), (value.numel(), value.shape[-1]))
    )


def _has_pattern(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) or tensor.dim() < 2 or not has_memory(tensor):
        return False
    rows = tensor.flatten(0, -2)
    return 0.25 < calculate_density(rows) <= 0.5 and holds(rows, NM(2, 4, MASK_2D_BEST), 1)
