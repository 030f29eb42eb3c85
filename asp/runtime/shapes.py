"""The dtypes and shapes that an exported model takes. Its own code would misread any others.

Sizes and conditions are Python expressions over the symbols of `torch.export`, so that checking
them needs neither its tracer nor sympy.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from asp._compat.ahead_of_time import assumptions, python_source, size_expression
from asp.runtime.sizes_of_one import Sizes

_SYMBOL = re.compile(r"\bs\d+\b")


def describe_shapes(
    fakes: Sequence[Tensor], proven: Sequence[Sizes], source: Callable[[Any], str] = python_source
) -> dict[str, Any]:
    """From the traced inputs, once compiling has added what it took for granted.

    The graph is known to serve the `proven` sizes, whatever it assumes. `source` prints the
    expressions.
    """
    sizes = [[size_expression(size) for size in fake.shape] for fake in fakes]
    roots: dict[Any, tuple[int, int, int, int]] = {}  # input, dim, and size = scale * symbol + rest
    for at, shape in enumerate(sizes):
        for dim, size in enumerate(shape):
            for symbol in size.free_symbols:
                scale, rest = size.diff(symbol), size.subs(symbol, 0)
                if scale.is_Integer and scale > 0 and rest.is_Integer:
                    roots.setdefault(symbol, (at, dim, int(scale), int(rest)))
    symbolic = [size for fake in fakes for size in fake.shape if not isinstance(size, int)]
    relations, ranges = assumptions(symbolic[0]) if symbolic else ([], {})
    ones = {symbol for each in proven for symbol in each if each[symbol] == 1}
    bounds = {
        str(symbol): [
            1 if symbol in ones else max(int(ranges[symbol].lower), -((rest - 1) // scale)),
            int(ranges[symbol].upper) if ranges[symbol].upper.is_Integer else None,
        ]
        for symbol, (*_, scale, rest) in roots.items()
    }
    conditions = {  # each with whether it counts a size of 1 as 2
        source(each): getattr(each, "rel_op", None) != "=="
        and any(_fails(each, at) for at in proven)
        for each in relations
        if each.free_symbols and each.free_symbols <= roots.keys()
    }
    return {
        "dtypes": [str(fake.dtype) for fake in fakes],
        "sizes": [[source(size) for size in shape] for shape in sizes],
        "symbols": {str(symbol): root for symbol, root in roots.items()},
        "bounds": bounds,
        "conditions": conditions,
    }


def _fails(relation: Any, sizes: Sizes) -> bool:
    return relation.free_symbols <= sizes.keys() and not relation.subs(sizes)


class Shapes:
    def __init__(self, description: dict[str, Any]) -> None:
        self._description = description
        self._require_fit = functools.lru_cache(maxsize=256)(self._require)

    def checked(self, named: Sequence[tuple[str, Tensor]]) -> list[Tensor]:
        """The tensors, contiguous."""
        for name, each in named:
            if not each.is_cpu or each.layout is not torch.strided or each.is_nested:
                raise ValueError(f"{name} must be a plain tensor on the CPU.")
        self._require_fit(tuple((name, each.dtype, each.shape) for name, each in named))
        return [each.detach().resolve_neg().resolve_conj().contiguous() for _, each in named]

    def _require(self, inputs: Sequence[tuple[str, torch.dtype, torch.Size]]) -> None:
        own = self._description
        for (name, dtype, shape), wanted, sizes in zip(
            inputs, own["dtypes"], own["sizes"], strict=True
        ):
            if str(dtype) != wanted:
                raise TypeError(f"{name} must be {wanted}, got {dtype}.")
            if len(shape) != len(sizes):
                raise ValueError(f"{name} must have {len(sizes)} dimensions, got {list(shape)}.")
        values, names = {}, {}
        for symbol, (at, dim, scale, rest) in own["symbols"].items():
            (name, _, shape), (least, most) = inputs[at], own["bounds"][symbol]
            values[symbol] = value = (shape[dim] - rest) // scale
            size = f"{name}.shape[{dim}]"
            names[symbol] = size if (scale, rest) == (1, 0) else f"(({size} - {rest}) // {scale})"
            if value < least or (most is not None and value > most):
                limit = (
                    f"least {least * scale + rest}"
                    if value < least
                    else f"most {most * scale + rest}"
                )
                raise ValueError(f"{size} must be at {limit} for this export, got {shape[dim]}.")

        def evaluate(source: str, ones_as: int = 1) -> Any:
            sizes = {symbol: ones_as if each == 1 else each for symbol, each in values.items()}
            return eval(source, {"math": math, "torch": torch}, sizes)

        def readable(source: str) -> str:
            return _SYMBOL.sub(lambda found: names[found[0]], source)

        for (name, _, shape), sizes in zip(inputs, own["sizes"], strict=True):
            if list(shape) != (wanted := list(map(evaluate, sizes))):
                raise ValueError(
                    f"{name} must have shape {wanted}, got {list(shape)}. The export takes "
                    f"[{', '.join(map(readable, sizes))}]; its dynamic_shapes say what may vary."
                )
        for condition, is_lenient in own["conditions"].items():
            if not evaluate(condition, 2 if is_lenient else 1):
                raise ValueError(f"this export needs {readable(condition)}.")
