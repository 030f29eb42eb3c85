"""Gather one layer's inputs from all batches, let it change, and go on to the next.

Each pass is an ordinary call of the model, which an exception abandons at that layer. So batches
never share the model's state, and every layer sees its predecessors as they were left. A second
pass of each batch, with the original weights, gives what the dense model has there.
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
from asp.calibration.batches import Batch, Padding, evaluating, with_batch_context
from asp.calibration.hessian import Hessian
from asp.calibration.interception import Interceptor, Multiply, WeightIndex, same_view
from asp.calibration.matmul_calls import Use

_Key = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # a weight's number, and a view of it
_ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_MOST_MOMENTS = 1 << 27  # entries at once, for the experts of one layer
_SAMPLED_ENTRIES = 509


class LayerGroup(NamedTuple):
    """Parts of weights that share their inputs. Each is a weight's number and views of it."""

    parts: list[tuple[int, Sequence[Tensor]]]
    moments: Hessian


@dataclass
class Reading:
    """What to gather."""

    group_size: Callable[[int], int] = lambda number: 1  # that a weight's inputs are padded to
    takes: Callable[[int, Sequence[Tensor]], bool] = lambda number, views: True
    is_full: bool = False  # or else only the moments' diagonal
    is_paired: bool = False  # whether the moments get their drift from the dense model
    # A changed weight's earlier values, laid out as it is.
    original: Callable[[int], Tensor | None] = lambda number: None


@contextlib.contextmanager
def stops(
    model: nn.Module, batches: Sequence[Batch], weights: Sequence[Tensor], reading: Reading
) -> Iterator[Iterator[LayerGroup]]:
    """A part that the model uses more than once stops at its first use."""
    memo = ActivationCache(model)
    with evaluating(model), torch.no_grad(), memo.installed():
        yield _Walk(model, batches, WeightIndex(weights), reading, memo).stops()


class _Abandon(BaseException):
    """No `except Exception` of the model's catches it."""


class _Misled(Exception):
    """Skipping finished calls has changed what the model computes."""


class _Walk:
    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Batch],
        index: WeightIndex,
        reading: Reading,
        memo: ActivationCache,
    ) -> None:
        self.model, self.index, self.reading, self.memo = model, index, reading, memo
        self.done: set[_Key] = set()
        self.unseen = [weight.numel() for weight in index.weights]
        self.samples: dict[_Key, Tensor] = {}  # of the first batch's inputs, in a whole pass
        self._batches = batches

    def stops(self) -> Iterator[LayerGroup]:
        self._run(0, _Survey, None)
        for at in range(len(self._batches)):  # a later batch may take another branch
            while max(self.unseen) > 0 and (stage := self._next_stage(at)) is not None:
                while stage:
                    yield stage.pop(0)

    def _next_stage(self, at: int) -> list[LayerGroup] | None:
        try:
            return self._gather_next(at)
        except (_Misled, ValueError):
            if not self.memo.is_on:
                raise
        self.memo.turn_off()
        return self._gather_next(at)

    def _gather_next(self, at: int) -> list[LayerGroup] | None:
        probe, is_paired = self._run(at, _Probe, True), self.reading.is_paired
        if not probe.found:
            return None
        self._require_same(at, probe.found)
        groups, passed = self._grouped(probe.found)
        wanted = {key for keys in groups for key in keys}
        wants_residual = is_paired and probe.residual is not None
        gathered = [self._new_moments(keys[0]) for keys in groups]
        for number in range(len(self._batches)) if wanted else ():
            own = self._run(number, _Gather, False, wanted, wants_residual)
            dense = self._run(number, _Gather, True, wanted, wants_residual) if is_paired else None
            for keys, moments in zip(groups, gathered, strict=True):
                self._add(moments, keys, own, dense, wants_residual)
        if self.memo.is_on and not all(moments.are_finite() for moments in gathered):
            raise _Misled
        for key in (*wanted, *passed):
            self.done.add(key)
            self.unseen[key[0]] -= sum(view.numel() for view in probe.found[key].views)
        return [
            LayerGroup([(key[0], probe.found[key].views) for key in keys], moments)
            for keys, moments in zip(groups, gathered, strict=True)
        ]

    def _require_same(self, at: int, found: dict[_Key, Use]) -> None:
        for key, use in found.items() if at == 0 and self.memo.is_on else ():
            sample, whole = _sample(use), self.samples.get(key, torch.empty(0))
            if sample.shape != whole.shape or not (sample - whole).norm() <= 1e-3 * whole.norm():
                raise _Misled

    def _grouped(self, found: dict[_Key, Use]) -> tuple[list[list[_Key]], list[_Key]]:
        """The parts to gather now, by their shared inputs; and those that are not taken."""
        groups: dict[Any, list[_Key]] = {}
        passed, entries = [], 0
        for key, use in found.items():
            shared = key if use.source is None else self.reading.group_size(key[0])
            if not self.reading.takes(key[0], use.views):
                passed.append(key)
            elif shared in groups or entries < _MOST_MOMENTS:
                entries += math.prod(use.views[0].shape[1:]) ** 2 * (shared not in groups)
                groups.setdefault(shared, []).append(key)
        return list(groups.values()), passed

    def _new_moments(self, key: _Key) -> Hessian:
        dtype = torch.promote_types(self.index.weights[key[0]].dtype, torch.float32)
        return Hessian(dtype, self.reading.is_full)

    def _add(
        self, moments: Hessian, keys: list[_Key], own: Any, dense: Any, wants_residual: bool
    ) -> None:
        if (key := next((each for each in keys if each in own.found), None)) is None:
            return
        m, twin = self.reading.group_size(key[0]), dense and dense.found.get(key)
        dense_rows = twin.inputs(m) if twin else iter(())
        for rows in own.found[key].inputs(m):
            theirs = next(dense_rows, None)
            # An expert gets other tokens once its router's inputs have changed.
            moments.is_paired &= theirs is not None and theirs.shape == rows.shape
            gaps = [theirs.float() - rows] if theirs is not None and moments.is_paired else []
            if gaps and wants_residual:
                has_both = own.residual is not None and dense.residual is not None
                zeros = rows.new_zeros(len(rows), key[2][0])
                gaps.append(dense.residual.float() - own.residual if has_both else zeros)
            moments.add(rows, *gaps)

    def _run(self, at: int, kind: Any, is_dense: bool | None, *more: Any) -> Any:
        batch = self._batches[at]
        args, kwargs = batch.fresh(self.model)
        interceptor = kind(self, Padding(self.model, args, kwargs), bool(is_dense), *more)
        with (
            torch.random.fork_rng(devices=[]),  # so that a model that draws does so alike
            self.memo.running(None if is_dense is None else (at, is_dense)),
            contextlib.suppress(_Abandon),
            with_batch_context(batch, self.model),
            interceptor,
        ):
            self.model(*args, **kwargs)
        return interceptor


class _Pass(Interceptor):
    def __init__(self, walk: _Walk, padding: Padding, is_dense: bool) -> None:
        super().__init__(walk.index, padding)
        self._walk, self._is_dense = walk, is_dense
        self.found: dict[_Key, Use] = {}
        self.residual: Tensor | None = None  # what a lone linear's output is added to, as rows
        self._output: Tensor | None = None

    def is_wanted(self, number: int) -> bool:
        return self._walk.unseen[number] > 0

    def notice(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        y = self._output
        if y is None or name not in _ADDITIONS or kwargs or len(args) != 2 or len(self.found) > 1:
            return
        for own, other in (args, args[::-1]):
            if _is_view_of(own, y) and isinstance(other, Tensor) and other.shape == own.shape:
                (use,), like_output = self.found.values(), torch.empty_like(y, dtype=other.dtype)
                same_view(like_output, y, own).copy_(other)
                self.residual = use.rows_of and use.rows_of(like_output)  # type: ignore[assignment]
                raise _Abandon

    def _new(self, found: list[tuple[int, Use]]) -> dict[_Key, Use]:
        keyed = {_key(number, use): use for number, use in found}
        new = {key: use for key, use in keyed.items() if key not in self._walk.done}
        if new:
            self._walk.memo.freeze()
        return {key: use for key, use in new.items() if key not in self.found}

    def _multiply(self, multiply: Multiply) -> Any:
        original = self._walk.reading.original
        return multiply(
            lambda each: self.index.replaced(each, original) if self._is_dense else each
        )


class _Survey(_Pass):
    """A whole pass, before anything has changed."""

    def notice(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._walk.memo.note_reads(name, args, kwargs)

    def product(self, found: list[tuple[int, Use]], multiply: Multiply) -> Any:
        for number, use in found:
            self._walk.samples.setdefault(_key(number, use), _sample(use))
        return self._multiply(multiply)


class _Probe(_Pass):
    """Finds the next parts: those of one call, or the linears of one input."""

    def product(self, found: list[tuple[int, Use]], multiply: Multiply) -> Any:
        if not (new := self._new(found)):
            return self._multiply(multiply)
        first, *others = [*self.found.values(), *new.values()]
        if self.found and any(use.source is not first.source for use in others):
            raise _Abandon
        self.found.update({key: use.kept() for key, use in new.items()})
        if first.source is None:
            raise _Abandon
        self._output = self._multiply(multiply)
        return self._output


class _Gather(_Pass):
    def __init__(
        self, walk: _Walk, padding: Padding, is_dense: bool, wanted: set[_Key], wants_residual: bool
    ) -> None:
        super().__init__(walk, padding, is_dense)
        self._wanted, self._wants_residual = wanted, wants_residual

    def product(self, found: list[tuple[int, Use]], multiply: Multiply) -> Any:
        new = self._new(found)
        own = {key: use.kept() for key, use in new.items() if key in self._wanted}
        if new and self.found and not own:
            raise _Abandon
        self.found.update(own)
        use = next(iter(own.values()), None)
        if use is None:
            return self._multiply(multiply)
        if use.source is None or (
            len(self.found) == len(self._wanted) and not self._wants_residual
        ):
            raise _Abandon
        # Only the next linear of this input, or an addition, is still to come. Neither needs it.
        self._output = use.source.new_zeros(*use.source.shape[:-1], len(use.views[0]))
        return self._output


def _key(number: int, use: Use) -> _Key:
    view = use.views[0]
    return number, int(view.storage_offset()), tuple(view.shape), view.stride()


def _sample(use: Use) -> Tensor:
    """Enough of its inputs to tell whether they have changed."""
    flat = next(use.inputs(1), torch.empty(0)).flatten().float()
    return torch.cat([flat[:: len(flat) // _SAMPLED_ENTRIES | 1], flat.norm()[None] / 99]).cpu()


def _is_view_of(tensor: Any, whole: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.numel() == whole.numel() > 0
        and tensor.data_ptr() == whole.data_ptr()
    )
