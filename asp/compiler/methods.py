"""Compiles only the forward pass inside methods such as `generate` and `encode`.

transformers' `generate` loops around the model's forward pass, and sentence-transformers' `encode`
tokenizes before it. Neither obvious way to compile them works. `torch.compile(model.generate)`
traces the surrounding code too, and again for each new text. `torch.compile(model).generate()`
compiles nothing at all.

So the method runs on a shallow copy of the model whose `forward` is compiled. The user's model
keeps its own `forward`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from asp._compat.dynamo import recompile_limit_at_least
from asp._compat.tensors import tree_leaves

# asp raises torch's recompile limit to this. The limit is per code object, so all models of one
# class share that of their `forward`, and they run uncompiled once it is reached.
RECOMPILE_LIMIT = 64
Function = Callable[..., Any]


class CompiledGenerate:
    """The `generate` method of a transformers model, with its forward passes compiled.

    `compile` is `asp.compile` with the user's options.
    """

    def __init__(self, model: Any, compile: Function) -> None:
        self._model, self._compile = model, compile

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        clone = copy.copy(model := self._model)
        clone.forward = self._compile(model.forward)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            encoder = self._compile(model.get_encoder())  # `generate` calls the encoder directly.
            clone.get_encoder = lambda *_, **__: encoder
        with recompile_limit_at_least(RECOMPILE_LIMIT):
            return clone.generate(*args, **kwargs)


def compile_forward_for_text(method: Any, compiled_method: Function, compile: Function) -> Function:
    """Wrap a model's bound `method`, so that a call with text compiles only the forward pass.

    A call *with text* has a string among its arguments, and no tensor. Other calls go to
    `compiled_method`, which is the method compiled as a whole. If the first call with text shows
    that the method never calls the model's `forward`, all later calls go to `compiled_method` too.

    `compile` is `asp.compile` with the user's options.
    """
    model, calls_forward = method.__self__, None  # None means that it is not known yet.
    compiled_forward = functools.cache(lambda: compile(model.forward))

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls_forward
        calls_forward = True
        return compiled_forward()(*args, **kwargs)

    @functools.wraps(compiled_method)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls_forward
        leaves = tree_leaves((args, kwargs))
        has_text = any(isinstance(leaf, str) for leaf in leaves)
        if calls_forward is False or not has_text or any(isinstance(x, Tensor) for x in leaves):
            return compiled_method(*args, **kwargs)
        clone = copy.copy(model)
        clone.forward = forward
        before = dict(vars(clone))
        try:
            result = method.__func__(clone, *args, **kwargs)
        finally:  # Attributes that the method has set on the clone belong on the model.
            for name, value in vars(clone).items():
                if name not in before or before[name] is not value:
                    vars(model)[name] = value
        calls_forward = bool(calls_forward)
        return result

    return call
