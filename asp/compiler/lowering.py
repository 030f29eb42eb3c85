"""Runs the compiler's passes on a graph from Dynamo or from `torch.export`.

To *lower* a matmul is to replace it by one of asp's ops, which takes a *packed* weight: a compact
copy that a sparse kernel reads. A `Match` is a matmul node together with its weight, and its `Plan`
holds the chosen kernels. A *scope* is the outermost graph or an activation checkpoint's subgraph.

1. match.py finds the matmuls with a weight.
2. plan.py chooses the sparse or the dense kernel for each of them.
3. rewrite.py lowers those that run sparse.
4. fuse.py and fuse_qkv.py merge neighbouring nodes into asp's ops.
5. convolution_memory.py chooses the memory formats of convolutions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from asp.compiler.convolution_memory import arrange_memory
from asp.compiler.decompose_attention import decompose_attention, is_attention
from asp.compiler.dense_head import speed_up_dense_head
from asp.compiler.fuse import format_of, fuse, is_packed_matmul
from asp.compiler.fuse_qkv import fuse_qkv
from asp.compiler.lower_layer_norm import lower_layer_norm
from asp.compiler.lower_sdpa import lower_sdpa
from asp.compiler.match import Match, match_node
from asp.compiler.packed_copies import track
from asp.compiler.plan import Options, Plan, plan_all, plan_without_timing
from asp.compiler.rewrite import AddedTensors, rewrite
from asp.compiler.sparsified import lower_sparsified
from asp.compiler.weights import Scope, is_written, scopes_of
from asp.inference.read_only import READ_ONLY_MESSAGE, read_only


def lower(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, is_for_inductor: bool
) -> tuple[dict[Match, Plan], AddedTensors]:
    """Rewrite `module` in place. Return each matmul's plan, and the new tensors that it reads.

    `inputs` are the values of the graph's placeholders. They may be left empty if the graph holds
    its weights as attributes, as that of `ExportedProgram.module()` does. `is_for_inductor` says
    whether Inductor will compile the result.
    """
    scopes = scopes_of(module, inputs)
    # Register the weights with the cache of packed copies. `scopes[0]` is the outermost graph.
    track(weight.parameter for weight in scopes[0].weights.values())
    matches: list[Match] = []
    for scope in scopes:
        graph = scope.module.graph
        # A layer that `asp.pack` has converted has no dense weight. Its `weight` attribute returns
        # a temporary copy, marked by the op `read_only`. A write to that copy would be lost.
        if any(map(is_written, graph.find_nodes(op="call_function", target=read_only))):
            raise RuntimeError(READ_ONLY_MESSAGE)
        # The layers of `asp.training` prune their weight or their input to 2:4 anew on each call.
        # Their matmuls are lowered by a separate pass.
        lower_sparsified(scope, options.kernels)
        _decompose_sparse_attention(scope, options)
        matches += [match for node in graph.nodes for match in match_node(scope, node)]

    plans = plan_all(matches, options)
    lowered = {match.node for match in matches if plans[match].is_lowered}
    added = rewrite(scopes[0], plans)
    if is_for_inductor and any(map(is_packed_matmul, module.graph.nodes)):
        for match in matches:
            if match.node not in lowered:
                # If this is a large linear on a single input row, such as an LM's head in decoding,
                # it becomes a multiplication and a sum, for Inductor to compile.
                speed_up_dense_head(match)
    for scope in scopes:
        graph = scope.module.graph
        # Quantized linears are so fast that attention and layer norms take much of the time.
        if any(format and format.is_quantized for format in map(format_of, graph.nodes)):
            # These passes may replace those ops by asp's own CPU kernels.
            lower_sdpa(graph, options.kernels)
            if options.kernels != "dense":
                lower_layer_norm(graph)
        arrange_memory(graph, convolutions=fuse(graph))
        fuse_qkv(graph)
        scope.module.recompile()
    return plans, added


def _decompose_sparse_attention(scope: Scope, options: Options) -> None:
    """Split each fused op, such as `nn.MultiheadAttention`'s, if a linear in it may run sparse."""
    for node in list(filter(is_attention, scope.module.graph.nodes)):
        matches = match_node(scope, node)
        # A plan `needs_timing` if nothing has ruled out a sparse kernel.
        if any(plan_without_timing(match, options).needs_timing for match in matches):
            decompose_attention(node)
