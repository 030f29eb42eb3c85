"""A model's graph without inputs.

`torch.fx.symbolic_trace` patches `nn.Module` for the whole process, and so breaks the models that
other threads run. Here only a stand-in is changed.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from asp._compat.modules import forward_pre_hooks
from asp.graph.shallow_clone import shallow_clone, with_parameters


class _Proxy(fx.Proxy):
    def __float__(self) -> float:
        """For `math.sqrt(x.size(-1))`. Only the parameters' uses count, and no result does."""
        return 1.0

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


class _Tracer(GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            return self.graph.placeholder("constant")
        try:
            return super().create_arg(a)
        except NotImplementedError:
            return None

    def given(self) -> fx.Proxy:
        return self.proxy(self.graph.placeholder("given"))

    def leaf(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_module", "leaf", args, kwargs)


def parameter_nodes(model: nn.Module) -> dict[fx.Node, Tensor]:
    """It raises where the model branches on its inputs."""
    tracer, twin = _Tracer(fx.Graph()), shallow_clone(model)
    proxies = {each: tracer.given() for each in model.parameters()}
    with_parameters(twin, {id(each): proxy for each, proxy in proxies.items()})
    for module in twin.modules():
        forward_pre_hooks(module).clear()
        is_torchs = module.__module__.startswith(("torch.nn", "torch.ao.nn"))
        if is_torchs and module is not twin and not isinstance(module, nn.Sequential):
            vars(module)["forward"] = tracer.leaf
    args, kwargs = [], {}
    for name, each in inspect.signature(twin.forward).parameters.items():
        if each.kind is each.KEYWORD_ONLY:
            kwargs[name] = tracer.given()
        elif each.kind is not each.VAR_KEYWORD:
            args.append(tracer.given())
    twin.forward(*args, **kwargs)
    return {proxy.node: each for each, proxy in proxies.items()}
