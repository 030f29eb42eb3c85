"""Collects one layer's Hessian from all batches, lets the caller prune the layer, and moves on.

A layer's Hessian is XᵀX, where the rows of X are its inputs. To get those inputs, each *pass* calls
the model from the start, and an exception aborts the call at the layer in question. Each layer
therefore sees the outputs of its already pruned predecessors. No call is ever suspended, so one
batch cannot see state that another left on the model. To save time, an activation cache skips the
*blocks* (submodules such as a transformer layer) that are already pruned, and returns their earlier
outputs. There are three kinds of pass:

1. One survey runs the first batch through the whole model, before anything has changed.
2. A search pass finds the next weights to prune.
3. Collecting passes run every batch up to those weights, and take their inputs. Optionally, each
   batch also runs with the original weights, which gives the inputs in the dense model.

The unit of work is a *part*: the view of a weight that one matmul multiplies by. That is usually
the whole weight, but may be one expert of a stacked mixture-of-experts weight, or one group of a
convolution. A *use* (`WeightUse`) is one such multiplication. Its `views` make up the part, and
`inputs(m)` yields the rows of X in chunks, with their length padded to a multiple of m. Its
`source` is the input tensor of a linear, or None for other ops.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asp.calibration.activation_cache import ActivationCache
from asp.calibration.algebra import mixed_precision
from asp.calibration.batches import Batch, Padding, eval_mode
from asp.calibration.hessian import Hessian
from asp.calibration.interception import Interceptor, RunMatmul, WeightLookup, same_view
from asp.calibration.matmul_calls import WeightUse
from asp.masks.matrix import to_matrix

_ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")
# The limit on the Hessians that are collected at once. The experts of a mixture-of-experts layer
# may exceed it, and are then collected in several rounds.
_MAX_HESSIAN_ENTRIES = 1 << 27
# A fingerprint is a sample of about this many of a part's inputs. Comparing it with the survey's
# shows whether the cache has changed what the model computes.
_FINGERPRINT_ENTRIES = 509


class LayerGroup(NamedTuple):
    """Parts that multiply the same inputs, such as Q, K and V, and their shared Hessian."""

    parts: list[tuple[int, Sequence[Tensor]]]  # Each is a weight's index and views of that weight.
    hessian: Hessian


@dataclass
class CollectionOptions:
    """What to collect. Each function's first argument is the index of a weight."""

    # The m of the weight's N:M pattern. Its inputs are padded to a multiple of that.
    group_size: Callable[[int], int] = lambda index: 1
    # Whether to collect for the part that has these views.
    accepts: Callable[[int, Sequence[Tensor]], bool] = lambda index, views: True
    full_hessian: bool = False  # If False, only the Hessian's diagonal is collected.
    # Whether to run the dense model too, so that `Hessian.drift` can tell how far pruning the
    # earlier layers has moved this layer's outputs.
    drift: bool = False
    # The values that a weight had before pruning, with its strides; None if it is unchanged.
    original_weight: Callable[[int], Tensor | None] = lambda index: None
    use_bfloat16: bool = False  # Whether to run the model under bfloat16 autocast.


@contextlib.contextmanager
def layer_groups(
    model: nn.Module, batches: Sequence[Batch], weights: list[Tensor], options: CollectionOptions
) -> Iterator[Iterator[LayerGroup]]:
    """Give an iterator over the layer groups of `weights`, in the order in which they run.

    The caller may change a group's weights in place before it takes the next group. A part that the
    model uses several times in a pass gets the inputs of its first use only.
    """
    cache = ActivationCache(model)
    with eval_mode(model), torch.no_grad(), cache.installed():
        yield _Collector(model, batches, WeightLookup(weights), options, cache).groups()


class _Part(NamedTuple):
    """Identifies a view of a weight across passes."""

    weight_index: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _AbortPass(BaseException):
    """Ends a pass early. It is a BaseException so that the model's `except Exception` misses it."""


class _CacheMismatch(Exception):
    """Skipping cached blocks has changed what the model computes."""


@dataclass
class _Collector:
    """Runs the passes, and tracks which parts are finished."""

    model: nn.Module
    batches: Sequence[Batch]
    lookup: WeightLookup
    options: CollectionOptions
    cache: ActivationCache

    def __post_init__(self) -> None:
        self.finished: set[_Part] = set()
        # For each weight, the number of its entries that are in no finished part.
        self.entries_left = [weight.numel() for weight in self.lookup.weights]
        self.fingerprints: dict[_Part, Tensor] = {}  # Of each part's inputs in the survey.
        self.wanted: set[_Part] = set()  # The parts that are being collected now.
        self.wants_residual = False  # Whether their output is added to a residual stream.

    def groups(self) -> Iterator[LayerGroup]:
        self._run(_SurveyPass, batch_index=0, is_dense=False)
        # Every batch is searched, as a later one may take a branch that the earlier ones did not.
        for index in range(len(self.batches)):
            while max(self.entries_left) > 0 and (groups := self._next_groups(index)) is not None:
                while groups:
                    yield groups.pop(0)  # Popping frees each Hessian once the caller drops it.

    def _next_groups(self, batch_index: int) -> list[LayerGroup] | None:
        """Collect the next groups that this batch reaches, or return None if it reaches no more."""
        try:
            return self._collect(batch_index)
        except (_CacheMismatch, ValueError):
            if not self.cache.is_on:
                raise
        # The model may depend on a side effect of a skipped block, so go on without the cache.
        self.cache.turn_off()
        return self._collect(batch_index)

    def _collect(self, batch_index: int) -> list[LayerGroup] | None:
        """Search this batch for the next parts, and collect their Hessians from all batches."""
        # The search uses the original weights, so that its inputs are comparable to the survey's.
        search = self._run(_SearchPass, batch_index, is_dense=True)
        if not search.uses:
            return None
        if batch_index == 0 and self.cache.is_on:
            self._check_against_survey(search.uses)
        groups, rejected = self._group_by_input(search.uses)
        self.wanted = {part for parts in groups for part in parts}
        self.wants_residual = self.options.drift and search.residual is not None
        hessians = [self._new_hessian(parts, search.uses[parts[0]].views) for parts in groups]
        for index in range(len(self.batches) if groups else 0):
            pruned = self._run(_CollectPass, index, is_dense=False)
            dense = self._run(_CollectPass, index, is_dense=True) if self.options.drift else None
            for parts, hessian in zip(groups, hessians, strict=True):
                if part := next((part for part in parts if part in pruned.uses), None):
                    self._add_rows(hessian, part, pruned, dense)
        if self.cache.is_on and not all(hessian.is_finite() for hessian in hessians):
            raise _CacheMismatch  # The cache leaves NaNs in place of the outputs that it has freed.
        for part in (*self.wanted, *rejected):
            self.finished.add(part)
            self.entries_left[part.weight_index] -= sum(map(torch.numel, search.uses[part].views))
        return [
            LayerGroup([(part.weight_index, search.uses[part].views) for part in parts], hessian)
            for parts, hessian in zip(groups, hessians, strict=True)
        ]

    def _check_against_survey(self, uses: dict[_Part, WeightUse]) -> None:
        """Raise if the parts' inputs differ from those in the survey, which used no cache."""
        for part, use in uses.items():
            now, before = _fingerprint(use), self.fingerprints.get(part, torch.empty(0))
            if now.shape != before.shape or not (now - before).norm() <= 1e-3 * before.norm():
                raise _CacheMismatch

    def _group_by_input(
        self, uses: dict[_Part, WeightUse]
    ) -> tuple[list[list[_Part]], list[_Part]]:
        """Return the groups of parts that share a Hessian, and the parts that the options reject.

        Parts beyond the memory limit are in neither list, so the next search finds them again.
        """
        groups: dict[_Part | int, list[_Part]] = {}
        rejected, entries = [], 0
        for part, use in uses.items():
            # All linears that one search finds have the same input. They can share a Hessian if
            # they have the same group size, and so pad that input alike. Other parts share nothing.
            key = part if use.source is None else self.options.group_size(part.weight_index)
            if not self.options.accepts(part.weight_index, use.views):
                rejected.append(part)
            elif key in groups:
                groups[key].append(part)
            elif entries < _MAX_HESSIAN_ENTRIES:
                groups[key], entries = [part], entries + math.prod(part.shape[1:]) ** 2
        return list(groups.values()), rejected

    def _new_hessian(self, parts: list[_Part], views: Sequence[Tensor]) -> Hessian:
        """Return empty sums for a group of parts, the first of which has these views."""
        dtype, weight = torch.promote_types(views[0].dtype, torch.float32), None
        if self.options.drift and len(parts) == len(views) == 1:
            weight = to_matrix(views[0].data, self.options.group_size(parts[0].weight_index))
        # The methods that use the drift also damp the Hessian by far more than bfloat16 rounds it.
        return Hessian(dtype, self.options.full_hessian, self.options.drift, weight)

    def _add_rows(self, hessian: Hessian, part: _Part, pruned: _Pass, dense: _Pass | None) -> None:
        """Add one batch's inputs of a part, and their differences from the dense model's."""
        m = self.options.group_size(part.weight_index)
        dense_chunks = dense.uses[part].inputs(m) if dense and part in dense.uses else iter(())
        for rows in pruned.uses[part].inputs(m):
            dense_rows, errors = next(dense_chunks, None), []
            # An expert may get other tokens than in the dense model, as its router's inputs differ.
            # `matches_dense` stays True only while the rows of both models can be paired.
            hessian.matches_dense &= dense_rows is not None and dense_rows.shape == rows.shape
            if dense and dense_rows is not None and hessian.matches_dense:
                errors.append(dense_rows - rows)
                if self.wants_residual and (pruned.residual is None or dense.residual is None):
                    errors.append(rows.new_zeros(len(rows), part.shape[0]))
                elif self.wants_residual:
                    errors.append(dense.residual - pruned.residual)  # type: ignore[operator, union-attr]
            # `errors` holds the dense model's inputs minus these, and then the same difference for
            # the residual stream.
            hessian.add(rows, *errors)

    def _run(self, kind: type[_Pass], batch_index: int, is_dense: bool) -> _Pass:
        """Run one pass of a batch, with the original weights if `is_dense`, and return it."""
        batch = self.batches[batch_index]
        # `Padding` leaves the batch's padding tokens out of the rows of X.
        interceptor = kind(self, Padding(self.model, batch), is_dense)
        cache_key = None if kind is _SurveyPass else (batch_index, is_dense)
        # If the model draws random numbers, forking the RNG gives it the same ones in each pass.
        same_draws, until_aborted = torch.random.fork_rng([]), contextlib.suppress(_AbortPass)
        autocast = mixed_precision(self.lookup.weights[0].device, self.options.use_bfloat16)
        with same_draws, autocast, self.cache.running(cache_key), until_aborted, interceptor:
            batch.run(self.model)
        return interceptor


class _Pass(Interceptor):
    """One forward pass. Afterwards, `uses` has the inputs of the parts that it stopped for.

    The base class calls `on_call` before every torch call, and `on_matmul` in place of every
    matmul. `on_matmul` gets (weight index, use) pairs, and `run`: `run(f)` computes the matmul with
    `f` applied to each operand.
    """

    def __init__(self, collector: _Collector, padding: Padding, is_dense: bool) -> None:
        super().__init__(collector.lookup, padding)
        self._collector, self._is_dense = collector, is_dense
        self.uses: dict[_Part, WeightUse] = {}
        # If the pass found a single linear, the rows of the tensor that its output is added to.
        self.residual: Tensor | None = None
        self._linear_output: Tensor | None = None

    def is_wanted(self, index: int) -> bool:
        return self._collector.entries_left[index] > 0

    def on_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """If this call adds the linear's output to a residual stream, save the stream and abort."""
        y = self._linear_output
        if y is None or name not in _ADDITIONS or kwargs or len(args) != 2 or len(self.uses) > 1:
            return
        for view, other in (args, args[::-1]):
            if _is_full_view(view, y) and isinstance(other, Tensor) and other.shape == view.shape:
                # The model may have reshaped or transposed y. Bring the residual into y's layout.
                (use,), residual = self.uses.values(), torch.empty_like(y, dtype=other.dtype)
                same_view(residual, y, view).copy_(other)
                # `rows_of` flattens a tensor to rows, and drops the padding tokens.
                self.residual = use.rows_of(residual) if use.rows_of else None
                raise _AbortPass

    def _new_parts(self, uses: list[tuple[int, WeightUse]]) -> dict[_Part, WeightUse]:
        """Return the uses of unfinished parts that this pass has not recorded yet.

        Once a pass reaches an unfinished part, its later outputs will change and are not cached.
        """
        parts = {_part_of(index, use): use for index, use in uses}
        if unfinished := [part for part in parts if part not in self._collector.finished]:
            self._collector.cache.stop_caching_this_pass()
        return {part: parts[part] for part in unfinished if part not in self.uses}

    def _compute(self, run: RunMatmul) -> Any:
        """Run the matmul, with the weight's original values if this is a dense pass."""
        original = self._collector.options.original_weight
        return run(lambda x: self.lookup.substitute(x, original) if self._is_dense else x)


class _SurveyPass(_Pass):
    """Runs the whole model, to fingerprint each part's inputs.

    It also tells the cache which submodules read each output, so that the cache can free outputs.
    """

    def on_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._collector.cache.record_reads(name, args, kwargs)

    def on_matmul(self, uses: list[tuple[int, WeightUse]], run: RunMatmul) -> Any:
        for index, use in uses:
            self._collector.fingerprints.setdefault(_part_of(index, use), _fingerprint(use))
        return self._compute(run)


class _SearchPass(_Pass):
    """Finds the next unfinished parts: those of one call, or consecutive linears of one input."""

    def on_matmul(self, uses: list[tuple[int, WeightUse]], run: RunMatmul) -> Any:
        if not (new := self._new_parts(uses)):
            return self._compute(run)
        first, *others = [*self.uses.values(), *new.values()]
        if self.uses and any(use.source is not first.source for use in others):
            raise _AbortPass
        self.uses.update({part: use.with_copied_inputs() for part, use in new.items()})
        if first.source is None:  # Only a linear has a `source`, the input that others may share.
            raise _AbortPass
        self._linear_output = self._compute(run)
        return self._linear_output


class _CollectPass(_Pass):
    """Records the inputs of the parts in `collector.wanted`, and the residual stream if needed."""

    def on_matmul(self, uses: list[tuple[int, WeightUse]], run: RunMatmul) -> Any:
        new, wanted = self._new_parts(uses), self._collector.wanted
        taken = {part: use.with_copied_inputs() for part, use in new.items() if part in wanted}
        if new and self.uses and not taken:  # The pass has moved on to a later layer.
            raise _AbortPass
        if not taken:
            return self._compute(run)
        self.uses.update(taken)
        use = next(iter(taken.values()))
        is_complete = len(self.uses) == len(wanted) and not self._collector.wants_residual
        if use.source is None or is_complete:
            raise _AbortPass
        # Only the next linear of this input, or the residual add, is still needed. Neither depends
        # on this linear's values, so zeros stand in for its output.
        self._linear_output = use.source.new_zeros(*use.source.shape[:-1], len(use.views[0]))
        return self._linear_output


def _part_of(weight_index: int, use: WeightUse) -> _Part:
    view = use.views[0]
    return _Part(weight_index, int(view.storage_offset()), tuple(view.shape), view.stride())


def _fingerprint(use: WeightUse) -> Tensor:
    """Return a few hundred of the inputs and their scaled norm: enough to notice a change."""
    flat = next(use.inputs(1), torch.empty(0)).flatten().float()
    # The step is made odd, as an even one would keep sampling the same few channels.
    step = len(flat) // _FINGERPRINT_ENTRIES | 1
    # The norm covers the inputs that the sample misses. It is scaled down so as not to dominate.
    return torch.cat([flat[::step], flat.norm()[None] / 99]).cpu()


def _is_full_view(tensor: object, base: Tensor) -> bool:
    """Return whether `tensor` is all of `base`, perhaps reshaped or transposed."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return tensor.numel() == base.numel() > 0 and tensor.data_ptr() == base.data_ptr()
