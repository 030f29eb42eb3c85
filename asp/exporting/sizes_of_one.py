"""Lets a dynamic size be 1, as the batch size of a single request is.

`torch.export` assumes that a dynamic size is at least 2, and turns a size that is 1 in the example
into a constant. So asp enlarges such a size to 2 before tracing. It then runs both the traced graph
and the model at size 1. The compiled model accepts a size of 1 only if their outputs agree.

An `Example` holds the arguments of one call of the model by name, and its `run` makes that call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.ahead_of_time import symbolic_shape
from asp.exporting.example import Example

Sizes = dict[Any, int]  # Maps the sympy symbol of each dynamic size to a value.


def widen_sizes_of_one(
    model: nn.Module, example: Example, dynamic_shapes: Any
) -> tuple[Example, Any]:
    """Return the example with each dynamic size of 1 raised to 2, and the model's output for it.

    If the model fails on those sizes, the example is returned unchanged.
    """
    if isinstance(dynamic_shapes, (tuple, list)):
        dynamic_shapes = dict(zip(example.arguments, dynamic_shapes, strict=False))
    widened = example._replace(arguments=_widen(example.arguments, dynamic_shapes))
    try:
        return widened, widened.run(model)
    except Exception:  # `Dim.AUTO` may mark a size that the model requires to be 1.
        return example, example.run(model)


def _widen(value: Any, dynamic: Any) -> Any:
    """Double each dynamic size of 1 in `value`. `dynamic` is its entry in `dynamic_shapes`."""
    if isinstance(value, Tensor) and isinstance(dynamic, (Mapping, tuple, list)):
        for dim, spec in dynamic.items() if isinstance(dynamic, Mapping) else enumerate(dynamic):
            is_dynamic = not isinstance(spec, int | None) and spec != torch.export.Dim.STATIC
            if is_dynamic and dim in range(value.dim()) and value.shape[dim] == 1:
                value = torch.cat([value, value], dim)
    elif type(value) is dict and isinstance(dynamic, Mapping):
        return {key: _widen(item, dynamic.get(key)) for key, item in value.items()}
    elif type(value) in (tuple, list) and isinstance(dynamic, (tuple, list)):
        # `dynamic` may be shorter than `value`, so pad it with None.
        return type(value)(map(_widen, value, [*dynamic, *[None] * len(value)]))
    return value


def verified_sizes_of_one(
    inputs: Sequence[Tensor],
    fake_inputs: Sequence[Tensor],
    require_same_output: Callable[[list[Tensor]], None],
) -> list[Sizes]:
    """Try dynamic sizes of 1, and return the sets of sizes at which graph and model agree.

    Each result gives every symbol a value: 1 for those under test, and the example's size for the
    others. The trace's assumption that a size is not 1 mostly concerns strides, and then does not
    affect the output. But a model may also take another branch at size 1, so a test is needed.

    Args:
        inputs: The example's tensors. They are sliced to the sizes under test.
        fake_inputs: The same inputs as traced, with symbolic sizes.
        require_same_output: Raises unless graph and model give the same output for these tensors.
    """
    shapes = [symbolic_shape(fake) for fake in fake_inputs]
    # The value of each symbol in the example.
    example = {
        size: value
        for shape, tensor in zip(shapes, inputs, strict=True)
        for size, value in zip(shape, tensor.shape, strict=True)
        if size.is_Symbol
    }

    def agrees_at_one(symbols: frozenset[Any]) -> bool:
        sizes = example | dict.fromkeys(symbols, 1)
        try:
            keys = (tuple(slice(int(size.subs(sizes))) for size in shape) for shape in shapes)
            require_same_output([x[key].contiguous() for x, key in zip(inputs, keys, strict=True)])
        except Exception:  # The outputs differ, or the graph or the model fails on these sizes.
            return False
        return True

    # Each symbol is tested alone, and together with those that have the same value in the example.
    # Under `Dim.AUTO`, every input may have its own symbol for what is really one batch size.
    equal = [frozenset(s for s in example if example[s] == value) for value in example.values()]
    groups = dict.fromkeys([*(frozenset([symbol]) for symbol in example), *equal])
    verified = list(filter(agrees_at_one, groups))
    # Finally, try all the sizes that passed at 1 together.
    if len(verified) > 1 and agrees_at_one(all_at_once := frozenset().union(*verified)):
        verified.append(all_at_once)
    return [example | dict.fromkeys(group, 1) for group in verified]
