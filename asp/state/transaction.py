"""A change to a model that ends wholly made or wholly undone, whatever interrupts it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.modules import (
    buffers_in,
    children_in,
    forward_hooks,
    forward_pre_hooks,
    is_transformers_model,
    parameters_in,
)
from asp.state import model_state
from asp.state.offloaded import stored_like


class Transaction:
    """If its block raises, the modules get back their classes, attributes, tensors and masks.

    It copies no values unasked: what writes to a tensor calls `keep`, `on_failure` or `finish`.
    It is no generator, which an interrupt could leave to be closed, and so undone, much later.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._remedies: list[Callable[[], object]] = [_Structure(model).restore]

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._remedies = []
            return
        try:
            self.undo()
        except Exception as error:
            raise RuntimeError(
                f"{type(self._model).__name__} is left partly changed, after {error!r}. "
                "Load its weights again."
            ) from error

    def on_failure(self, remedy: Callable[[], object]) -> None:
        """It may be called twice, and also if nothing has changed yet."""
        self._remedies.append(remedy)

    def keep(self, tensor: Tensor) -> None:
        """Its values come back too."""
        old = stored_like(tensor, tensor.detach().to("cpu", copy=True))
        self.on_failure(lambda: overwrite(tensor, old))

    def finish(self, step: Callable[[], object]) -> None:
        """Run a last step that overwrites values.

        If it fails it runs again, and nothing is undone. That spares a copy of the model.
        """
        self._remedies = [step, _Structure(self._model).restore]
        step()

    def undo(self) -> None:
        while self._remedies:
            # The first interrupt is still to be raised, and a warning may have been that.
            with contextlib.suppress(KeyboardInterrupt), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._remedies[-1]()
                self._remedies.pop()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


class _Structure:
    def __init__(self, model: nn.Module) -> None:
        self._classes = {module: type(module) for module in model.modules()}
        own = (vars, parameters_in, buffers_in, children_in, forward_pre_hooks, forward_hooks)
        tables: list[Any] = [table(module) for module in self._classes for table in own]
        for helper in filter(None, map(model_state.existing_helper, self._classes)):
            tables += [helper.masks, helper.findings, helper.loaded_exclusions]
        tables += [vars(each.config) for each in filter(is_transformers_model, self._classes)]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        self._restore_index = model_state.index_restorer(list(model.parameters()))

    def restore(self) -> None:
        for module, cls in self._classes.items():
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
        for table, content in self._tables:
            table.clear()  # the order counts: optimizers go by position
            table.update(content)
        self._restore_index()
