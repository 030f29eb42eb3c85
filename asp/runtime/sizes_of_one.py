"""Dynamic sizes of 1. torch traces sizes from 2 on, yet one request is the usual batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from asp._compat.ahead_of_time import size_expression

Sizes = dict[Any, int]  # by symbol


def widened(value: Any, dynamic: Any) -> Any:
    """An example with 2 for each dynamic size of 1. `dynamic` is its part of `dynamic_shapes`."""
    if isinstance(value, Tensor) and isinstance(dynamic, (Mapping, tuple, list)):
        dims = dynamic.items() if isinstance(dynamic, Mapping) else enumerate(dynamic)
        for dim, each in dims:
            is_dynamic = not isinstance(each, (int, type(None))) and each != torch.export.Dim.STATIC
            if is_dynamic and dim in range(value.dim()) and value.shape[dim] == 1:
                value = torch.cat([value, value], dim)
    elif type(value) is dict and isinstance(dynamic, Mapping):
        return {key: widened(each, dynamic.get(key)) for key, each in value.items()}
    elif type(value) in (tuple, list) and isinstance(dynamic, (tuple, list)):
        return type(value)(map(widened, value, [*dynamic, *[None] * len(value)]))
    return value


def proven_ones(
    inputs: Sequence[Tensor], fakes: Sequence[Tensor], agree: Callable[[list[Tensor]], bool]
) -> list[Sizes]:
    """Sizes with a 1 among them, at which the graph and its model `agree`.

    Most of the trace's assumptions against a 1 are about strides, and do no harm. But a model may
    also take another branch there.
    """
    shapes = [[size_expression(size) for size in fake.shape] for fake in fakes]
    example = {
        size: count
        for shape, tensor in zip(shapes, inputs, strict=True)
        for size, count in zip(shape, tensor.shape, strict=True)
        if size.is_Symbol
    }

    def holds(sizes: Sizes) -> bool:
        try:
            cuts = (tuple(slice(int(size.subs(sizes))) for size in shape) for shape in shapes)
            return agree([each[cut].contiguous() for each, cut in zip(inputs, cuts, strict=True)])
        except Exception:  # it, or the model itself, takes no such input
            return False

    # Under `Dim.AUTO`, one batch size may have a symbol for each input.
    equal = [frozenset(s for s in example if example[s] == count) for count in example.values()]
    groups = dict.fromkeys([*(frozenset([symbol]) for symbol in example), *equal])
    proven = [group for group in groups if holds(example | dict.fromkeys(group, 1))]
    if len(proven) > 1 and holds(example | dict.fromkeys(every := frozenset().union(*proven), 1)):
        proven.append(every)
    return [example | dict.fromkeys(group, 1) for group in proven]
