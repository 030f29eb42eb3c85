"""Lets a forward pass skip the module calls that an earlier pass of its batch has finished.

The model's own code still runs between them, so any wiring works: skips, branches, an encoder and
a decoder. A kept output is dropped once every call that reads it is finished too. With repeated
blocks, time is then linear in depth and memory does not grow with it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.tensors import tree_flatten, tree_leaves, tree_unflatten
from asp.state.snapshot import Snapshot, snapshot_modules

Path = tuple[tuple[int, int], ...]  # down the calls: each one's module, and its turn in its caller
# Calls that read no values. An attribute such as `.T` does, but is rare between two blocks.
_METADATA = (
    "__get__",
    "size",
    "dim",
    "numel",
    "stride",
    "is_contiguous",
    "is_floating_point",
    "__len__",
)


@dataclass
class _Output:
    leaves: list[Any]
    structure: Any
    live: set[int]  # the leaves that still hold their values


@dataclass
class _Pass:
    outputs: dict[Path, _Output] | None  # None while it surveys
    is_final: bool = True  # whether all that has run so far will stay as it is
    stack: list[tuple[Path, collections.Counter[int]]] = field(default_factory=list)
    ran: set[nn.Module] = field(default_factory=set)


class ActivationCache:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.is_on = model, True
        self._outputs: dict[Hashable, dict[Path, _Output]] = {}
        self._pass: _Pass | None = None
        self._states: dict[nn.Module, Snapshot] = {}
        # From the survey: who reads each call's output, by leaf.
        self._readers: dict[tuple[Path, int], set[Path]] = {}
        self._makers: dict[int, tuple[Tensor, Path, int]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Afterwards the modules are as they were, whatever the passes did."""
        model, units = self._model, set(_units(self._model))
        before = snapshot_modules(model.modules())
        try:
            for unit in units:
                vars(unit)["forward"] = self._skippable(unit, unit.forward)
            for unit in (model, *units):
                self._states[unit] = snapshot_modules(_own_modules(unit, units))
            yield
        finally:
            self._outputs.clear()
            before.restore()

    @contextlib.contextmanager
    def running(self, key: Hashable | None) -> Iterator[None]:
        """One pass, which continues those of its `key`. Without one it is the survey."""
        outputs = None if key is None else self._outputs.setdefault(key, {})
        self._pass = current = _Pass(outputs, self.is_on, [((), collections.Counter())])
        try:
            yield
        finally:
            self._pass = None
            self._makers.clear()
            for unit in (self._model, *current.ran):
                self._states[unit].restore()

    def freeze(self) -> None:
        """The pass has met a weight that will change, so nothing from here on may be kept."""
        assert self._pass is not None
        self._pass.is_final = False

    def turn_off(self) -> None:
        self.is_on = False
        self._outputs.clear()

    def note_reads(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Of each torch call in the survey."""
        if name not in _METADATA:
            for operand in tree_leaves((args, kwargs)):
                self._note_read(operand)

    def _note_read(self, operand: Any) -> None:
        if self._pass is not None and (made := self._makers.get(id(operand))):
            self._readers[made[1:]].add(self._pass.stack[-1][0])

    def _skippable(self, unit: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (current := self._pass) is None:
                return forward(*args, **kwargs)
            caller, turns = current.stack[-1]
            turns[id(unit)] += 1
            path = (*caller, (id(unit), turns[id(unit)]))
            if current.outputs and (kept := current.outputs.get(path)):
                leaves = [v.clone() if at in kept.live else v for at, v in enumerate(kept.leaves)]
                return tree_unflatten(leaves, kept.structure)
            current.ran.add(unit)
            current.stack.append((path, collections.Counter()))
            try:
                output = forward(*args, **kwargs)
                if current.outputs is None:
                    self._note_output(path, output)
            finally:
                current.stack.pop()
            if current.outputs is not None and current.is_final:
                self._keep(current.outputs, path, output)
            return output

        return call

    def _note_output(self, path: Path, output: Any) -> None:
        for at, leaf in enumerate(tree_leaves(output)):
            if isinstance(leaf, Tensor):
                self._note_read(leaf)  # it may only have been handed on
                self._makers[id(leaf)], self._readers[path, at] = (leaf, path, at), set()

    def _keep(self, outputs: dict[Path, _Output], path: Path, output: Any) -> None:
        leaves, structure = tree_flatten(output)
        if not all(isinstance(each, (Tensor, int, float, str, type(None))) for each in leaves):
            return  # an object that the rest of the pass may change
        for inner in [each for each in outputs if each[: len(path)] == path]:
            del outputs[inner]
        live = {at for at, each in enumerate(leaves) if isinstance(each, Tensor)}
        copies = [each.clone() if at in live else each for at, each in enumerate(leaves)]
        outputs[path] = _Output(copies, structure, live)
        for own, kept in outputs.items():
            for at in [at for at in kept.live if self._is_spent(outputs, own, at)]:
                kept.leaves[at] = _placeholder(kept.leaves[at])
                kept.live.remove(at)

    def _is_spent(self, outputs: dict[Path, _Output], path: Path, at: int) -> bool:
        readers = self._readers.get((path, at))
        return readers is not None and all(
            any(reader[:depth] in outputs for depth in range(1, len(reader) + 1))
            for reader in readers
        )


def _placeholder(tensor: Tensor) -> Tensor:
    """It takes no memory, and shows if anything reads it after all."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return tensor
    return tensor.new_full((), torch.nan).expand(tensor.shape)


def _units(model: nn.Module) -> Iterator[nn.Module]:
    """The modules worth skipping. A lone layer's output would take more memory than it saves."""
    for parent in model.modules():
        is_list = isinstance(parent, (nn.Sequential, nn.ModuleList))
        for child in parent.children():
            is_called = not isinstance(
                child, (nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)
            )
            if is_called and (is_list or next(child.children(), None) is not None):
                yield child


def _own_modules(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _own_modules(child, units)
