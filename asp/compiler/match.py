"""Finds each matmul with a weight in a graph, and checks it for support.

This is the first pass of asp's `torch.compile` backend. Later passes choose the kernels and rewrite
the graph. A matmul is supported if one of asp's sparse kernels could run it. "Matmul" includes
convolutions. For an unsupported one, a reason is recorded, which `asp.summary` shows in its
per-weight report.

A `Scope` is the graph being searched, with its weights. A `View` holds the shape and strides with
which a matmul reads a parameter. A `Matmul` holds a node's operands, with one of them taken as the
weight. Its `input_dim` is the weight's dimension that is summed over: -2 in `x @ weight`, -1 in
`weight @ x`, and not negative for a linear or a convolution. A `Geometry` holds a convolution's
stride, padding and dilation. `example_value` returns a node's fake tensor. `is_attention`
recognizes the *fused attention ops* behind `nn.MultiheadAttention` and
`nn.TransformerEncoderLayer`, which hide several linears in one node.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from asp._compat.dynamo import example_value, is_under_torch_func
from asp._compat.library import is_higher_order
from asp.backends import devices
from asp.backends.matmul import LINEAR, Geometry, convolution_geometry
from asp.compiler.decompose_attention import is_attention
from asp.compiler.weights import GraphWeight, Scope, View, first_output, is_checkpoint, origin_of
from asp.graph.matmuls import Matmul, matmuls_of, operation_name
from asp.state.runs import STACKED_EXPERTS

_CHANGED_IN_GRAPH = "the graph converts or changes the weight before the matmul"
# These ops multiply by a weight too, but have no sparse kernel. They are matched so that
# `asp.summary` can say why the weight runs dense.
_OPS_WITHOUT_KERNEL = (
    *("einsum", "tensordot", "bmm", "baddbmm", "addbmm", "bilinear", "mv", "addmv", "inner"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "convolution", "conv_tbc"),
)


class _Unsupported(Exception):
    """No sparse kernel supports a matmul. The message is the reason for `asp.summary`."""


@dataclass(frozen=True, eq=False)
class Match:
    """A node that multiplies by a weight. Either `unsupported_reason` or `view` is set."""

    scope: Scope
    node: fx.Node
    weight: GraphWeight
    unsupported_reason: str | None = None
    view: View | None = None  # The weight as [outputs, inputs] or [outputs, channels, h, w].
    matmul: Matmul | None = None  # None if unsupported, or for an op that `is_attention` accepts.
    geometry: Geometry = LINEAR  # The empty geometry, for anything that runs as a linear.
    # The kernels pad opposite sides equally. This is any further padding, to apply with `F.pad`.
    extra_padding: tuple[int, ...] = ()

    @property
    def output(self) -> Tensor:
        """The fake tensor of the node's result."""
        return first_output(self.node)

    @property
    def tokens(self) -> int | torch.SymInt:
        """The number of rows that are multiplied: for a convolution, its output pixels."""
        return 0 if self.view is None else self.output.numel() // self.view.shape[0]

    @property
    def is_trained(self) -> bool:
        """Whether this matmul contributes to a gradient of the weight."""
        return self.weight.parameter.requires_grad and getattr(self.output, "requires_grad", False)


def match_node(scope: Scope, node: fx.Node) -> Iterator[Match]:
    """Yield a match for each weight that `node` multiplies by."""
    for matmul in matmuls_of(node):
        # `origin` is (weight, view) if the operand is a view or a cast of a parameter. That view is
        # None if the graph casts, copies or modifies the weight, or if its shape is dynamic.
        if (origin := origin_of(matmul.weight, scope)) is not None:
            yield _check_support(Match(scope, node, origin[0], view=origin[1], matmul=matmul))
        elif matmul.input_dim >= 0:  # Unlike `a @ b`, a linear says which operand is the weight.
            # The graph computes the weight from parameters. Report why those run dense.
            for weight in _source_weights(matmul.weight, scope):
                # A 3D parameter here stacks the weights of a mixture-of-experts layer.
                is_expert = weight.parameter.dim() == 3 and matmul.operation == "linear"
                reason = STACKED_EXPERTS if is_expert else _CHANGED_IN_GRAPH
                yield Match(scope, node, weight, reason)
    # The compiler enters only the subgraphs of activation checkpoints. A weight that is passed to
    # another subgraph, such as a branch of `torch.cond`, runs dense.
    has_subgraph = is_higher_order(node.target) and not is_checkpoint(node)
    if is_attention(node) or has_subgraph or operation_name(node) in _OPS_WITHOUT_KERNEL:
        for weight, view in filter(None, (origin_of(arg, scope) for arg in node.all_input_nodes)):
            if not is_attention(node):
                name = getattr(node.target, "__name__", node.target)
                yield Match(scope, node, weight, f"no sparse kernel for {name}")
            elif weight.parameter.dim() == 2:
                yield _check_support(Match(scope, node, weight, view=view))


def _source_weights(node: fx.Node, scope: Scope, depth: int = 3) -> Iterator[GraphWeight]:
    """Yield the weights from which `node` is computed by at most `depth` ops other than matmuls."""
    # Do not follow a boolean tensor, which carries only a weight's pattern and not its values. A
    # LoRA adapter under `asp.hf.mask_lora`, for example, computes such a mask from the base weight.
    is_mask = getattr(example_value(node), "dtype", None) is torch.bool
    if node in scope.weights:
        yield scope.weights[node]
    elif depth and not is_mask and not any(matmuls_of(node)):
        for argument in node.all_input_nodes:
            yield from _source_weights(argument, scope, depth - 1)


def _check_support(match: Match) -> Match:
    """Return the match with the view and geometry for its kernel, or why it is unsupported."""
    matmul, view = match.matmul, match.view
    try:
        _require_plain_operands(match)
        if view is None:
            raise _Unsupported(_CHANGED_IN_GRAPH)
        if matmul is None:  # The weight belongs to a fused attention op.
            return match
        if not matmul.operation.startswith("conv"):
            if reason := why_not_linear(matmul):
                raise _Unsupported(reason)
            return replace(match, view=view.transposed if matmul.input_dim == -2 else view)
        if devices.backend_for(match.weight.parameter).has_convolutions:
            return _as_convolution(match, matmul, view)
        return _as_pointwise(match, matmul, view)
    except _Unsupported as error:
        return Match(match.scope, match.node, match.weight, str(error))


def _require_plain_operands(match: Match) -> None:
    """Raise unless the kernels support the operands' tensor types, dtype and device."""
    output, parameter = match.output, match.weight.parameter
    if output.is_nested or is_under_torch_func(output):
        raise _Unsupported("no sparse kernel for nested tensors, or under torch.func")
    if any(getattr(example_value(arg), "is_sparse", False) for arg in match.node.all_input_nodes):
        raise _Unsupported("no sparse kernel for an input in a sparse layout")
    if parameter.dtype not in (output.dtype, torch.float32):  # Autocast converts float32 weights.
        raise _Unsupported(f"no sparse kernel for {parameter.dtype}")
    if match.view is not None and 0 in match.view.shape:
        raise _Unsupported("the weight is empty")
    if (reason := devices.unsupported_reason(parameter, output.dtype)) is not None:
        raise _Unsupported(reason)


def why_not_linear(matmul: Matmul) -> str | None:
    """Return why a matmul cannot be rewritten as a linear, or None if it can."""
    if example_value(matmul.weight).dim() != 2:
        return "no sparse kernel for a batch of matrices"
    for name, value in matmul.options.items():
        if name not in ("alpha", "beta") or not isinstance(value, (int, float)):
            return f"no sparse kernel for {matmul.operation} with the argument {name!r}"
    return None


def option_per_axis(convolution: Matmul, name: str, default: int) -> tuple[Any, ...]:
    """Return a convolution's stride, padding or dilation, with one item for each spatial axis."""
    value = convolution.options.get(name, default)
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(isinstance(item, (int, str)) for item in values):
        raise _Unsupported("no sparse kernel for a stride or padding that changes between calls")
    axes = example_value(convolution.weight).dim() - 2
    return (values * axes)[:axes]


def _as_pointwise(match: Match, matmul: Matmul, view: View) -> Match:
    """Match a 1x1 convolution as a linear, for a device that has no sparse convolutions."""
    option_per_axis(matmul, "stride", 1)  # This raises if the stride is not a constant.
    if (
        "transpose" in matmul.operation
        or math.prod(view.shape[2:]) != 1
        or matmul.options.get("groups", 1) != 1
        or not set(option_per_axis(matmul, "padding", 0)) <= {0, "same", "valid"}
    ):
        raise _Unsupported("on a GPU, only 1x1 convolutions without groups or padding run sparse")
    return replace(match, view=view.with_dims(0, 1))  # Drop the kernel's dimensions of size 1.


def _as_convolution(match: Match, matmul: Matmul, view: View) -> Match:
    """Match a 2D convolution, or a 1D convolution as one whose images are one pixel high."""
    if matmul.operation not in ("conv1d", "conv2d"):
        kind = "transposed" if "transpose" in matmul.operation else "3D"
        raise _Unsupported(f"no sparse kernel for {kind} convolutions")
    if matmul.options.get("groups", 1) != 1:
        raise _Unsupported("no sparse kernel for grouped convolutions")
    if matmul.operation == "conv1d":
        view = view.with_dims(0, 1, None, 2)  # Insert a height of 1.
    stride, dilation = (option_per_axis(matmul, name, 1) for name in ("stride", "dilation"))
    padding = option_per_axis(matmul, "padding", 0)
    options = (stride, padding[0] if isinstance(padding[0], str) else padding, dilation)
    channels_last = match.output.dim() == 4 and not match.output.is_contiguous()
    geometry, extra_padding = convolution_geometry(view.shape, *options, channels_last)
    return replace(match, view=view, geometry=geometry, extra_padding=extra_padding)
