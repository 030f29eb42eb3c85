"""Speeds up a large dense linear on very few tokens, such as a language model's output head.

Once the other layers are sparse, the head can take a third of the time for each token. Its speed is
limited by reading the weight. Written as a multiplication and a sum, it becomes a loop of
Inductor's own, which reads at full memory bandwidth where a BLAS library may not.
"""

from __future__ import annotations

import torch
from torch import fx

from asp.compiler.match import Match
from asp.compiler.rewrite import Proxy, replace_matmul
from asp.graph.matmuls import matmuls_of

aten = torch.ops.aten
_MIN_BYTES = 16 << 20
_MAX_TOKENS = 3  # The loop reads the whole weight once for each token, so it loses beyond this.


def speed_up_dense_head(match: Match) -> None:
    """Rewrite a linear that stays dense, if it is large and may be called with a single token."""
    if match.view is None or match.matmul is None or match.matmul.operation != "linear":
        return
    weight, output = match.view.of(match.weight.parameter), match.output
    is_static = isinstance(match.tokens, int)
    if not (
        weight.nbytes >= _MIN_BYTES
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.dtype == output.dtype == torch.float32
        and not output.requires_grad
        # Dynamo compiles a separate static graph for one token. An export, which holds its weights
        # as attributes, has one graph for all token counts.
        and (match.tokens == 1 if is_static else match.weight.node.op == "get_attr")
    ):
        return

    def emit_op(x: Proxy, weight: Proxy, bias: Proxy) -> Proxy:
        y = _multiply_and_sum(x, weight) if is_static else _choose_at_run_time(match, x, weight)
        return y if bias is None else aten.add.Tensor(y, bias)

    # Read the node again, because `rewrite` may have replaced the input that `match.matmul` holds.
    replace_matmul(next(matmuls_of(match.node)), emit_op)


def _multiply_and_sum(x: Proxy, weight: Proxy) -> Proxy:
    return aten.sum.dim_IntList(aten.mul.Tensor(aten.unsqueeze.default(x, -2), weight), [-1])


def _choose_at_run_time(match: Match, x: Proxy, weight: Proxy) -> Proxy:
    """Add a `torch.cond` that uses the loop for few tokens, and an ordinary linear for more."""
    assert match.view is not None
    branches = {
        "asp_sum_rows": lambda x, weight: (_multiply_and_sum(x, weight),),
        "asp_linear": lambda x, weight: (aten.linear.default(x, weight),),
    }
    for name, branch in branches.items():
        match.scope.module.add_module(name, fx.symbolic_trace(branch))
    add_node = x.tracer.create_proxy
    has_few_tokens = aten.sym_numel.default(x) <= _MAX_TOKENS * match.view.shape[1]
    subgraphs = (add_node("get_attr", name, (), {}) for name in branches)
    arguments = (has_few_tokens, *subgraphs, (x, weight))
    return add_node("call_function", torch.ops.higher_order.cond, arguments, {})[0]
