"""Rewrite the products whose weight is sparse into `torch.ops.asp`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from asp import _native
from asp.compiler import eligibility
from asp.compiler.attention import is_attention, open_attention
from asp.compiler.dense_head import stream_if_large
from asp.compiler.dynamo import size_hint
from asp.compiler.fusion import fuse_epilogues
from asp.compiler.inputs import Inputs, graph_inputs, placeholder_of
from asp.compiler.sites import Options
from asp.compiler.sparsified import lower_sparsified
from asp.compiler.uses import (
    CHANGED_IN_GRAPH,
    Use,
    is_checkpoint,
    machine_reason,
    persistent_arguments,
    product_uses,
)
from asp.distributed import fsdp
from asp.graph.products import replace_node
from asp.kernels import choice, records
from asp.kernels.cuda import cusparselt
from asp.kernels.cuda.linear import trial
from asp.kernels.records import DENSE, Run
from asp.model import state

_MANY_TOKENS = 512


def lower(
    module: fx.GraphModule,
    values: Sequence[Any],
    kernels: str,
    sparse_weight_grad: bool,
    is_for_inductor: bool,
) -> list[Use]:
    """Change `module` in place. Returns every use of a weight, lowered or not."""
    graphs = list(_graphs(module, graph_inputs(module.graph, values)))
    for graph, inputs in graphs:
        lower_sparsified(graph.graph, inputs, kernels)
    uses = [use for graph, inputs in graphs for use in _uses(graph.graph, inputs, kernels)]
    # Every weight is looked at before the first race, which rotates through the similar ones.
    for use in uses:
        use.wants_kept_gradient = sparse_weight_grad and use.is_trained
        if use.wants_kept_gradient and (refusal := eligibility.policy_refusal(use.input.tensor)):
            raise ValueError(refusal)
        _find_obstacle(use, kernels)
    lowered: set[fx.Node] = set()
    for use in uses:
        if use.node in lowered:
            use.dense_run = Run(DENSE, "the product's other operand is the sparse one")
            continue
        use.dense_run = _dense_run(use, kernels)
        if use.dense_run is None:
            lowered.add(use.node)
        else:
            _report(use, use.dense_run.reason, kernels)

    # Last to first, so that each site's operands are still in the graph when it is replaced.
    for use in reversed(uses):
        if use.dense_run is None and use.site is not None:
            with use.node.graph.inserting_before(use.node):
                owner = placeholder_of(use.site.product.weight)
                options = Options(_how(use, kernels), owner, use.wants_kept_gradient)
                replacement = use.site.emit(options)
            replace_node(use.node, replacement)
        elif lowered and is_for_inductor and use.node not in lowered:
            stream_if_large(use)
    for graph, _ in graphs:
        fuse_epilogues(graph.graph)
        graph.recompile()
    return uses


def _graphs(module: fx.GraphModule, inputs: Inputs) -> Iterator[tuple[fx.GraphModule, Inputs]]:
    """The graph, and the bodies of its activation checkpoints."""
    yield module, inputs
    for node in module.graph.nodes:
        if is_checkpoint(node):
            body = module.get_submodule(node.args[0].target)
            assert isinstance(body, fx.GraphModule)
            parameters = [each for each in body.graph.nodes if each.op == "placeholder"]
            passed = zip(parameters, node.args[1:], strict=False)
            yield from _graphs(
                body, {inner: inputs[outer] for inner, outer in passed if outer in inputs}
            )


def _uses(graph: fx.Graph, inputs: Inputs, kernels: str) -> Iterator[Use]:
    for node in [node for node in graph.nodes if is_attention(node)]:
        hidden = []
        for origin in persistent_arguments(node, inputs):
            reason = machine_reason(node, origin.input.tensor)
            if origin.view is None:
                reason = reason or CHANGED_IN_GRAPH
            if origin.input.tensor.dim() == 2:
                hidden.append(
                    Use(node, origin.input, None if reason else origin.view, unsupported=reason)
                )
                _find_obstacle(hidden[-1], kernels)
        if any(use.is_watched and use.obstacle is None for use in hidden):
            open_attention(node)
        else:
            yield from hidden
    for node in list(graph.nodes):
        yield from product_uses(node, inputs)


def _find_obstacle(use: Use, kernels: str) -> None:
    if use.view is None or kernels == "dense":
        return
    if (
        kernels == "auto"
        and use.site is not None
        and not use.wants_kept_gradient
        and all(choice.is_too_small(use.view.numel(), count) for count in _token_counts(use))
    ):
        return  # stays dense whatever it holds, so calls need not pay for watching it
    use.obstacle = eligibility.obstacle(use.input.tensor, use.view, use.dtype, use.is_trained)
    use.is_watched = use.input.is_persistent


def _dense_run(use: Use, kernels: str) -> Run | None:
    """Why the use stays dense; None to lower it."""
    reason = choice.TURNED_OFF.reason if kernels == "dense" else use.obstacle
    reason = reason or eligibility.exclusion(use.input.tensor) or use.unsupported
    if reason is not None:
        return Run(DENSE, reason)
    assert use.site is not None
    if use.wants_kept_gradient:
        return None  # which entries get a gradient must not depend on a race
    runs, weight, how = [], use.site.weight, _how(use, kernels)
    for tokens in _token_counts(use):
        if cusparselt.serves(weight):
            runs.append(trial(weight, use.dtype, tokens, how))
        else:
            runs.append(choice.choose(use.site.operation, weight, None, use.dtype, tokens, how))
        if runs[-1].kernel != DENSE:
            return None
    records.record_of(use.site.weight).drop_packed()
    return runs[0]


def _token_counts(use: Use) -> list[int]:
    """With dynamic shapes the op chooses at run time, so it is enough that sparse can win."""
    assert use.site is not None
    tokens = use.site.tokens
    now = max(1, size_hint(tokens, unknown=_MANY_TOKENS))
    return [now] if isinstance(tokens, int) else [now, max(now, _MANY_TOKENS)]


def _how(use: Use, kernels: str) -> str:
    if kernels == "sparse":
        return choice.FORCED
    return choice.TRAINING if use.is_trained else choice.AUTO


def _report(use: Use, reason: str, kernels: str) -> None:
    """A masked layer that stays dense against the user's expectation must not do so in silence."""
    parameter = fsdp.sharded_behind().get(id(use.input.tensor), use.input.tensor)
    if (
        kernels == "dense"
        or not eligibility.is_masked(parameter)
        or eligibility.exclusion(parameter)
    ):
        return
    if reason == choice.NOT_SPARSE.reason:
        choice.warn_if_pattern_lost(parameter)
        return
    mask = state.masked_parameters()[id(parameter)][1]
    if parameter is use.input.tensor and not use.is_watched:  # nothing has looked at it yet
        mask.warn_if_lost(parameter, "runs dense")
    if kernels == "sparse" and not reason.startswith("cuSPARSELt"):  # that has warned
        raise RuntimeError(
            f'kernels="sparse", but {mask.name!r} cannot run sparse: {reason}. '
            'Use kernels="auto" to leave such layers dense.'
        )
    elif reason == _native.missing:
        warnings.warn(f"the model runs dense: {reason}.", stacklevel=2)
