"""How each ATen op ties the axes of its operands to those of its result.

A rule gets the op's arguments by name, with each tensor as a `Value`. It returns the result's axes,
or None if it cannot vouch for this call. An op without a rule pins all that it touches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from asp._compat.library import is_op
from asp.permutation.axes import UNIT, Axes, Axis


@dataclass(frozen=True)
class Value:
    axes: Sequence[Axis]


Arguments = dict[str, Any]
Shape = Sequence[int]
Rule = Callable[[Axes, Arguments, Any], Any]
_RULES: dict[str, Rule] = {}


def rule_for(op: Any) -> Rule | None:
    if not is_op(op) or op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__
    found = _RULES.get(name) or _RULES.get(name.removesuffix("_"))
    return found or (pointwise if torch.Tag.pointwise in op.tags else None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _first(given: Arguments) -> list[Axis]:
    return list(next(iter(given.values())).axes)


def _broadcast(axes: Axes, operands: Sequence[Sequence[Axis]], shape: Shape) -> list[Axis]:
    result = [UNIT] * len(shape)
    for operand in operands:
        for dim, axis in zip(range(len(shape) - len(operand), len(shape)), operand, strict=True):
            axes.unify(result[dim], axis)
            result[dim] = axis if result[dim] == UNIT else result[dim]
    return [
        axes.new(size) if axis == UNIT else axis for axis, size in zip(result, shape, strict=True)
    ]


def _renewed(axes: Axes, own: list[Axis], dims: Sequence[int], shape: Shape) -> list[Axis]:
    """`own`, but that the op mixes or cuts the entries along `dims`."""
    for dim in dims:
        axes.pin([own[dim]])
        own[dim] = axes.new(shape[dim])
        axes.pin([own[dim]])
    return own


def _per_channel(axes: Axes, channels: Axis, given: Arguments) -> None:
    for name in ("weight", "bias", "running_mean", "running_var"):
        if isinstance(given.get(name), Value):
            axes.unify(channels, axes.product(given[name].axes))


@_rule(
    "alias clone contiguous detach dropout feature_dropout expand expand_as masked_fill where "
    "softmax log_softmax _softmax _log_softmax ones_like zeros_like _to_copy relu relu6 gelu silu "
    "mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid softplus log_sigmoid square rsub"
)
def pointwise(axes: Axes, given: Arguments, shape: Shape) -> Any:
    operands = [each.axes for each in given.values() if isinstance(each, Value)]
    if (
        not operands
        or not isinstance(shape, torch.Size)
        or ("condition" in given and len(given) == 1)
    ):
        return None
    return _broadcast(axes, operands, shape)


@_rule("to type_as")
def cast(axes: Axes, given: Arguments, shape: Shape) -> Any:
    return _first(given)


@_rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def reshape(axes: Axes, given: Arguments, shape: Shape) -> Any:
    return None if "dtype" in given else axes.regroup(_first(given), shape)


@_rule("permute transpose t numpy_T mT swapaxes")
def permute(axes: Axes, given: Arguments, shape: Shape) -> Any:
    own, dims = _first(given), list(given.values())[1:]
    if "dims" in given:
        return [own[dim] for dim in given["dims"]]
    if not dims and len(own) != 2:
        return None
    first, second = dims or (0, 1)
    own[first], own[second] = own[second], own[first]
    return own


@_rule("mean sum amax amin var std linalg_vector_norm logsumexp")
def reduction(axes: Axes, given: Arguments, shape: Shape) -> Any:
    own, dims = _first(given), given.get("dim")
    dims = {
        dim % max(1, len(own))
        for dim in ([dims] if isinstance(dims, int) else dims or range(len(own)))
    }
    if len(shape) == len(own):
        return [UNIT if dim in dims else axis for dim, axis in enumerate(own)]
    return [axis for dim, axis in enumerate(own) if dim not in dims]


@_rule("linear")
def linear(axes: Axes, given: Arguments, shape: Shape) -> Any:
    *leading, inputs = given["input"].axes
    *outputs, own_inputs = given["weight"].axes
    axes.unify(inputs, own_inputs)
    bias = [] if given.get("bias") is None else given["bias"].axes
    return _broadcast(axes, [[*leading, *outputs], bias], shape)


@_rule("matmul mm bmm addmm baddbmm")
def matmul(axes: Axes, given: Arguments, shape: Shape) -> Any:
    *added, left, right = [each.axes for each in given.values() if isinstance(each, Value)]
    if min(len(left), len(right)) < 2:
        return None
    axes.unify(left[-1], right[-2])
    return _broadcast(axes, [[*left[:-1], UNIT], [*right[:-2], UNIT, right[-1]], *added], shape)


@_rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(axes: Axes, given: Arguments, shape: Shape) -> Any:
    own, (whole, part, *taps), count = _first(given), given["weight"].axes, given["groups"]
    channels = len(own) - len(taps) - 1
    groups, _ = axes.regroup([whole], [count, axes.size(whole) // count])
    inputs, outputs = axes.product([groups, part]), whole
    if "output_padding" in given:
        inputs, outputs = outputs, inputs
    axes.unify(own[channels], inputs)
    own[channels] = outputs
    _per_channel(axes, outputs, {"bias": given.get("bias")})
    axes.pin(taps)
    return _renewed(axes, own, range(channels + 1, len(own)), shape)


@_rule("batch_norm instance_norm prelu group_norm")
def channel_norm(axes: Axes, given: Arguments, shape: Shape) -> Any:
    own = _first(given)
    if len(own) < 2:
        return None
    if (count := given.get("num_groups")) is not None:
        axes.regroup([own[1]], [count, shape[1] // count])
    _per_channel(axes, own[1], given)
    return own


@_rule("layer_norm rms_norm")
def layer_norm(axes: Axes, given: Arguments, shape: Shape) -> Any:
    return pointwise(axes, given, shape)


def _spatial(rank: int) -> Rule:
    return lambda axes, given, shape: _renewed(axes, _first(given), range(-rank, 0), shape)


for _rank, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    _KINDS = (
        "max_pool",
        "avg_pool",
        "adaptive_avg_pool",
        "upsample_nearest",
        f"upsample_{_linear}",
    )
    _rule(" ".join(f"{kind}{_rank}d" for kind in _KINDS))(_spatial(_rank))


@_rule("pad constant_pad_nd")
def pad(axes: Axes, given: Arguments, shape: Shape) -> Any:
    dims = {-1 - at // 2 for at, amount in enumerate(given["pad"]) if amount}
    return _renewed(axes, _first(given), sorted(dims), shape)


@_rule("slice narrow")
def part(axes: Axes, given: Arguments, shape: Shape) -> Any:
    own, dim = _first(given), given["dim"]
    return own if axes.size(own[dim]) == shape[dim] else _renewed(axes, own, [dim], shape)


@_rule("select")
def select(axes: Axes, given: Arguments, shape: Shape) -> Any:
    own = _first(given)
    axes.pin([own.pop(given["dim"])])
    return own


@_rule("unbind")
def unbind(axes: Axes, given: Arguments, shapes: Sequence[Shape]) -> Any:
    return [select(axes, given, ())] * len(shapes)


@_rule("split chunk split_with_sizes")
def split(axes: Axes, given: Arguments, shapes: Sequence[Shape]) -> Any:
    own, dim = _first(given), given["dim"]
    pieces = [axes.new(shape[dim]) for shape in shapes]
    axes.unify(own[dim], axes.concatenation(pieces))
    dim %= len(own)
    return [[*own[:dim], piece, *own[dim + 1 :]] for piece in pieces]


@_rule("cat concat")
def cat(axes: Axes, given: Arguments, shape: Shape) -> Any:
    dim = given["dim"] % len(shape)
    operands = [
        each.axes
        for each in given["tensors"]
        if len(each.axes) == len(shape) and axes.size(each.axes[dim])
    ]
    if not operands:
        return None
    others = [[*own[:dim], UNIT, *own[dim + 1 :]] for own in operands]
    result = _broadcast(axes, others, shape)
    result[dim] = axes.concatenation([own[dim] for own in operands])
    return result


@_rule("embedding")
def embedding(axes: Axes, given: Arguments, shape: Shape) -> Any:
    rows, features = given["weight"].axes
    axes.pin([rows])
    return [*given["indices"].axes, features]


@_rule("scaled_dot_product_attention")
def attention(axes: Axes, given: Arguments, shape: Shape) -> Any:
    query, key, value = (given[name].axes for name in ("query", "key", "value"))
    axes.unify(query[-1], key[-1])
    mask = [] if given.get("attn_mask") is None else given["attn_mask"].axes
    axes.pin([*key[:-1], *value[:-1], *mask])  # heads and positions
    return _renewed(axes, [*query[:-1], value[-1]], range(len(query) - 1), shape)
