"""Rewrites a text encoder's graph so that it computes only the real tokens of a padded batch.

Most of an encoder is *token-wise*: a linear, a layer norm or an activation treats each token by
itself. Such nodes give the same results on the *unpadded* batch, which is one row with the real
tokens of all the sequences. So does attention, with a kernel that knows where each sequence starts.

    padded    [a b c _]        unpadded    [a b c d e]        padded again    [a b c c]
              [d e _ _]                                                       [d e e e]

Any other node, such as pooling, gets its operands padded again, with copies of a real token. The
graph's inputs and outputs therefore keep their shapes.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from asp import _native
from asp._compat.library import op_namespace
from asp.compiler.fuse import format_of
from asp.compiler.lower_sdpa import lower_sdpa
from asp.exporting.token_layouts import BATCH, TOKENS, Layouts, Probe
from asp.graph.matmuls import operation_name

aten = torch.ops.aten
_LINEARS = ("linear", *(f"packed_linear{fusion}" for fusion in ("", "_add", "_pair", "_triple")))
# Besides pointwise ops, these are token-wise if their operands and their results keep the tokens.
_TOKEN_WISE = (
    *(*_LINEARS, "layer_norm", "rms_norm", "mean", "embedding", "dropout", "to", "type_as"),
    *("contiguous", "alias", "detach", "transpose", "permute", "unsqueeze", "select", "slice"),
    *("unbind", "split", "split_with_sizes", "chunk", "cat", "view", "reshape", "expand"),
)
_TO_THE_END = 2**31  # Tracing turns the open end of a slice into a number above this.
# In the computation of a mask, an integer up to this is taken for the index of a dimension. A
# larger one may be the size of a window.
_MAX_DIMS = 4
_MASKED = -1e4  # Adding this to an attention score, or less, hides the key.
# How far a rewritten graph's outputs may be from the original's. Quantizing and 16-bit floats
# amplify differences in rounding.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 3e-2


def without_padding(module: fx.GraphModule, example: Mapping[str, Tensor]) -> fx.GraphModule | None:
    """Return a version of the graph that skips padding, or None if padding affects its results.

    `example` holds the graph's inputs by name: `input_ids`, `attention_mask` and the like.
    """
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    lower_sdpa(result.graph, "sparse")  # "sparse" picks asp's attention kernel without timing it.
    try:
        layouts = Layouts(result, example)
        rewriter = _Rewriter(result.graph, layouts, list(example).index("attention_mask"))
        rewriter.run()
        result.graph.eliminate_dead_code()
        result.recompile()
        is_right = _ignores_padding(result, layouts.probes[-1], rewriter.sources.node)
        return result if is_right and _gives_same_results(result, layouts.probes[-1]) else None
    except (RuntimeError, IndexError):  # The model does not run on batches like the probes.
        return None


def _ignores_padding(module: fx.GraphModule, probe: Probe, sources: fx.Node) -> bool:
    """Tell whether the results stay exactly the same if the padding is filled with other values."""
    usual = fx.Interpreter(module, garbage_collect_values=False)
    expected = usual.run(*probe.inputs.values())
    # The node `sources` says which real token each padded position copies.
    filling = {sources: usual.env[sources] * probe.is_real} if sources in usual.env else {}
    inputs = probe.inputs | {"input_ids": probe.inputs["input_ids"] * probe.is_real}
    actual = fx.Interpreter(module).run(*inputs.values(), initial_env=filling)
    pairs = zip(actual, expected, strict=True)
    return all(torch.equal(probe.at_real_tokens(x), probe.at_real_tokens(y)) for x, y in pairs)


def _gives_same_results(module: fx.GraphModule, probe: Probe) -> bool:
    """Compare the rewritten graph with the original's outputs, and with itself on one row alone."""
    formats = filter(None, map(format_of, module.graph.nodes))
    is_rounded = any(format.is_quantized for format in formats) or any(
        torch.is_tensor(x) and x.dtype in (torch.float16, torch.bfloat16)
        for x in probe.values.values()
    )
    tolerance = _LOW_PRECISION_TOLERANCE if is_rounded else _TOLERANCE

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        return bool((actual.double() - expected).norm() <= tolerance * expected.double().norm())

    length, outputs = int(probe.is_real[0].sum()), module(*probe.inputs.values())
    first_row = module(*(x[:1, :length].contiguous() for x in probe.inputs.values()))
    originals = probe.values[module.graph.output_node().name]
    return all(
        is_close(probe.at_real_tokens(output), probe.at_real_tokens(original))
        and is_close(output[tuple(map(slice, alone.shape))], alone)
        for output, original, alone in zip(outputs, originals, first_row, strict=True)
    )


def _name(node: fx.Node) -> str:
    """Return the name of the op of torch or of asp that the node calls."""
    is_asps = op_namespace(node.target) == "asp"
    return str(node.target).split(".")[1] if is_asps else operation_name(node)


class _Rewriter:
    """Replaces each token-wise node by its *twin*, which does the same on the unpadded batch.

    New nodes are written as calls on `fx.Proxy` objects, which add them to the graph.
    """

    def __init__(self, graph: fx.Graph, layouts: Layouts, mask_index: int) -> None:
        self._graph, self._layouts, self._nodes = graph, layouts, list(graph.nodes)
        self._proxy: Any = GraphAppendingTracer(graph).proxy
        self._twins: dict[fx.Node, fx.Node] = {}  # The unpadded version of each original node.
        self._padded_again: dict[fx.Node, fx.Node] = {}
        inputs = list(graph.find_nodes(op="placeholder"))
        # The attention mask, and what is computed from it without the tokens. Pooling multiplies by
        # such a mask, and relies on the zeros that it leaves at the padding.
        others = [node for node in inputs if node is not inputs[mask_index]]
        self._masks = _descendants([inputs[mask_index]]) - _descendants(others)
        with graph.inserting_before(inputs[-1].next):
            is_real = self._proxy(inputs[mask_index]) != 0
            # A row that is all padding keeps its first token, so that no sequence is empty.
            is_first = aten.cumsum(aten.ones_like(is_real), 1) == 1
            is_real = is_real | (is_first & ~aten.any(is_real, 1, True))
            found = aten.nonzero(is_real)
            # The row and the column of each real token in the padded batch.
            self._rows, self._columns = aten.select(found, 1, 0), aten.select(found, 1, 1)
            self._count = aten.sym_size.int(found, 0)
            aten._assert_scalar(self._count >= 1, "the batch is empty")
            ends = aten.cumsum(lengths := aten.sum(is_real, [1]), 0)
            self._starts = aten.constant_pad_nd(ends, [1, 0])
            # For each padded position, the index of the real token whose values it gets.
            within_row = aten.clamp_min(aten.cumsum(is_real, 1) - 1, 0)
            self.sources = aten.unsqueeze(ends - lengths, 1) + within_row

    def run(self) -> None:
        # Only linears and the nodes after them are replaced. An earlier node may compute a mask,
        # whose values at the padding matter.
        replaced: set[fx.Node] = set()
        for node in self._nodes:
            follows_linear = not replaced.isdisjoint(node.all_input_nodes)
            if (follows_linear or _name(node) in _LINEARS) and self._is_token_wise(node):
                with self._graph.inserting_before(node):
                    self._unpadded(node)
                replaced.add(node)
        for node in self._nodes:
            operands = [operand for operand in node.all_input_nodes if operand in replaced]
            if operands and _name(node) == "_assert_tensor_metadata":
                self._graph.erase_node(node)  # It would need the padded tensor.
            elif node not in replaced:
                with self._graph.inserting_before(node):
                    for operand in operands:
                        node.replace_input_with(operand, self._padded(operand))
        for node in filter(replaced.__contains__, reversed(self._nodes)):
            self._graph.erase_node(node)

    def _is_token_wise(self, node: fx.Node) -> bool:
        layouts, name = self._layouts, _name(node)
        if node.op != "call_function" or (dim := layouts.token_dim(node)) is None:
            return False
        if (layouts.shape(node) or [1])[0] != BATCH:  # It is the same for every sequence.
            return False
        if name == "attention":
            has_tokens = all(layouts.token_dim(x) == 2 for x in node.args[:3])  # type: ignore[arg-type]
            return has_tokens and self._is_causal(node) is not None
        if node.target is operator.getitem:
            return self._is_token_wise(node.all_input_nodes[0])
        if name not in _TOKEN_WISE and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return False
        if name == "slice" and node.args[1] in (0, dim) and not _is_whole(node):
            return False
        return all(map(self._is_valid_operand, node.all_input_nodes))

    def _is_valid_operand(self, node: fx.Node) -> bool:
        """Tell whether the node is constant, or has a counterpart for the unpadded batch."""
        if node in self._masks:
            return False
        if (shape := self._layouts.shape(node)) is None:
            return type(self._layouts.value(node)) is int and self._layouts.number(node) is not None
        is_constant = all(isinstance(size, int) for size in shape)
        return is_constant or self._layouts.token_dim(node) is not None

    def _unpadded(self, node: fx.Node) -> Any:
        """Return the counterpart of a node for the unpadded batch. A constant is its own."""
        layouts = self._layouts
        if layouts.shape(node) is None:
            return self._unpadded_size(layouts.number(node))
        if (dim := layouts.token_dim(node)) is None:
            return node
        if node not in self._twins:
            shape: Any = layouts.shape(node)
            sizes, name = [self._unpadded_size(size) for size in shape], _name(node)
            if not self._is_token_wise(node):
                index = [self._rows if shape[0] == BATCH else self._rows * 0, self._columns]
                tokens = aten.index.Tensor(aten.movedim.int(self._proxy(node), dim, 1), index)
                twin = aten.movedim.int(aten.unsqueeze(tokens, 0), 1, dim).node
            elif name == "attention":
                operands = [self._unpadded(operand) for operand in node.args[:3]]  # type: ignore[arg-type]
                options = (self._starts.node, node.args[4], self._is_causal(node))
                twin = self._call(_native.op("unpadded_attention"), *operands, *options)
            elif name in ("view", "reshape", "expand"):
                op = aten.expand.default if name == "expand" else aten.reshape.default
                twin = self._call(op, self._unpadded(node.all_input_nodes[0]), sizes)
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._unpadded)
                twin = self._call(node.target, *args, **kwargs)
            self._twins[node] = twin
        return self._twins[node]

    def _unpadded_size(self, size: Any) -> Any:
        return {BATCH: 1, TOKENS: self._count.node}.get(size, size)

    def _call(self, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(op, args, kwargs)

    def _padded(self, node: fx.Node) -> fx.Node:
        """Return the node's twin in the padded layout."""
        if node not in self._padded_again:
            dim = self._layouts.token_dim(node)
            tokens = aten.movedim.int(self._proxy(self._twins[node]), dim, 1)
            padded = aten.index.Tensor(aten.select(tokens, 0, 0), [self.sources])
            padded = aten.movedim.int(padded, 1, dim)
            # A later `view` may need the original's strides.
            is_contiguous = self._layouts.value(node).is_contiguous()
            self._padded_again[node] = (aten.contiguous(padded) if is_contiguous else padded).node
        return self._padded_again[node]

    def _is_causal(self, attention: fx.Node) -> bool | None:
        """Tell whether the mask also hides later tokens. None means that it does something else."""
        mask: Any = attention.args[3]
        if mask is None or _may_have_window(mask):
            return None
        for is_causal in (False, True):
            if all(
                _mask_equals(probe.values[mask.name], probe.is_real, is_causal)
                for probe in self._layouts.probes
            ):
                return is_causal or bool(attention.args[5])
        return None


def _is_whole(slice_node: fx.Node) -> bool:
    """Tell whether a slice of the batch or the tokens keeps all of them at any size."""
    end = slice_node.args[3] if len(slice_node.args) > 3 else None
    return not isinstance(end, int) or end > _TO_THE_END


def _descendants(nodes: list[fx.Node]) -> set[fx.Node]:
    """Return the nodes, and those that depend on their values and not just on their shapes."""
    pending, found = list(nodes), set(nodes)
    while pending:
        users = {user for user in pending.pop().users if _name(user) != "sym_size"} - found
        pending, found = pending + list(users), found | users
    return found


def _mask_equals(mask: Tensor, is_real: Tensor, is_causal: bool) -> bool:
    """Tell whether a mask hides exactly the padding and, with `is_causal`, all later tokens.

    The mask is added to the attention scores, and has the shape [batch, head, key, query].
    """
    is_visible = is_real[:, None, :, None].expand(-1, -1, -1, is_real.shape[1])
    is_right = torch.where(
        is_visible.triu() if is_causal else is_visible, mask == 0, mask <= _MASKED
    )
    return bool((is_right | ~is_real[:, None, None, :]).all())


def _may_have_window(mask: fx.Node) -> bool:
    """Tell whether the mask may hide distant tokens, which the probes are too short to show."""
    pending, seen = [mask], {mask}
    while pending:
        node, numbers = pending.pop(), list[Any]()
        fx.node.map_aggregate((node.args, node.kwargs), numbers.append)
        if node.op == "get_attr" or any(
            type(number) is int and _MAX_DIMS < abs(number) < _TO_THE_END for number in numbers
        ):
            return True
        if _name(node) != "sym_size":
            pending += (operands := set(node.all_input_nodes) - seen)
            seen |= operands
    return False
