"""The `asp` backend: lowers the sparse products, and hands the rest of the graph on."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from asp._compat import dynamo
from asp.compiler.guard import Guard
from asp.compiler.lowering import lower
from asp.compiler.plan import Options


@dataclass(frozen=True)
class Backend:
    """Equal backends share Dynamo's cache."""

    kernels: str = "auto"
    rest: str | Callable[..., Any] = "inductor"
    sparse_weight_grad: bool = False

    __name__ = "asp"

    def __call__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any
    ) -> Callable[..., Any]:
        is_inductor = self.rest == "inductor"
        is_on_cpu = any(isinstance(each, Tensor) and each.is_cpu for each in inputs)
        lacks_compiler = is_inductor and is_on_cpu and not _has_cpp_compiler()
        dynamo.detach_graph(graph)
        passes = Options(self.kernels, self.sparse_weight_grad)
        plans, supplies = lower(graph, inputs, passes, is_inductor and not lacks_compiler)
        guard = Guard(graph.graph, plans, supplies)
        if lacks_compiler:
            warnings.warn(
                "Inductor found no C++ compiler, so the graph runs without it. "
                "Install one (GCC or Clang) for full speed.",
                stacklevel=2,
            )
            return guard.wrap(graph.forward)
        new = (each for supply in supplies.values() for each in supply.items())
        inputs = [*inputs, *(tensor for node, tensor in new if node.op == "placeholder")]
        return guard.wrap(dynamo.compile_with(self.rest, graph, inputs, **options))


_has_cpp_compiler = functools.cache(dynamo.inductor_finds_cpp_compiler)


def default_backend(
    graph: fx.GraphModule, inputs: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    """`torch.compile(model, backend="asp")`."""
    return Backend()(graph, inputs, **options)
