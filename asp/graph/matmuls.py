"""Recognises matmuls and their operands, in calls of torch functions and in FX graphs.

"Matmul" includes linears and convolutions here. `_SIGNATURES` is asp's one table of these ops: the
search for prunable layers, calibration, asp's `torch.compile` backend and compressed
mixture-of-experts layers all read it. The functions that take a node accept both torch-level graphs
(`F.linear`, `x.t()`) and ATen-level graphs (`aten.linear.default`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, fx

from asp._compat.library import is_op, op_namespace, written_arguments
from asp._compat.tensors import tree_leaves

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_CONVOLUTION[:5], "output_padding", "groups", "dilation")
# The names of each op's positional arguments.
_SIGNATURES = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("input", "mat1", "mat2"),
    **dict.fromkeys(("matmul", "__matmul__"), ("input", "other")),
    **dict.fromkeys(("mm", "bmm"), ("input", "mat2")),
    **dict.fromkeys(("grouped_mm", "_grouped_mm"), ("input", "mat2", "offs")),
    **{f"conv{rank}d": _CONVOLUTION for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _TRANSPOSED for rank in (1, 2, 3)},
}
# These ops multiply by a stack of matrices. `matmuls_of` leaves them out.
_STACKED = ("bmm", "grouped_mm", "_grouped_mm")
# Ops that change at most a tensor's dtype, device or memory layout.
CASTS = ("to", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone")
_TORCH_MODULES = ("torch", "_operator", "operator", "builtins")
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem")


class Matmul(NamedTuple):
    """A matmul node of a graph, with one of its two operands taken to be the weight."""

    node: fx.Node
    operation: str  # The result of `operation_name`, such as "linear" or "conv2d".
    input: fx.Node
    weight: fx.Node
    # The weight's dimension that is summed over. It is negative for ops such as `matmul`, in which
    # either operand could be the weight: -2 in `x @ weight`, and -1 in `weight @ x`.
    input_dim: int
    bias: fx.Node | None
    options: dict[str, Any]  # The node's other arguments, by name.


def is_matmul(name: str) -> bool:
    """Return whether `matmul_operands` knows the torch function with this name."""
    return name in _SIGNATURES


def matmul_operands(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Any, Any, dict[str, Any]]:
    """Split the arguments of a matmul into (left operand, right operand, bias, other arguments).

    The right operand of a linear or a convolution is its weight. A missing argument is None.
    """
    names = _SIGNATURES[name]
    named = named_arguments(names, args, kwargs)
    left, right, bias = ("mat1", "mat2", "input") if name == "addmm" else (*names[:2], "bias")
    return named.pop(left, None), named.pop(right, None), named.pop(bias, None), named


def named_arguments(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call by name, given the names of the positional ones."""
    return {**dict(zip(names, args, strict=False)), **kwargs}


def matmuls_of(node: fx.Node) -> Iterator[Matmul]:
    """Yield each way to read `node` as a matmul with a weight.

    A linear or a convolution yields one. `a @ b` yields two, first with `b` as the weight and then
    with `a`. Any other node yields nothing.
    """
    operation = operation_name(node)
    if not is_matmul(operation) or operation in _STACKED:
        return
    left, right, bias, options = matmul_operands(operation, node.args, node.kwargs)
    if not isinstance(left, fx.Node) or not isinstance(right, fx.Node):
        return
    if "weight" in _SIGNATURES[operation]:
        input_dim = 0 if "transpose" in operation else 1
        yield Matmul(node, operation, left, right, input_dim, bias, options)
    else:
        yield Matmul(node, operation, left, right, -2, bias, options)
        yield Matmul(node, operation, right, left, -1, bias, options)


def weight_uses(node: fx.Node, weight: Tensor) -> Iterator[int | None]:
    """Yield one item for each op that uses the parameter `weight` as a layer's weight.

    `node` is the parameter's node in the graph. For a matmul, the item is the dimension of `weight`
    that is summed over. For an embedding look-up, the item is None. Casts and transposes of the
    weight are followed.
    """
    for user in node.users:
        operation, is_first_argument = operation_name(user), user.args[:1] == (node,)
        if operation in ("embedding", "embedding_bag"):
            yield None
        elif is_first_argument and operation in CASTS:
            yield from weight_uses(user, weight)
        elif is_first_argument and weight.dim() == 2 and is_transpose(user):
            yield from (dim if dim is None else 1 - dim for dim in weight_uses(user, weight))
        else:
            for matmul in matmuls_of(user):
                if matmul.weight is node:
                    yield matmul.input_dim % weight.dim()


def operation_name(node: fx.Node) -> str:
    """Return the name of the torch operation that `node` calls, or "" if it calls none.

    Both `F.linear` and `aten.linear.default` give "linear". `x.t()` gives "t", and `x.T` gives "T".
    """
    if node.op == "call_method":
        return str(node.target).strip("_") if str(node.target).endswith("__") else str(node.target)
    if node.op != "call_function":
        return ""
    if node.target is getattr:
        return str(node.args[1])
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    if package not in _TORCH_MODULES or op_namespace(node.target) not in (None, "aten"):
        return ""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def is_transpose(node: fx.Node) -> bool:
    """Return whether `node` swaps the two dimensions of its argument, which must be a matrix."""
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


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """Return the arguments that `node` modifies in place."""
    operation = operation_name(node)
    names = node.target.__code__.co_varnames if isinstance(node.target, FunctionType) else ()
    has_inplace_flag = named_arguments(names, node.args, node.kwargs).get("inplace")
    if is_op(node.target):  # A `torch.ops` overload, whose schema says what it writes to.
        written = list(written_arguments(node.target, node.args, node.kwargs))
    elif operation.endswith("_") or operation in _IN_PLACE_OPERATORS or has_inplace_flag:
        written = [node.args[:1] or next(iter(node.kwargs.values()), None)]
    else:
        written = [node.kwargs.get("out")]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, fx.Node)]


def replace_node(old: fx.Node, new: fx.Node) -> None:
    """Give `new` the users and the metadata of `old`, and erase `old` from its graph."""
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
