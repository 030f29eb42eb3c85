"""A model's methods that loop or tokenize around its forward pass. Only that pass is compiled.

Dynamo would trace the rest too, again for each new text. And `torch.compile(model).generate()`
compiles nothing at all.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from asp._compat.dynamo import recompile_limit_of
from asp._compat.tensors import tree_leaves

RECOMPILE_LIMIT = 64  # models of one class share it, and past it they run dense
Function = Callable[..., Any]


class CompiledGenerate:
    def __init__(self, model: Any, compile: Function) -> None:
        self._model, self._compile = model, compile

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A shallow copy takes the compiled methods, so that the user's model stays as it is.
        view = copy.copy(model := self._model)
        view.forward = self._compile(model.forward)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            encoder = self._compile(model.get_encoder())
            view.get_encoder = lambda *_, **__: encoder
        with recompile_limit_of(RECOMPILE_LIMIT):
            return view.generate(*args, **kwargs)


def around_text(method: Any, whole: Function, compile: Function) -> Function:
    """`whole` is the method, compiled. It serves calls without text, and methods that turn out
    not to go through their model's forward pass."""
    model, calls_forward = method.__self__, None
    compiled_forward = functools.cache(lambda: compile(model.forward))

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls_forward
        calls_forward = True
        return compiled_forward()(*args, **kwargs)

    @functools.wraps(whole)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls_forward
        leaves = tree_leaves((args, kwargs))
        is_text = any(isinstance(each, str) for each in leaves)
        if calls_forward is False or not is_text or any(isinstance(x, Tensor) for x in leaves):
            return whole(*args, **kwargs)
        view = copy.copy(model)
        view.forward = forward
        before = dict(vars(view))
        try:
            result = method.__func__(view, *args, **kwargs)
        finally:  # what the method set belongs to the model
            changed = (key for key, each in vars(view).items() if before.get(key, view) is not each)
            vars(model).update({key: vars(view)[key] for key in changed})
        calls_forward = bool(calls_forward)
        return result

    return call
