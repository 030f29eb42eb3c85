"""Every use of a weight in a graph, with what rules out a sparse kernel for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator

from asp.compiler.dynamo import example_value, is_transformed
from asp.compiler.inputs import Input, Inputs, Origin, origin_of
from asp.compiler.sites import NoKernel, Site, site_of
from asp.graph.products import Product, operation_name, products
from asp.kernels.contest import obstacle
from asp.kernels.records import Run

CHANGED_IN_GRAPH = "the graph converts or changes the weight before it multiplies"
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
# They multiply by a weight, in ways that no kernel covers.
_OTHER_PRODUCTS = (
    *("einsum", "tensordot", "bmm", "baddbmm", "addbmm", "bilinear", "mv", "addmv", "inner"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "convolution", "conv_tbc"),
)


@dataclass
class Use:
    node: fx.Node
    input: Input
    view: Tensor | None  # None if no sparse kernel could ever serve this use
    site: Site | None = None
    unsupported: str | None = None  # the reason, when `view` is None
    obstacle: str | None = None  # a reason that lies in the weight, and so may go away
    is_watched: bool = False
    wants_kept_gradient: bool = False
    dense_run: Run | None = None  # None once lowered

    @property
    def dtype(self) -> torch.dtype:
        return first_output(self.node).dtype

    @property
    def is_trained(self) -> bool:
        return self.input.tensor.requires_grad and first_output(self.node).requires_grad


def first_output(node: fx.Node) -> Tensor:
    value = example_value(node)
    return value[0] if isinstance(value, (tuple, list)) else value


def product_uses(node: fx.Node, inputs: Inputs) -> Iterator[Use]:
    for product in products(node):
        origin = origin_of(product.weight, inputs)
        is_named_weight = product.input_dim >= 0  # a matmul does not say which side is the weight
        if origin is not None and (origin.input.is_persistent or is_named_weight):
            yield _use(product, origin)
        elif origin is None and is_named_weight:
            for source in _computed_from(product.weight, inputs):
                yield Use(node, source, None, unsupported=CHANGED_IN_GRAPH)
    operation = operation_name(node)
    has_hidden_body = isinstance(node.target, HigherOrderOperator) and not is_checkpoint(node)
    if has_hidden_body or operation in _OTHER_PRODUCTS:
        operation = getattr(node.target, "__name__", operation)
        for origin in persistent_arguments(node, inputs):
            yield Use(node, origin.input, None, unsupported=f"no sparse kernel for {operation}")


def is_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in _CHECKPOINTS


def _computed_from(node: fx.Node, inputs: Inputs, depth: int = 3) -> Iterator[Input]:
    if node in inputs and inputs[node].is_persistent:
        yield inputs[node]
    elif getattr(example_value(node), "dtype", None) is torch.bool:
        return  # a weight that only lends its pattern, as to a masked adapter
    elif depth and not any(products(node)):
        for argument in node.all_input_nodes:
            yield from _computed_from(argument, inputs, depth - 1)


def persistent_arguments(node: fx.Node, inputs: Inputs) -> list[Origin]:
    origins = (origin_of(argument, inputs) for argument in node.all_input_nodes)
    return [origin for origin in origins if origin is not None and origin.input.is_persistent]


def machine_reason(node: fx.Node, weight: Tensor) -> str | None:
    output = first_output(node)
    if output.is_nested or is_transformed(output):
        return "no sparse kernel for nested tensors, or under torch.func"
    if any(getattr(example_value(each), "is_sparse", False) for each in node.all_input_nodes):
        return "no sparse kernel for an input in a sparse layout"
    if weight.dtype not in (output.dtype, torch.float32):
        return f"no sparse kernel for {weight.dtype}"
    return obstacle(weight, output.dtype) if weight.numel() else "the weight is empty"


def _use(product: Product, origin: Origin) -> Use:
    reason = machine_reason(product.node, origin.input.tensor)
    if reason is None and origin.view is None:
        reason = CHANGED_IN_GRAPH
    if reason is None and origin.view is not None:
        try:
            site = site_of(product, origin.view)
            return Use(product.node, origin.input, site.weight, site)
        except NoKernel as error:
            reason = str(error)
    return Use(product.node, origin.input, None, unsupported=reason)
