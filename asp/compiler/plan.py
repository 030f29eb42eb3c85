"""The second pass: decide which kernel each match gets, for its output and for its gradients."""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from asp import _native
from asp._compat.dynamo import example_value
from asp.backends.autotune import FAILED, TOO_SMALL, TURNED_OFF, is_too_small
from asp.backends.backend import WeightTraits
from asp.backends.devices import backend_for
from asp.compiler import mask_lookup
from asp.compiler.autotuning_inputs import Trial, most_expected_tokens
from asp.compiler.match import Match
from asp.compiler.packed_copies import Recipe, copy_of
from asp.compiler.packed_inputs import Need, is_as_fast
from asp.formats.table import GENERAL
from asp.state.runs import DENSE, INPUT_GRADIENT, NOT_SPARSE, OUTPUT, WEIGHT_GRADIENT, Run
from asp.state.versions import REPACKED, is_unwatchable

_OTHER_OPERAND = Run(DENSE, "the product's other operand is the sparse one")
_NOT_TRANSPOSABLE = Run(DENSE, "the weight's transpose is not 2:4: prune with MASK_2D_BEST")
_NO_KEPT_GRADIENT = Run(DENSE, "no sparse kernel on a GPU: it is masked afterwards")
_NO_SMALLER = "packing would not make it smaller"
# The `kernels` of an export: sparse wherever packing saves space, as its file holds no dense copy.
PACKED = "packed"


class Options(NamedTuple):
    """As `asp.compile` takes them."""

    kernels: str = "auto"
    sparse_weight_grad: bool = False

    @property
    def tuning(self) -> str:
        """`kernels`, as the autotuner knows it."""
        return "sparse" if self.kernels == PACKED else self.kernels


@dataclass
class Plan:
    """For one match. Each role is one of OUTPUT, INPUT_GRADIENT and WEIGHT_GRADIENT."""

    runs: dict[str, list[Run]] = field(default_factory=dict)  # by role, then by token bucket
    needs: dict[str, Need] = field(default_factory=dict)  # by role: what its op takes
    dense_need: Need | None = None  # that a weight without a kernel stays so
    still_holds: Callable[[Tensor], bool] | None = None  # for a weight; None if it does for any

    @property
    def is_lowered(self) -> bool:
        return bool(self.needs)

    def is_sparse(self, role: str) -> list[bool]:
        by_bucket = [run.kernel != DENSE for run in self.runs.get(role, ())]
        return by_bucket if len(set(by_bucket)) > 1 else [any(by_bucket)]


def plan(matches: Sequence[Match], options: Options) -> dict[Match, Plan]:
    # Every weight is packed before the first timing, which takes turns among the similar ones.
    plans = {match: examine(match, options) for match in matches}
    undecided, similar = [m for m in matches if not plans[m].runs], collections.defaultdict(list)
    for match in undecided:
        similar[_likeness(match)].append((match.weight.parameter, _recipe(match)))
    lowered = set()
    for match, own in plans.items():
        if match.node in lowered:
            own.runs[OUTPUT] = [_OTHER_OPERAND]
            continue
        if not own.runs:
            _tune(match, own, similar[_likeness(match)], options)
        if own.is_lowered:
            lowered.add(match.node)
        else:
            _report(match, own, options.kernels)
    for match in undecided:  # the copies that were only timed
        for recipe in (_recipe(match), _transposed(_recipe(match))):
            copy_of(match.weight.parameter, recipe).release()
    return plans


def examine(match: Match, options: Options) -> Plan:
    """All that can be said without timing. It has no `runs` yet if a sparse kernel could serve."""
    parameter, is_trained, result = match.weight.parameter, match.is_trained, Plan()
    keeps_gradient = options.sparse_weight_grad and is_trained
    if keeps_gradient and (refusal := mask_lookup.policy_refusal(parameter)):
        raise ValueError(refusal)
    reason: str | None
    if options.kernels == "dense":
        reason = TURNED_OFF.reason
    elif match.view is None:
        reason = mask_lookup.exclusion(parameter) or match.unsupported_reason
    elif options.kernels == "auto" and not keeps_gradient and _is_always_small(match):
        # It stays dense whatever it holds, so calls need not pay for guarding it.
        reason = mask_lookup.exclusion(parameter) or TOO_SMALL.reason
    else:
        reason = known = mask_lookup.dense_reason(parameter, is_trained)
        result.still_holds = lambda weight: (
            mask_lookup.dense_reason(weight, is_trained) == known
            and not (keeps_gradient and mask_lookup.policy_refusal(weight))
        )
        if known is None and isinstance(found := _layout(parameter, _recipe(match)), str):
            reason, result.dense_need = found, Need(_recipe(match), found)
        elif known is None and options.kernels == PACKED and not _saves_space(found):
            reason = _NO_SMALLER
    if reason is not None:
        result.runs[OUTPUT] = [Run(DENSE, reason)]
    return result


def _tune(
    match: Match, plan: Plan, similar: Sequence[tuple[Tensor, Recipe]], options: Options
) -> None:
    parameter, recipe, holds = match.weight.parameter, _recipe(match), plan.still_holds
    assert match.product is not None and holds is not None
    kernels = options.tuning
    is_shared = is_unwatchable(parameter) and not match.is_trained  # training repacks anyway

    def explained(run: Run) -> Run:
        lost = is_shared and run.kernel == DENSE and run is not TOO_SMALL
        return run._replace(reason=f"{run.reason} when {REPACKED}") if lost else run

    def decide(role: str, trial: Trial) -> None:
        plan.runs[role] = list(map(explained, trial.tune(kernels)))
        if any(plan.is_sparse(role)):
            # A policy may move a mask in and out of 2:4. The general format holds it all the way.
            is_pinned = match.is_trained and trial.layout.format == GENERAL.name
            density = math.inf if kernels == "sparse" else trial.layout.density
            pinned = trial.recipe._replace(format=GENERAL.name if is_pinned else None)
            plan.needs[role] = Need(pinned, trial.layout._replace(density=density))
            copy_of(parameter, pinned).is_needed = True

    decide(OUTPUT, output := Trial(match, OUTPUT, recipe, similar))
    if not plan.is_lowered:  # it deserves another timing once it is pruned further, or unshared
        lost_as = output.layout
        plan.still_holds = lambda weight: (
            holds(weight)
            and (not is_shared or is_unwatchable(weight))
            and is_as_fast(
                lost_as, copy_of(weight, recipe).current(weight, keeps_tensors=False).layout
            )
        )
    if options.sparse_weight_grad and match.is_trained:
        # Lowered either way: which entries get a gradient must not depend on a timing.
        plan.needs[WEIGHT_GRADIENT], plan.runs[WEIGHT_GRADIENT] = (
            Need(recipe, None),
            [_NO_KEPT_GRADIENT],
        )
        if backend_for(parameter).has_kept_gradient:
            plan.runs[WEIGHT_GRADIENT] = Trial(match, WEIGHT_GRADIENT, recipe).tune(kernels)
    is_wanted = match.output.requires_grad and example_value(match.product.input).requires_grad
    if plan.is_lowered and is_wanted and set(match.geometry.stride) <= {1}:
        plan.runs[INPUT_GRADIENT] = [_NOT_TRANSPOSABLE]
        if isinstance(_layout(parameter, _transposed(recipe)), WeightTraits):
            decide(INPUT_GRADIENT, Trial(match, INPUT_GRADIENT, _transposed(recipe)))


def _recipe(match: Match) -> Recipe:
    assert match.view is not None
    return Recipe(match.view, match.output.dtype, match.weight.parameter.device)


def _likeness(match: Match) -> object:
    recipe = _recipe(match)
    return recipe.view.shape, recipe.device, _layout(match.weight.parameter, recipe)[:2]


def _transposed(recipe: Recipe) -> Recipe:
    return recipe._replace(view=recipe.view.transposed)


def _layout(parameter: Tensor, recipe: Recipe) -> WeightTraits | str:
    return copy_of(parameter, recipe).current(parameter).layout


def _saves_space(layout: Any) -> bool:
    """The general format has a byte for each value's place."""
    size = layout.dtype.itemsize
    return layout.format != GENERAL.name or layout.density * (size + 1) < size  # type: ignore[no-any-return]


def _is_always_small(match: Match) -> bool:
    return bool(match.product) and is_too_small(
        _recipe(match).view.shape, most_expected_tokens(match)
    )


def _report(match: Match, plan: Plan, kernels: str) -> None:
    """A masked layer that stays dense against the user's expectation must not do so in silence."""
    parameter, reason = match.weight.parameter, plan.runs[OUTPUT][-1].reason
    mask = mask_lookup.mask_of(parameter)
    if kernels == "dense" or mask is None or mask_lookup.exclusion(parameter):
        return
    if plan.still_holds is None and not mask_lookup.is_gathered(
        parameter
    ):  # nothing looked at it yet
        mask.warn_if_lost(parameter, "runs dense")
    has_warned = reason == NOT_SPARSE.reason or reason.startswith(FAILED)
    if kernels == "sparse" and not has_warned:
        raise RuntimeError(
            f'kernels="sparse", but {mask.name!r} cannot run sparse: {reason}. '
            'Use kernels="auto" to leave such layers dense.'
        )
    if reason == _native.missing:
        warnings.warn(f"the model runs dense: {reason}.", stacklevel=2)
