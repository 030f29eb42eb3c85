"""asp's backend for `torch.compile`.

It *lowers* the graph: matmuls with a sparse weight are replaced by asp's ops, which take a compact
(*packed*) copy of that weight. Another backend, by default Inductor, then compiles the result.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from asp._compat import dynamo
from asp.compiler.guard import WeightGuard
from asp.compiler.lowering import lower
from asp.compiler.plan import Options

Compiled = Callable[..., Any]
_has_cpp_compiler = functools.cache(dynamo.inductor_finds_cpp_compiler)


@dataclass(frozen=True)
class DynamoBackend:
    """The backend with the options of `asp.compile`. Equal instances share Dynamo's cache."""

    kernels: str = "auto"  # "auto" times each layer. "sparse" and "dense" force one kernel.
    rest: str | Callable[..., Any] = "inductor"  # The backend that compiles the rest of the graph.
    sparse_weight_grad: bool = False  # True leaves out the gradients of pruned entries.

    __name__ = "asp"  # Dynamo's logs and errors show this name.

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Compiled:
        is_inductor = self.rest == "inductor"
        is_on_cpu = any(isinstance(value, Tensor) and value.is_cpu for value in inputs)
        lacks_compiler = is_inductor and is_on_cpu and not _has_cpp_compiler()
        dynamo.detach_graph(graph)  # Work on a copy, because Dynamo reads the original again.
        pass_options = Options(self.kernels, self.sparse_weight_grad)
        # `plans` holds each matmul's kernel choice, and `added` the graph's new packed tensors. The
        # last argument says whether Inductor will compile the graph.
        plans, added = lower(graph, inputs, pass_options, is_inductor and not lacks_compiler)
        # This installs a Dynamo guard that checks before each call that the weights still suit the
        # plans. `guard.wrap` appends their current packed tensors to the call's arguments.
        guard = WeightGuard(graph.graph, plans, added)
        if lacks_compiler:
            warnings.warn(
                "Inductor found no C++ compiler, so the graph runs without Inductor. "
                "Install GCC or Clang for full speed.",
                stacklevel=2,
            )
            return guard.wrap(graph.forward)
        # Each value of `added` maps new nodes to their tensors. Only placeholders are graph inputs.
        new_nodes = (item for tensors in added.values() for item in tensors.items())
        inputs = [*inputs, *(tensor for node, tensor in new_nodes if node.op == "placeholder")]
        return guard.wrap(dynamo.compile_with(self.rest, graph, inputs, **options))


# Pickled models name this class `asp.compiler.backend.Backend`, and hold its fields.
Backend = DynamoBackend
DynamoBackend.__qualname__ = "Backend"


def default_backend(graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Compiled:
    """Compile with the default options. `torch.compile(model, backend="asp")` calls this."""
    return DynamoBackend()(graph, inputs, **options)
