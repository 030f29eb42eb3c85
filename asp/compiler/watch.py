"""Keep a compiled graph true to its weights, which Dynamo guards only by shape and dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from asp.compiler import dynamo, eligibility
from asp.compiler.uses import Use
from asp.kernels import records
from asp.kernels.choice import NOT_SPARSE
from asp.kernels.cuda import cusparselt, weights
from asp.model import state

_MOST_REMEMBERED = 1024


class _Expectation:
    """What one weight was like when the graph was compiled. It holds no tensor."""

    def __init__(self, use: Use) -> None:
        assert use.view is not None
        view, parameter = use.view, use.input.tensor
        offset = view.storage_offset() - parameter.storage_offset()
        self._geometry = None if view is parameter else (view.shape, view.stride(), offset)
        self._dtype, self._is_trained = use.dtype, use.is_trained
        self._obstacle, self._wants_kept_gradient = use.obstacle, use.wants_kept_gradient
        self.is_lowered_on_gpu = use.dense_run is None and cusparselt.serves(view)
        if self.is_lowered_on_gpu:
            self._format = self._refreshed_format(view, parameter)
        # A weight that lost its race deserves another once it is pruned further.
        self._lost_as = (
            records.record_of(view).layout if use.dense_run and not use.obstacle else None
        )

    def is_met_by(self, parameter: Tensor) -> bool:
        if self._wants_kept_gradient and eligibility.policy_refusal(parameter):
            return False
        view = parameter
        if self._geometry is not None:
            shape, strides, offset = self._geometry
            view = parameter.detach().as_strided(
                shape, strides, parameter.storage_offset() + offset
            )
        if eligibility.obstacle(parameter, view, self._dtype, self._is_trained) != self._obstacle:
            return False
        if self.is_lowered_on_gpu:
            return self._refreshed_format(view, parameter) == self._format
        if self._lost_as is None:
            return True
        record = records.record_of(view)
        record.drop_packed()
        return record.layout == self._lost_as

    def _refreshed_format(self, view: Tensor, parameter: Tensor) -> str | None:
        return weights.refresh(view, parameter, None if self._is_trained else self._dtype).format


class _Guard:
    """False once a weight that stayed dense could be lowered, or the other way round."""

    def __init__(self, uses: Sequence[Use]) -> None:
        self._expectations = [_Expectation(use) for use in uses]
        # On the CPU a lowered op checks its own weight. These have nobody else to look at them.
        self._always = [
            at
            for at, use in enumerate(uses)
            if use.obstacle == NOT_SPARSE.reason or self._expectations[at].is_lowered_on_gpu
        ]
        self._on_gpu = [at for at in self._always if cusparselt.serves(uses[at].input.tensor)]
        self._approved: set[tuple[int, ...]] = set()

    def __call__(self, *parameters: Tensor) -> bool:
        if self._on_gpu:
            weights.notice_writes([parameters[at] for at in self._on_gpu])
        key = (state.generation(), *map(id, parameters))
        is_known = key in self._approved
        for at in self._always if is_known else range(len(parameters)):
            if not self._expectations[at].is_met_by(parameters[at]):
                return False
        if not is_known:
            if len(self._approved) >= _MOST_REMEMBERED:
                self._approved.clear()
            self._approved.add(key)
        return True


def watch_weights(uses: Sequence[Use]) -> None:
    """Recompile when the model is pruned after its first call, or another instance differs."""
    watched = [use for use in uses if use.is_watched]
    if watched:
        placeholders = [use.input.placeholder for use in watched]
        dynamo.add_guard(placeholders, _Guard(watched), "asp: which weights are sparse has changed")


def note_dense_runs(compiled: Callable[..., Any], uses: Sequence[Use]) -> Callable[..., Any]:
    """Wrap `compiled`, so that the summary can tell why each dense layer ran dense."""
    runs = {
        use.input.position: use.dense_run
        for use in uses
        if use.dense_run
        and use.input.is_persistent
        and not eligibility.is_gathered(use.input.tensor)
    }
    for use in uses:
        if use.dense_run is None:
            runs.pop(use.input.position, None)
    if not runs:
        return compiled
    first, noted_at, noted_address = next(iter(runs)), -1, 0

    def run(*args: Any) -> Any:
        nonlocal noted_at, noted_address
        if noted_at != records.notes or noted_address != args[first].data_ptr():
            for position, dense_run in runs.items():
                records.record_of(args[position]).note(dense_run)
            noted_at, noted_address = records.notes, args[first].data_ptr()
        return compiled(*args)

    return run
