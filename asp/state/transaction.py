"""Makes a change to a model all-or-nothing, even if an error or Ctrl-C interrupts it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.modules import is_transformers_model, registries_of
from asp.state import model_state
from asp.state.offloaded import stored_like
from asp.state.snapshot import Snapshot

Rollback = Callable[[], object]


class Transaction(contextlib.AbstractContextManager["Transaction"]):
    """A context that restores the model if its block raises.

    It restores each module's class, attributes, parameters, buffers, hooks and masks. It does not
    copy the values inside tensors, so code that writes to a tensor in place must use `save_values`,
    `on_failure` or `finish`.

    This is a class and not a `contextlib` generator, because an interrupt could leave a generator
    suspended, and it would then roll back much later, when it is garbage-collected.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._rollbacks = [_snapshot_structure(model)]

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self._rollbacks = []
            return
        try:
            self.roll_back()
        except Exception as error:
            raise RuntimeError(
                f"{type(self._model).__name__} is left partly changed, because restoring it failed "
                f"with {error!r}. Load its weights again."
            ) from error

    def on_failure(self, rollback: Rollback) -> None:
        """Register a rollback. It must be safe to call twice, or before anything has changed."""
        self._rollbacks.append(rollback)

    def save_values(self, tensor: Tensor) -> Tensor:
        """Return a CPU copy of the tensor, from which a rollback restores its values."""
        # If the tensor is memory-mapped from disk to save RAM, `stored_like` puts the copy on disk.
        saved = stored_like(tensor, tensor.detach().to("cpu", copy=True))
        self.on_failure(lambda: overwrite(tensor, saved))
        return saved

    def finish(self, step: Callable[[], object]) -> None:
        """Commit the changes so far, and run a final `step` that overwrites tensors in place.

        Rolling `step` back would need a copy of every weight that it overwrites. So if it is
        interrupted, it runs again instead, and it must be safe to repeat.
        """
        # A "rollback" from here on restores the structure as it is now, and then repeats `step`.
        self._rollbacks = [step, _snapshot_structure(self._model)]
        step()

    def roll_back(self) -> None:
        """Run the rollbacks, newest first. A rollback that is interrupted runs again."""
        while self._rollbacks:
            # A further Ctrl-C can be dropped, because the error that started the rollback is raised
            # afterwards anyway. Warnings are silenced because a filter may turn them into errors.
            with contextlib.suppress(KeyboardInterrupt), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._rollbacks[-1]()
                self._rollbacks.pop()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy `values` into any tensor, including a trainable parameter or an inference tensor."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _snapshot_structure(model: nn.Module) -> Rollback:
    """Return a function that restores everything about the model except its tensors' values."""
    classes = {module: type(module) for module in model.modules()}
    tables: list[Any] = []
    for module in classes:
        # `registries_of` gives the module's dicts of parameters, buffers, children and hooks.
        tables += [vars(module), *registries_of(module)]
        # The helper holds asp's own state for the module: its masks and other records of pruning.
        if (helper := model_state.existing_helper(module)) is not None:
            tables += [helper.masks, helper.findings, helper.loaded_exclusions]
        if is_transformers_model(module):
            tables.append(vars(module.config))
    # A TorchScript module has wrapper objects in place of some of these dicts.
    snapshot = Snapshot(table for table in tables if isinstance(table, dict))
    # asp also keeps a few process-wide records about parameters, outside any module.
    restore_global_tables = model_state.snapshot_global_tables(list(model.parameters()))

    def restore() -> None:
        for module, cls in classes.items():
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
        snapshot.restore()
        restore_global_tables()

    return restore
