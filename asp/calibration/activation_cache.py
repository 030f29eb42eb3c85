"""Caches the outputs of a model's blocks, so that repeated passes of a batch can skip them.

A *block* is a submodule that has children or is an element of a `Sequential` or `ModuleList`, such
as a transformer layer. Calibrated pruning records a layer's inputs only after the earlier layers
are pruned, so it runs each batch once for every layer. With this cache, the blocks that are already
pruned return their earlier output instead of running, so the total time is linear in the model's
depth. The model's own code still runs between the blocks, so any wiring works: skip connections,
branches, or an encoder with a decoder.

The first pass, called the *survey*, runs the whole model and caches nothing. It records each
output's *readers*: the block calls that use the output's values. A cached output is freed once all
of its readers are cached too, so memory does not grow with depth either.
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

# Identifies one call of a block by the chain of block calls that leads to it. Each link is a
# block's `id` and a count: 1 for the enclosing block's first call of that block, 2 for its second.
CallPath = tuple[tuple[int, int], ...]
# Tensor methods that read no values. `__get__` is any attribute access, usually `.shape`. That
# wrongly includes `.T`, which is accepted because models rarely use it between two blocks.
_SHAPE_METHODS = ("__get__", "__len__", "size", "dim", "numel", "stride")
_METADATA_METHODS = (*_SHAPE_METHODS, "is_contiguous", "is_floating_point")


@dataclass
class _CachedOutput:
    leaves: list[Any]  # The block's output, flattened as a pytree.
    structure: Any
    live: set[int]  # The indices of the tensor leaves that have not been freed.


@dataclass
class _PassState:
    """The state of the forward pass in progress."""

    outputs: dict[CallPath, _CachedOutput] | None  # This batch's cache; None in the survey.
    may_cache: bool  # False once the pass has used a weight that is still to be pruned.
    # The block calls in progress, each with a count of the calls it has made, by the callee's `id`.
    stack: list[tuple[CallPath, collections.Counter[int]]]
    blocks_run: set[nn.Module] = field(default_factory=set)


class ActivationCache:
    """Holds the cached block outputs of each batch.

    Enter `installed()` once, and `running()` around each forward pass. The first pass must be the
    survey.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self.is_on = model, True
        self._outputs: dict[Hashable, dict[CallPath, _CachedOutput]] = {}
        self._pass: _PassState | None = None
        # For the model and each block, a saved copy of its attributes and small buffers.
        self._snapshots: dict[nn.Module, Snapshot] = {}
        # For each output leaf (call path, leaf index), the calls that read it in the survey.
        self._readers: dict[tuple[CallPath, int], set[CallPath]] = {}
        # During the survey, each output tensor and its readers, by the tensor's `id`. The tensor is
        # stored so that it stays alive and Python cannot reuse its id.
        self._readers_by_id: dict[int, tuple[Tensor, set[CallPath]]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Wrap each block's `forward`. On exit, restore all the modules' attributes."""
        blocks, original = set(_blocks(self._model)), snapshot_modules(self._model.modules())
        try:
            for block in blocks:
                vars(block)["forward"] = self._cached_forward(block, block.forward)
            for block in (self._model, *blocks):
                self._snapshots[block] = snapshot_modules(_outside_inner_blocks(block, blocks))
            yield
        finally:
            self._outputs.clear()
            original.restore()

    @contextlib.contextmanager
    def running(self, key: Hashable | None) -> Iterator[None]:
        """Enclose one forward pass, and afterwards undo what it wrote to the modules' attributes.

        `key` identifies the batch, so passes with the same `key` share their cached outputs. The
        key None marks the survey.
        """
        outputs = None if key is None else self._outputs.setdefault(key, {})
        self._pass = current = _PassState(outputs, self.is_on, [((), collections.Counter())])
        try:
            yield
        finally:
            self._pass = None
            self._readers_by_id.clear()
            for block in (self._model, *current.blocks_run):
                self._snapshots[block].restore()

    def stop_caching_this_pass(self) -> None:
        """Cache nothing more in this pass, because it has reached a weight that will change."""
        assert self._pass is not None
        self._pass.may_cache = False

    def turn_off(self) -> None:
        """Drop all cached outputs, and run every block in all later passes."""
        self.is_on = False
        self._outputs.clear()

    def record_reads(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Record which block outputs a call of the torch function `name` reads.

        During the survey, the caller must report every torch call here.
        """
        if name not in _METADATA_METHODS:
            for operand in tree_leaves((args, kwargs)):
                self._record_read(operand)

    def _record_read(self, operand: object) -> None:
        if self._pass is not None and id(operand) in self._readers_by_id:
            self._readers_by_id[id(operand)][1].add(self._pass.stack[-1][0])

    def _record_output(self, path: CallPath, output: object) -> None:
        """Start to track the readers of each tensor that a block call returns in the survey."""
        for index, leaf in enumerate(tree_leaves(output)):
            if isinstance(leaf, Tensor):
                self._record_read(leaf)  # Returning an earlier block's output counts as a read.
                self._readers[path, index] = set()
                self._readers_by_id[id(leaf)] = leaf, self._readers[path, index]

    def _cached_forward(self, block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a block's `forward`, so that it returns the call's cached output if there is one."""

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (current := self._pass) is None:
                return forward(*args, **kwargs)
            caller_path, call_counts = current.stack[-1]
            call_counts[id(block)] += 1
            path = (*caller_path, (id(block), call_counts[id(block)]))
            if current.outputs and (cached := current.outputs.get(path)):
                return tree_unflatten(_cloned(cached.leaves, cached.live), cached.structure)
            current.blocks_run.add(block)
            current.stack.append((path, collections.Counter()))
            try:
                output = forward(*args, **kwargs)
                if current.outputs is None:
                    self._record_output(path, output)
            finally:
                current.stack.pop()
            if current.outputs is not None and current.may_cache:
                self._store(current.outputs, path, output)
            return output

        return call

    def _store(self, outputs: dict[CallPath, _CachedOutput], path: CallPath, output: Any) -> None:
        """Cache a call's output, and free the cached tensors that nothing will read any more."""
        leaves, structure = tree_flatten(output)
        if not all(isinstance(leaf, (Tensor, int, float, str, type(None))) for leaf in leaves):
            # Other objects, such as a KV cache, may be mutated later in the pass. Do not cache
            # them.
            return
        # The calls nested in this one will never run again, so their outputs are dropped.
        for inner_path in [other for other in outputs if other[: len(path)] == path]:
            del outputs[inner_path]
        live = {index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        outputs[path] = _CachedOutput(_cloned(leaves, live), structure, live)

        # A call is skipped in later passes if it, or a call that encloses it, is cached.
        def is_skipped(call: CallPath) -> bool:
            return any(call[:depth] in outputs for depth in range(1, len(call) + 1))

        for producer, cached in outputs.items():
            for index in list(cached.live):
                readers = self._readers.get((producer, index))
                if readers is not None and all(map(is_skipped, readers)):
                    cached.leaves[index] = _placeholder(cached.leaves[index])
                    cached.live.remove(index)


def _cloned(leaves: list[Any], indices: set[int]) -> list[Any]:
    """Clone the leaves at these indices, because the model may write to them in place."""
    return [leaf.clone() if index in indices else leaf for index, leaf in enumerate(leaves)]


def _placeholder(tensor: Tensor) -> Tensor:
    """Return NaNs of the tensor's shape that take no memory, to stand in for a freed output.

    If the model reads them after all, the NaNs spread and reveal the mistake. A tensor that cannot
    hold NaNs in this way is returned as it is.
    """
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return tensor
    return tensor.new_full((), torch.nan).expand(tensor.shape)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules worth caching: members of a list, and modules that have children.

    Caching every single layer would take much more memory and save little time.
    """
    uncallable_or_scripted = (nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)
    for parent in model.modules():
        is_list = isinstance(parent, (nn.Sequential, nn.ModuleList))
        for child in parent.children():
            has_children = next(child.children(), None) is not None
            if (is_list or has_children) and not isinstance(child, uncallable_or_scripted):
                yield child


def _outside_inner_blocks(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield `module` and its descendants, without entering those that are blocks themselves."""
    yield module
    for child in module.children():
        if child not in blocks:
            yield from _outside_inner_blocks(child, blocks)
