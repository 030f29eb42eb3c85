"""A large dense weight times one token, as in a language model's output head.

With the other layers sparse, it can take a third of each token's time. The product only has to
read memory, and Inductor's own loop does that at full bandwidth where a BLAS may not.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import fx

from asp.compiler.match import Match
from asp.compiler.rewrite import replace_linear
from asp.graph.matmuls import matmuls_of

aten = torch.ops.aten
_FEWEST_BYTES = 16 << 20
_MOST_TOKENS = 3  # the loop reads the weight once for each


def sum_rows_if_large(match: Match) -> None:
    if match.view is None or match.product is None or match.product.operation != "linear":
        return
    weight, output = match.view.of(match.weight.parameter), match.output
    if not (
        weight.nbytes >= _FEWEST_BYTES
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.dtype == output.dtype == torch.float32
        and not output.requires_grad
    ):
        return
    product = next(matmuls_of(match.node))  # its input may have been replaced
    if isinstance(match.tokens, int):
        if match.tokens == 1:
            replace_linear(product, functools.partial(_with_bias, _sum_rows))
    elif match.weight.node.op == "get_attr":  # Dynamo would make a graph of its own for one token
        by_size = functools.partial(_by_size, match.scope.module, weight.shape[1])
        replace_linear(product, functools.partial(_with_bias, by_size))


def _with_bias(multiply: Any, x: Any, weight: Any, bias: Any) -> Any:
    y = multiply(x, weight)
    return y if bias is None else aten.add.Tensor(y, bias)


def _sum_rows(x: Any, weight: Any) -> Any:
    return aten.sum.dim_IntList(aten.mul.Tensor(aten.unsqueeze.default(x, -2), weight), [-1])


def _by_size(module: fx.GraphModule, inputs: int, x: Any, weight: Any) -> Any:
    """One graph for all sizes has to choose as it runs."""
    ways = {
        "asp_sum_rows": lambda x, weight: (_sum_rows(x, weight),),
        "asp_linear": lambda x, weight: (aten.linear.default(x, weight),),
    }
    for name, way in ways.items():
        module.add_module(name, fx.symbolic_trace(way))
    proxy = x.tracer.create_proxy
    is_few = operator.le(aten.sym_numel.default(x), _MOST_TOKENS * inputs)
    branches = (proxy("get_attr", name, (), {}) for name in ways)
    return proxy(
        "call_function", torch.ops.higher_order.cond, (is_few, *branches, (x, weight)), {}
    )[0]
