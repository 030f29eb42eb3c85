"""One rule for each kind of ATen op, which relates the axes of its operands and of its result.

The rules tell asp how it may reorder channels before n:m pruning without changing the model's
outputs. An *axis* is a set of channels with one order, and each dimension of a tensor has one. A
rule *unifies* axes that must have the same order, and *pins* those that must not be reordered at
all. `UNIT` is the axis of any dimension of size 1, and unifying with it has no effect.
`axes.product` returns the axis of several dimensions that are flattened into one, and
`axes.concatenation` that of dimensions that are joined end to end.

Each rule takes `axes`, which holds all of the model's axes; `named`, the op's arguments by name,
with a `TensorAxes` in place of each tensor; and the shape of the result. It returns the axes of the
result, or None if it does not understand the call. In that case, and for an op without a rule, all
axes involved are pinned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from asp._compat.library import is_op
from asp.permutation.axes import UNIT, Axes, Axis


class TensorAxes(tuple[Axis, ...]):
    """The axis of each dimension of one tensor.

    It is a class of its own so that rules can tell it from other tuples of integers, such as sizes.
    """


Arguments = dict[str, Any]
Shape = Sequence[int]
Result = list[Axis] | None
Rule = Callable[[Axes, Arguments, Any], Any]
_RULES: dict[str, Rule] = {}


def rule_for(op: Any) -> Rule | None:
    """Return the rule for an ATen op or for its in-place variant, or None if there is none."""
    if not is_op(op) or op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__
    rule = _RULES.get(name) or _RULES.get(name.removesuffix("_"))
    return rule or (pointwise if torch.Tag.pointwise in op.tags else None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function for the ops in a space-separated list."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _input_axes(named: Arguments) -> list[Axis]:
    """Return the axes of the op's first argument as a new list."""
    return list(next(iter(named.values())))


def _broadcast(axes: Axes, operands: Sequence[Sequence[Axis]], shape: Shape) -> list[Axis]:
    """Unify the dimensions that broadcasting lines up, and return the axes of the result."""
    result = [UNIT] * len(shape)
    for operand in operands:
        for dim, axis in enumerate(operand, start=len(shape) - len(operand)):
            axes.unify(result[dim], axis)
            result[dim] = axis if result[dim] == UNIT else result[dim]
    return [axes.new(shape[dim]) if axis == UNIT else axis for dim, axis in enumerate(result)]


def _pin_dims(axes: Axes, result: list[Axis], dims: Sequence[int], shape: Shape) -> list[Axis]:
    """Pin `dims`, along which an op depends on position, in its input and in its result.

    `result` comes in with the input's axes. Those at `dims` are replaced by new axes with the sizes
    in `shape`, and the list is returned.
    """
    for dim in dims:
        old, result[dim] = result[dim], axes.new(shape[dim])
        axes.pin([old, result[dim]])
    return result


def _unify_per_channel(axes: Axes, channels: Axis, named: Arguments) -> None:
    """Unify `channels` with those arguments that hold one value for each channel."""
    for name in ("weight", "bias", "running_mean", "running_var"):
        if isinstance(named.get(name), TensorAxes):
            axes.unify(channels, axes.product(named[name]))


# Softmax and the layer norms are included, as they treat all positions of a dimension alike.
@_rule(
    "alias clone contiguous detach dropout feature_dropout expand expand_as masked_fill where "
    "softmax log_softmax _softmax _log_softmax ones_like zeros_like _to_copy relu relu6 gelu silu "
    "mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid softplus log_sigmoid square rsub "
    "layer_norm rms_norm"
)
def pointwise(axes: Axes, named: Arguments, shape: Shape) -> Result:
    operands = [value for value in named.values() if isinstance(value, TensorAxes)]
    # Ops with several results, and `where(condition)` which returns indices, are not pointwise.
    if not operands or not isinstance(shape, torch.Size) or list(named) == ["condition"]:
        return None
    return _broadcast(axes, operands, shape)


@_rule("to type_as")
def cast(axes: Axes, named: Arguments, shape: Shape) -> Result:
    return _input_axes(named)


@_rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def reshape(axes: Axes, named: Arguments, shape: Shape) -> Result:
    # `view(dtype)` reinterprets the bytes, so its channels cannot be followed.
    return None if "dtype" in named else axes.reshape(_input_axes(named), shape)


@_rule("permute transpose t numpy_T mT swapaxes")
def permute(axes: Axes, named: Arguments, shape: Shape) -> Result:
    x, swapped = _input_axes(named), list(named.values())[1:]
    if "dims" in named:
        return [x[dim] for dim in named["dims"]]
    if not swapped and len(x) != 2:
        return None
    first, second = swapped or (0, 1)
    x[first], x[second] = x[second], x[first]
    return x


@_rule("mean sum amax amin var std linalg_vector_norm logsumexp")
def reduction(axes: Axes, named: Arguments, shape: Shape) -> Result:
    x, dims = _input_axes(named), named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(x))
    reduced = {dim % max(1, len(x)) for dim in dims}
    if len(shape) == len(x):  # The op was called with `keepdim=True`.
        return [UNIT if dim in reduced else axis for dim, axis in enumerate(x)]
    return [axis for dim, axis in enumerate(x) if dim not in reduced]


@_rule("linear")
def linear(axes: Axes, named: Arguments, shape: Shape) -> Result:
    (*tokens, features), (*outputs, inputs) = named["input"], named["weight"]
    axes.unify(features, inputs)
    return _broadcast(axes, [[*tokens, *outputs], named["bias"] or ()], shape)


@_rule("matmul mm bmm addmm baddbmm")
def matmul(axes: Axes, named: Arguments, shape: Shape) -> Result:
    *bias, left, right = (value for value in named.values() if isinstance(value, TensorAxes))
    if min(len(left), len(right)) < 2:
        return None
    axes.unify(left[-1], right[-2])
    return _broadcast(axes, [[*left[:-1], UNIT], [*right[:-2], UNIT, right[-1]], *bias], shape)


@_rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(axes: Axes, named: Arguments, shape: Shape) -> Result:
    # The weight is [groups * outputs per group, inputs per group, *kernel].
    x, (outputs, inputs_per_group, *kernel) = _input_axes(named), named["weight"]
    channel_dim, count = len(x) - len(kernel) - 1, named["groups"]
    # Split the output axis into groups × outputs per group. The inputs have the same groups.
    groups, _ = axes.reshape([outputs], [count, axes.size(outputs) // count])
    inputs = axes.product([groups, inputs_per_group])
    if "output_padding" in named:  # In a transposed convolution's weight, the roles are swapped.
        inputs, outputs = outputs, inputs
    axes.unify(x[channel_dim], inputs)
    x[channel_dim] = outputs
    _unify_per_channel(axes, outputs, {"bias": named["bias"]})
    axes.pin(kernel)
    return _pin_dims(axes, x, range(channel_dim + 1, len(x)), shape)


@_rule("batch_norm instance_norm prelu group_norm")
def per_channel(axes: Axes, named: Arguments, shape: Shape) -> Result:
    x = _input_axes(named)
    if len(x) < 2:
        return None
    if (groups := named.get("num_groups")) is not None:
        # Channels must stay in their groups. `reshape` is called only for its side effect, which is
        # to split the channel axis into groups × channels per group.
        axes.reshape([x[1]], [groups, shape[1] // groups])
    _unify_per_channel(axes, x[1], named)
    return x


def _spatial(rank: int) -> Rule:
    """Return the rule for pooling or upsampling in the last `rank` dimensions."""
    return lambda axes, named, shape: _pin_dims(axes, _input_axes(named), range(-rank, 0), shape)


for _rank, _mode in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    for _op in ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest"):
        _RULES[f"{_op}{_rank}d"] = _spatial(_rank)
    _RULES[f"upsample_{_mode}{_rank}d"] = _spatial(_rank)


@_rule("pad constant_pad_nd")
def pad(axes: Axes, named: Arguments, shape: Shape) -> Result:
    # `pad` has two amounts for each dimension, starting with the last dimension.
    padded = {-1 - index // 2 for index, amount in enumerate(named["pad"]) if amount}
    return _pin_dims(axes, _input_axes(named), sorted(padded), shape)


@_rule("slice narrow")
def narrow(axes: Axes, named: Arguments, shape: Shape) -> Result:
    x, dim = _input_axes(named), named["dim"]
    return x if axes.size(x[dim]) == shape[dim] else _pin_dims(axes, x, [dim], shape)


@_rule("select")
def select(axes: Axes, named: Arguments, shape: Shape) -> Result:
    x = _input_axes(named)
    axes.pin([x.pop(named["dim"])])
    return x


@_rule("unbind")
def unbind(axes: Axes, named: Arguments, shapes: Sequence[Shape]) -> list[Result]:
    return [select(axes, named, ())] * len(shapes)


@_rule("split chunk split_with_sizes")
def split(axes: Axes, named: Arguments, shapes: Sequence[Shape]) -> list[Result]:
    x = _input_axes(named)
    dim = named["dim"] % len(x)
    pieces = [axes.new(shape[dim]) for shape in shapes]
    axes.unify(x[dim], axes.concatenation(pieces))
    return [[*x[:dim], piece, *x[dim + 1 :]] for piece in pieces]


@_rule("cat concat")
def cat(axes: Axes, named: Arguments, shape: Shape) -> Result:
    dim = named["dim"] % len(shape)
    # Leave out empty tensors, which torch accepts even with a different number of dimensions.
    operands = [x for x in named["tensors"] if len(x) == len(shape) and axes.size(x[dim])]
    if not operands:
        return None
    result = _broadcast(axes, [[*x[:dim], UNIT, *x[dim + 1 :]] for x in operands], shape)
    result[dim] = axes.concatenation([x[dim] for x in operands])
    return result


@_rule("embedding")
def embedding(axes: Axes, named: Arguments, shape: Shape) -> Result:
    vocabulary, features = named["weight"]
    axes.pin([vocabulary])
    return [*named["indices"], features]


@_rule("scaled_dot_product_attention")
def attention(axes: Axes, named: Arguments, shape: Shape) -> Result:
    query, key, value = named["query"], named["key"], named["value"]
    axes.unify(query[-1], key[-1])
    # Only the channels within a head may be reordered, and not the heads or the positions.
    axes.pin([*key[:-1], *value[:-1], *(named["attn_mask"] or ())])
    return _pin_dims(axes, [*query[:-1], value[-1]], range(len(query) - 1), shape)
