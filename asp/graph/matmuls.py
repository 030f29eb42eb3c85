"""Recognise the nodes that multiply by a weight, in torch-level and ATen-level graphs alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import Tensor, fx

from asp._compat.library import is_op, op_namespace, written_arguments
from asp._compat.tensors import tree_leaves

_TORCH_MODULES = ("torch", "_operator", "operator", "builtins")
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED_CONVOLUTION = ("input", "weight", "bias")
_SIGNATURES = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("input", "mat1", "mat2"),
    "matmul": ("input", "other"),
    "mm": ("input", "mat2"),
    **{f"conv{rank}d": _CONVOLUTION for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _TRANSPOSED_CONVOLUTION for rank in (1, 2, 3)},
}
CASTS = ("to", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone")
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem")


@dataclass(frozen=True)
class Product:
    """`node` sums over dimension `input_dim` of `weight`, and the matching one of `input`."""

    node: fx.Node
    operation: str
    input: fx.Node
    weight: fx.Node
    input_dim: int  # -1 and -2 are a matmul's left and right operand
    bias: fx.Node | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the node's other arguments


def operation_name(node: fx.Node) -> str:
    """'linear' for `F.linear` and `aten.linear.default`, 't' for `x.t()`; '' if not torch's."""
    if node.op == "call_method":
        return str(node.target).strip("_") if str(node.target).endswith("__") else str(node.target)
    if node.op != "call_function":
        return ""
    if node.target is getattr:
        return str(node.args[1])
    module = getattr(node.target, "__module__", None) or "torch"
    if module.partition(".")[0] not in _TORCH_MODULES:
        return ""
    if op_namespace(node.target) not in (None, "aten"):
        return ""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """The arguments that `node` writes to."""
    operation = operation_name(node)
    if is_op(node.target):
        written = list(written_arguments(node.target, node.args, node.kwargs))
    elif operation.endswith("_") or operation in _IN_PLACE_OPERATORS or _asks_for_in_place(node):
        written = [node.args[:1] or next(iter(node.kwargs.values()), None)]
    else:
        written = [node.kwargs.get("out")]
    return [each for each in tree_leaves(written) if isinstance(each, fx.Node)]


def _asks_for_in_place(node: fx.Node) -> bool:
    names = node.target.__code__.co_varnames if isinstance(node.target, FunctionType) else ()
    return bool({**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("inplace"))


def products(node: fx.Node) -> Iterator[Product]:
    """Each way to read `node` as a product with a weight: a matmul has two."""
    operation = operation_name(node)
    if operation not in _SIGNATURES:
        return
    names = _SIGNATURES[operation]
    arguments: dict[str, Any] = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    bias = arguments.pop("input" if operation == "addmm" else "bias", None)
    left, right = (
        arguments.pop(name, None) for name in (names[1:] if operation == "addmm" else names[:2])
    )
    if not isinstance(left, fx.Node) or not isinstance(right, fx.Node):
        return
    if names[1] == "weight":
        input_dim = 0 if "transpose" in operation else 1
        yield Product(node, operation, left, right, input_dim, bias, arguments)
    else:
        yield Product(node, operation, left, right, -2, bias, arguments)
        yield Product(node, operation, right, left, -1, bias, arguments)


def is_transpose(node: fx.Node) -> bool:
    """Whether `node` swaps the two dimensions of its argument, given that it is a matrix."""
    operation = operation_name(node)
    if operation in ("t", "T", "mT", "numpy_T"):
        return True
    dims: Any = [*node.args[1:], *node.kwargs.values()]
    if len(dims) == 1 and isinstance(dims[0], (list, tuple)):
        dims = dims[0]
    if len(dims) != 2 or not all(isinstance(dim, int) for dim in dims):
        return False
    if operation in ("transpose", "swapaxes", "swapdims"):
        return bool(dims[0] % 2 != dims[1] % 2)
    return operation == "permute" and bool(dims[0] % 2 == 1)


def weight_uses(node: fx.Node, weight: Tensor) -> Iterator[int | None]:
    """The input dimension of each product that `node` is the weight of; None for a look-up."""
    for user in node.users:
        operation, is_subject = operation_name(user), user.args[:1] == (node,)
        if operation in ("embedding", "embedding_bag"):
            yield None
        elif is_subject and operation in CASTS:
            yield from weight_uses(user, weight)
        elif is_subject and weight.dim() == 2 and is_transpose(user):
            yield from (dim if dim is None else 1 - dim for dim in weight_uses(user, weight))
        else:
            for product in products(user):
                if product.weight is node:
                    yield product.input_dim % weight.dim()


def replace_node(old: fx.Node, new: fx.Node) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
