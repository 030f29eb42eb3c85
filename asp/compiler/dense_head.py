"""A large dense weight times one token, as in a language model's output head.

With the other layers sparse, it can take a third of each token's time. The product only has to
read memory, and Inductor's own loop does that at full bandwidth where a BLAS may not.
"""

from __future__ import annotations

import torch

from asp.compiler.dynamo import example_value
from asp.compiler.uses import Use
from asp.graph.products import replace_node

aten = torch.ops.aten
_FEWEST_BYTES = 16 << 20


def stream_if_large(use: Use) -> None:
    if use.site is None or use.site.product.operation != "linear":
        return
    product, weight, output = use.site.product, use.site.weight, example_value(use.node)
    if not (
        isinstance(use.site.tokens, int)
        and use.site.tokens == 1
        and weight.nbytes >= _FEWEST_BYTES
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.dtype == output.dtype == torch.float32
        and not output.requires_grad
    ):
        return
    call = use.node.graph.call_function
    with use.node.graph.inserting_before(use.node):
        x = call(aten.unsqueeze.default, (product.input, -2))
        y = call(aten.sum.dim_IntList, (call(aten.mul.Tensor, (x, product.weight)), [-1]))
        if product.bias is not None:
            y = call(aten.add.Tensor, (y, product.bias))
    replace_node(use.node, y)
