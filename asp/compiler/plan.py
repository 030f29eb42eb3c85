"""The second pass: decide which kernel each match gets, for its output and for its gradients."""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import statically_known_true

from asp import _native
from asp._compat.dynamo import example_value, size_hint
from asp.backends.autotune import (
    FAILED,
    TOO_SMALL,
    TURNED_OFF,
    bucket_of,
    is_too_small,
    most_tokens,
)
from asp.backends.backend import Layout
from asp.backends.devices import backend_for
from asp.compiler import standing, trials
from asp.compiler.fuse import has_epilogue
from asp.compiler.match import Match
from asp.compiler.packed_copies import Contents, PackedCopy, copy_of
from asp.formats.table import GENERAL
from asp.model.runs import DENSE, INPUT_GRADIENT, NOT_SPARSE, OUTPUT, WEIGHT_GRADIENT, Run

_OTHER_OPERAND = Run(DENSE, "the product's other operand is the sparse one")
_NOT_TRANSPOSABLE = Run(DENSE, "the weight's transpose is not 2:4: prune with MASK_2D_BEST")
_NO_KEPT_GRADIENT = Run(DENSE, "no sparse kernel on a GPU: it is masked afterwards")


class Options(NamedTuple):
    """As `asp.compile` takes them."""

    kernels: str = "auto"
    sparse_weight_grad: bool = False


@dataclass(eq=False)
class Plan:
    match: Match
    runs: dict[str, list[Run]] = field(default_factory=dict)  # by role, then by token bucket
    # What the decision rests on. A graph is compiled again once that has changed.
    is_guarded: bool = False
    standing_reason: str | None = None
    contents: Contents | None = None
    keeps_gradient: bool = False
    layouts: dict[str, Layout] = field(default_factory=dict)  # of the copies that the graph takes

    def is_sparse(self, role: str) -> list[bool]:
        by_bucket = [run.kernel != DENSE for run in self.runs.get(role, ())]
        return by_bucket if len(set(by_bucket)) > 1 else [any(by_bucket)]

    @property
    def is_lowered(self) -> bool:
        return any(self.is_sparse(OUTPUT)) or WEIGHT_GRADIENT in self.runs

    def copy(self, role: str = OUTPUT) -> PackedCopy:
        view = self.match.view
        assert view is not None
        view = view.transposed if role == INPUT_GRADIENT else view
        # A policy may move a mask in and out of 2:4. The general format holds it all the way.
        is_general = role in self.layouts and self.layouts[role].format == GENERAL.name
        format = GENERAL.name if is_general and self.match.is_trained else None
        return copy_of(self.match.weight.parameter, view, self.match.output.dtype, format)


def plan(matches: Sequence[Match], options: Options) -> list[Plan]:
    # Every weight is packed before the first timing, which takes turns among the similar ones.
    plans, similar = [examine(each, options) for each in matches], collections.defaultdict(list)
    for each in plans:
        if not each.runs:
            similar[_likeness(each)].append((each.match.weight.parameter, each.copy()))
    lowered = set()
    for each in plans:
        if each.match.node in lowered:
            each.runs[OUTPUT] = [_OTHER_OPERAND]
            continue
        if not each.runs:
            _tune(each, similar[_likeness(each)], options.kernels)
        if each.is_lowered:
            lowered.add(each.match.node)
        else:
            _report(each, options.kernels)
    _settle_copies([each for each in plans if each.contents], options.kernels)
    return plans


def _settle_copies(plans: Sequence[Plan], kernels: str) -> None:
    """Keep the packed copies that the graph takes, and free those that were only timed."""
    timed = [(each, role, each.copy(role)) for each in plans for role in (OUTPUT, INPUT_GRADIENT)]
    for each, role, copy in timed:
        if any(each.is_sparse(role)) and (layout := copy.layout(each.match.weight.parameter)):
            # A forced kernel is right for any density.
            each.layouts[role] = (
                layout._replace(density=math.inf) if kernels == "sparse" else layout
            )
            each.copy(role).is_needed = True
    for *_, copy in timed:
        copy.release()


def examine(match: Match, options: Options) -> Plan:
    """All that can be said without timing. It has no `runs` yet if a sparse kernel could serve."""
    parameter, result = match.weight.parameter, Plan(match)
    result.keeps_gradient = options.sparse_weight_grad and match.is_trained
    if result.keeps_gradient and (refusal := standing.policy_refusal(parameter)):
        raise ValueError(refusal)
    reason: str | None
    if options.kernels == "dense":
        reason = TURNED_OFF.reason
    elif match.view is None:
        reason = standing.exclusion(parameter) or match.unsupported_reason
    elif options.kernels == "auto" and not result.keeps_gradient and _is_always_small(match):
        # It stays dense whatever it holds, so calls need not pay for guarding it.
        reason = standing.exclusion(parameter) or TOO_SMALL.reason
    else:
        result.is_guarded = True
        reason = result.standing_reason = standing.dense_reason(parameter, match.is_trained)
        if reason is None:
            contents = result.copy().current(parameter)
            result.contents, reason = contents._replace(weight=None), contents.reason
    if reason is not None:
        result.runs[OUTPUT] = [Run(DENSE, reason)]
    return result


def _likeness(plan: Plan) -> object:
    assert plan.match.view is not None and plan.contents and plan.contents.layout
    return plan.match.view.shape, plan.contents.layout[:2]


def _tune(plan: Plan, similar: Sequence[trials.Operand], kernels: str) -> None:
    match, parameter, product = plan.match, plan.match.weight.parameter, plan.match.product
    assert product is not None and plan.contents and plan.contents.layout
    geometry, layout = match.geometry, plan.contents.layout
    repacks = match.is_trained or not plan.copy().is_watched
    is_fused = match.output.dim() == 4 and not geometry.is_linear and has_epilogue(match.node)

    def by_bucket(trial: trials.Trial) -> list[Run]:
        return _by_bucket(match, repacks, lambda tokens: trial.tune(tokens, kernels))

    own = (parameter, plan.copy())
    operands = [own, *(each for each in similar if each[1] is not own[1])]
    plan.runs[OUTPUT] = by_bucket(
        trials.ProductTrial(operands, layout, geometry, repacks, is_fused)
    )
    if plan.keeps_gradient:  # which entries get a gradient must not depend on a timing
        plan.runs[WEIGHT_GRADIENT] = [_NO_KEPT_GRADIENT]
        if backend_for(parameter).has_kept_gradient:
            plan.runs[WEIGHT_GRADIENT] = by_bucket(
                trials.KeptGradientTrial([own], layout, geometry)
            )
    needs_input_gradient = match.output.requires_grad and example_value(product.input).requires_grad
    if plan.is_lowered and needs_input_gradient and set(geometry.stride) <= {1}:
        copy = plan.copy(INPUT_GRADIENT)
        transposed: Layout | None = copy.current(parameter).layout
        plan.runs[INPUT_GRADIENT] = [_NOT_TRANSPOSABLE]
        if transposed is not None:
            trial = trials.ProductTrial(
                [(parameter, copy)], transposed, geometry.backwards, repacks
            )
            plan.runs[INPUT_GRADIENT] = by_bucket(trial)


def _by_bucket(match: Match, repacks: bool, tune: Callable[[int], Run]) -> list[Run]:
    """With dynamic shapes, every token count that the graph may meet is decided now."""
    assert match.view is not None
    tokens, backend = match.tokens, backend_for(match.weight.parameter)
    most = min(_most_expected(match), most_tokens(backend, match.view.shape, repacks))
    if isinstance(tokens, int) or size_hint(tokens) is None:
        return [tune(most)]
    runs = [tune(max(1, 3 << bucket_of(most) >> 2))]
    for bucket in reversed(range(bucket_of(most))):
        is_met = bucket and not statically_known_true(tokens > 1 << bucket)
        run = tune(max(2, 3 << bucket >> 2)) if is_met else TOO_SMALL
        # Where it makes no odds, agreeing with the next saves choosing at run time.
        runs.insert(0, runs[0] if run is TOO_SMALL else run)
    return runs


def _most_expected(match: Match) -> int:
    tokens, many = match.tokens, backend_for(match.weight.parameter).saturating_tokens
    return max(tokens, 1) if isinstance(tokens, int) else max(size_hint(tokens) or 0, many)


def _is_always_small(match: Match) -> bool:
    assert match.view is not None
    return match.product is not None and is_too_small(match.view.shape, _most_expected(match))


def _report(plan: Plan, kernels: str) -> None:
    """A masked layer that stays dense against the user's expectation must not do so in silence."""
    parameter, reason = plan.match.weight.parameter, plan.runs[OUTPUT][-1].reason
    mask = standing.mask_of(parameter)
    if kernels == "dense" or mask is None or standing.exclusion(parameter):
        return
    if not plan.is_guarded and not standing.is_gathered(parameter):  # nothing has looked at it yet
        mask.warn_if_lost(parameter, "runs dense")
    has_warned = reason == NOT_SPARSE.reason or reason.startswith(FAILED)
    if kernels == "sparse" and not has_warned:
        raise RuntimeError(
            f'kernels="sparse", but {mask.name!r} cannot run sparse: {reason}. '
            'Use kernels="auto" to leave such layers dense.'
        )
    if reason == _native.missing:
        warnings.warn(f"the model runs dense: {reason}.", stacklevel=2)
