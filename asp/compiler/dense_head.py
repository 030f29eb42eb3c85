"""Speeds up a large dense linear on very few tokens, such as a language model's output head.

Once the other layers are sparse, the head can take a third of the time for each token. The head's
speed is limited by reading its weight, and a BLAS library may not read at full memory bandwidth. So
this file rewrites the linear as a broadcast multiplication and a sum. Inductor compiles those into
a loop that does reach the full bandwidth.

A `Match` is a matmul node together with its weight. Its `view` gives the weight as [outputs,
inputs], and `tokens` is the number of input rows. Calling an op on a `Proxy` adds a graph node.
"""

from __future__ import annotations

import torch
from torch import fx

from asp.compiler.match import Match
from asp.compiler.rewrite import Proxy, replace_matmul
from asp.graph.matmuls import matmuls_of

aten = torch.ops.aten
_MIN_WEIGHT_BYTES = 16 << 20
_MAX_TOKENS = 3  # The loop reads the whole weight for each token, so with more, BLAS is faster.


def speed_up_dense_head(match: Match) -> None:
    """Rewrite a linear that stays dense, if it is large and may be called with a single token."""
    # `view` is None if asp cannot rewrite the node. `matmul`, which holds the node's operands, is
    # also None if the matmul is inside a fused attention op.
    if match.view is None or match.matmul is None or match.matmul.operation != "linear":
        return
    weight, output = match.view.of(match.weight.parameter), match.output
    is_static = isinstance(match.tokens, int)
    if not (
        weight.nbytes >= _MIN_WEIGHT_BYTES
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.dtype == output.dtype == torch.float32
        and not output.requires_grad
        # Dynamo compiles a separate static graph for one token, so its dynamic graphs never see a
        # single token. An exported graph serves all token counts. It is recognised by holding its
        # weights as attributes.
        and (match.tokens == 1 if is_static else match.weight.node.op == "get_attr")
    ):
        return

    def emit_op(x: Proxy, weight: Proxy, bias: Proxy) -> Proxy:
        y = _multiply_and_sum(x, weight) if is_static else _choose_at_run_time(match, x, weight)
        return y if bias is None else aten.add.Tensor(y, bias)

    # If the node before this one has been replaced by a sparse op, `match.matmul` still has the old
    # node as its input. So `matmuls_of` reads the operands again. `emit_op` builds the replacement.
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
    # `match.scope.module` is the `GraphModule` that holds the matmul's node.
    for name, branch in branches.items():
        match.scope.module.add_module(name, fx.symbolic_trace(branch))
    add_node = x.tracer.create_proxy
    has_few_tokens = aten.sym_numel.default(x) <= _MAX_TOKENS * match.view.shape[1]
    subgraphs = (add_node("get_attr", name, (), {}) for name in branches)
    arguments = (has_few_tokens, *subgraphs, (x, weight))
    return add_node("call_function", torch.ops.higher_order.cond, arguments, {})[0]
