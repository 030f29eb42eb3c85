"""A large dense weight times one token, as in a language model's output head.

With the other layers sparse, it can take a third of each token's time. The product only has to
read memory, and Inductor's own loop does that at full bandwidth where a BLAS may not.
"""

from __future__ import annotations

from typing import Any

import torch

from asp.compiler.match import Match
from asp.compiler.rewrite import replace_linear
from asp.graph.products import products

aten = torch.ops.aten
_FEWEST_BYTES = 16 << 20


def sum_rows_if_large(match: Match) -> None:
    if match.view is None or match.product is None or match.product.operation != "linear":
        return
    weight, output = match.view.of(match.weight.parameter), match.output
    if (
        isinstance(match.tokens, int)
        and match.tokens == 1
        and weight.nbytes >= _FEWEST_BYTES
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.dtype == output.dtype == torch.float32
        and not output.requires_grad
    ):
        replace_linear(next(products(match.node)), _sum_rows)  # its input may have been replaced


def _sum_rows(x: Any, weight: Any, bias: Any) -> Any:
    y = aten.sum.dim_IntList(aten.mul.Tensor(aten.unsqueeze.default(x, -2), weight), [-1])
    return y if bias is None else aten.add.Tensor(y, bias)
