"""The compiler: match, plan, rewrite, fuse. It takes Dynamo's graphs and `torch.export`'s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from asp.compiler.decompose_attention import is_attention, open_attention
from asp.compiler.dense_head import sum_rows_if_large
from asp.compiler.fuse import format_of, fuse, is_sparse_product
from asp.compiler.fuse_qkv import join_linears
from asp.compiler.lower_sdpa import lower_attention
from asp.compiler.match import Match, match, match_node
from asp.compiler.packed_copies import track
from asp.compiler.plan import Options, Plan, examine, plan
from asp.compiler.rewrite import Supplies, rewrite
from asp.compiler.sparsified import lower_sparsified
from asp.compiler.weights import Scope, is_written, scopes_of
from asp.inference.read_only import READ_ONLY_MESSAGE, read_only


def lower(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, is_for_inductor: bool
) -> tuple[dict[Match, Plan], Supplies]:
    """Change `module` in place. Returns a plan for each product with a weight, and the new tensors.

    `inputs` are the placeholders' values; the graph of an `ExportedProgram.module()` needs none.
    """
    scopes = scopes_of(module, inputs)
    track(weight.parameter for weight in scopes[0].weights.values())
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for scope in scopes:
        _refuse_writes_to_packed(scope.module.graph)
        lower_sparsified(scope, values, options.tuning)
        _open_sparse_attention(scope, options)

    plans = plan([each for scope in scopes for each in match(scope)], options)
    lowered = {each.node for each in plans if plans[each].is_lowered}
    supplies = rewrite(scopes[0], plans)
    if is_for_inductor and any(map(is_sparse_product, module.graph.nodes)):
        for each in plans:
            if each.node not in lowered:
                sum_rows_if_large(each)
    for scope in scopes:
        if any(
            format and format.is_quantized for format in map(format_of, scope.module.graph.nodes)
        ):
            lower_attention(scope.module.graph, options.tuning)
        fuse(scope.module.graph)
        join_linears(scope.module.graph)
        scope.module.recompile()
    return plans, supplies


def _open_sparse_attention(scope: Scope, options: Options) -> None:
    for node in list(filter(is_attention, scope.module.graph.nodes)):
        if any(not examine(each, options).runs for each in match_node(scope, node)):
            open_attention(node)


def _refuse_writes_to_packed(graph: fx.Graph) -> None:
    """In a graph, a packed layer's `weight` is a copy that is made for the occasion."""
    if any(map(is_written, graph.find_nodes(op="call_function", target=read_only))):
        raise RuntimeError(READ_ONLY_MESSAGE)
