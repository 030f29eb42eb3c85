"""Lower the products that consume a result of `asp.training`'s sparsifying functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from asp.compiler import eligibility
from asp.compiler.dynamo import example_value, is_transformed
from asp.compiler.inputs import Inputs, is_written, origin_of
from asp.compiler.sites import LinearSite, NoKernel, Options, check_linear
from asp.graph.products import CASTS, Product, is_transpose, operation_name, products, replace_node
from asp.kernels import choice
from asp.kernels.cuda import cusparselt
from asp.kernels.linear import LINEAR
from asp.masks.checks import calculate_density, holds
from asp.masks.pattern import MASK_2D_BEST, NM
from asp.training import ops

_HOW = {"auto": choice.TRAINING, "sparse": choice.FORCED, "dense": choice.NEVER}
_KEEPS_ZEROS = (*CASTS, "relu", "gelu", "silu", "tanh", "abs", "neg", "square", "detach", "dropout")
_SCALINGS = ("mul", "imul", "truediv", "itruediv", "div")
_RESHAPES = ("view", "reshape", "flatten", "unsqueeze", "squeeze")


@dataclass
class _SparsifiedSite(LinearSite):
    is_weight: bool

    def _linear(self, x: fx.Node, weight: fx.Node, bias: Any, options: Options) -> fx.Node:
        dtype = example_value(self.product.node).dtype
        arguments = (x, weight, bias, dtype, self.is_weight, True, options.how)
        return self._call(ops.sparsifying_linear, *arguments)


def lower_sparsified(graph: fx.Graph, inputs: Inputs, kernels: str) -> None:
    for node in list(graph.nodes):
        if node.target is ops.sparsifying_linear:
            node.update_arg(len(node.args) - 1, _HOW[kernels])
        # Of a matmul's two readings, the first has the weight on the right, as a linear does.
        product = next(products(node), None)
        site = None if product is None or kernels == "dense" else _site(product, inputs)
        if site is not None:
            with graph.inserting_before(node):
                replacement = site.emit(Options(_HOW[kernels], None, False))
            replace_node(node, replacement)


def _site(product: Product, inputs: Inputs) -> _SparsifiedSite | None:
    weight, output = example_value(product.weight), example_value(product.node)
    if product.operation.startswith("conv") or not isinstance(output, Tensor):
        return None
    is_weight = _is_sparsified(product.weight, inputs)
    if not (is_weight or _is_sparsified(product.input, inputs)):
        return None
    origin = origin_of(product.weight, inputs)
    if origin is not None and eligibility.is_masked(origin.input.tensor):
        return None  # a pruned weight need not be packed on every call
    if output.is_nested or is_transformed(output):
        return None
    try:
        check_linear(product, weight)
    except NoKernel:
        return None
    return _SparsifiedSite(
        product, LINEAR, weight.t() if product.input_dim == -2 else weight, 0, is_weight
    )


def _is_sparsified(node: Any, inputs: Inputs) -> bool:
    """Whether the node's zeros are 2:4 both ways.

    On the CPU packing checks that on every call, so a good guess will do. On a GPU nothing does.
    """
    value = example_value(node) if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or value.dim() == 0 or not value.is_floating_point():
        return False
    may_guess = not cusparselt.serves(value)
    if not may_guess and is_written(node):
        return False
    if node.target is ops.sparsify:
        return True
    if node.target is ops.sparsify_like:
        return may_guess or _is_sparsified(node.args[1], inputs)
    if node in inputs:  # sparsified outside this graph
        return may_guess and not inputs[node].is_persistent and _has_pattern(inputs[node].tensor)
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
    rows = tensor.flatten(0, -2)
    return 0.25 < calculate_density(rows) <= 0.5 and holds(rows, NM(2, 4, MASK_2D_BEST), 1)
