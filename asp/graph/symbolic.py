"""Traces a model symbolically, with no example inputs, to see how it uses its parameters.

`torch.fx.symbolic_trace` patches `nn.Module` for the whole process, which breaks the models that
other threads are running. This tracer changes only a shallow clone: a copy of the model that has
its own modules and attributes. The resulting graph shows which ops read each parameter, and is not
meant to be run.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from asp._compat.modules import forward_pre_hooks
from asp.graph.shallow_clone import shallow_clone


class _Proxy(fx.Proxy):
    """A proxy that converts to float, so that tracing gets past `math.sqrt(x.size(-1))`."""

    def __float__(self) -> float:
        return 1.0  # Any number will do, because the graph is never run.

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    """An attribute of a `_Proxy`, which converts to float too."""


class _Tracer(GraphAppendingTracer):
    """Appends a node to its graph for each operation on one of its proxies."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        """Accept any argument: a real tensor becomes a placeholder, and an unknown object None."""
        if isinstance(a, Tensor):
            return self.graph.placeholder("constant")
        try:
            return super().create_arg(a)
        except NotImplementedError:
            return None

    def new_input(self) -> fx.Proxy:
        """Return a proxy for a new placeholder, which stands for an argument or a parameter."""
        return self.proxy(self.graph.placeholder("given"))

    def opaque_forward(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        """Record a module's call as one node, without tracing into the module."""
        return self.create_proxy("call_module", "leaf", args, kwargs)


def parameter_nodes(model: nn.Module) -> dict[fx.Node, Tensor]:
    """Trace the model, and map each parameter's node to that parameter.

    torch's own layers are not traced into, as asp recognises them by class. Tracing raises if the
    model branches on its inputs.
    """
    tracer = _Tracer(fx.Graph())
    proxies = {id(parameter): tracer.new_input() for parameter in model.parameters()}
    clone = shallow_clone(model, parameters=proxies)
    for module in clone.modules():
        # This removes the pre-hooks from the clone only.
        forward_pre_hooks(module).clear()
        is_builtin = module.__module__.startswith(("torch.nn", "torch.ao.nn"))
        if is_builtin and module is not clone and not isinstance(module, nn.Sequential):
            vars(module)["forward"] = tracer.opaque_forward
    args, kwargs = [], {}
    for name, argument in inspect.signature(clone.forward).parameters.items():
        if argument.kind is argument.KEYWORD_ONLY:
            kwargs[name] = tracer.new_input()
        elif argument.kind is not argument.VAR_KEYWORD:
            args.append(tracer.new_input())
    clone.forward(*args, **kwargs)
    return {proxies[id(parameter)].node: parameter for parameter in model.parameters()}
