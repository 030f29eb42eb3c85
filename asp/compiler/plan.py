"""Chooses the sparse or the dense kernel for each matmul that match.py has found in a graph.

A `Match` is a matmul node together with its weight. Its `view` gives the shape and strides with
which the matmul reads that weight. A choice is a `Run`: a kernel's name, and the reason that
`asp.summary` shows. A choice is made for each *role* of the weight: the forward pass (OUTPUT), the
gradient of the input and the gradient of the weight. With dynamic shapes, it is also made for each
*bucket* of token counts (matmul rows). Bucket `b` ends at `2**b` tokens.

To *lower* a matmul is to replace it by one of asp's ops, which reads a *packed* (compact) copy of
the weight. A `CopySpec` identifies such a copy, and its *traits* are its format, dtype and density.
GENERAL is the format that holds any sparsity pattern. A `Requirement` is what the graph needs from
a weight on each call, and *the guard* is the Dynamo guard that checks it. A *mask* records which
entries of a weight are pruned. An *exclusion* is the user's request to keep a layer dense.
"""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from asp import _native
from asp._compat.dynamo import example_value
from asp.backends.autotune import FAILED, TOO_SMALL, TURNED_OFF, is_too_small
from asp.backends.backend import WeightTraits
from asp.backends.devices import backend_for
from asp.compiler import mask_lookup
from asp.compiler.autotuning_inputs import MatmulTuner, Similar, max_expected_tokens
from asp.compiler.match import Match
from asp.compiler.packed_copies import CopySpec, copy_of, pack_cached
from asp.compiler.packed_inputs import Requirement, is_as_fast
from asp.formats.table import GENERAL
from asp.state.runs import DENSE, INPUT_GRADIENT, NOT_SPARSE, OUTPUT, WEIGHT_GRADIENT, Run
from asp.state.versions import REPACKED, is_unwatchable

_OTHER_OPERAND = Run(DENSE, "the matmul's other operand runs sparse, and only one operand can")
_NOT_TRANSPOSABLE = Run(DENSE, "the weight's transpose is not 2:4. Prune with MASK_2D_BEST")
_NO_GRADIENT_KERNEL = Run(DENSE, "no sparse kernel on a GPU, so the dense gradient is masked")


class Options(NamedTuple):
    """The options of asp's compiler. The first two are those of `asp.compile`."""

    kernels: str = "auto"  # "auto" times each layer. "sparse" and "dense" force one kernel.
    sparse_weight_grad: bool = False  # True leaves out the gradients of pruned entries.
    # True in `asp.export`. Its file stores a lowered weight only in packed form, so it lowers a
    # weight only if packing makes it smaller. A masked layer that stays dense is then no error,
    # even with `kernels="sparse"`.
    is_export: bool = False


@dataclass
class Plan:
    """The kernels chosen for one match, and the conditions under which that choice stays valid."""

    runs: dict[str, list[Run]] = field(default_factory=dict)  # By role, and then by token bucket.
    inputs: dict[str, Requirement] = field(default_factory=dict)  # The op's tensors, by role.
    # Set if the weight's values ruled out a sparse kernel. The guard checks it on every call.
    stays_dense: Requirement | None = None
    # Tells whether the plan suits a given weight. Models of one class can share a compiled graph,
    # so the guard calls this for weights that it has not seen yet, and again after a mask or an
    # exclusion has changed. None if the plan suits any weight.
    still_holds: Callable[[Tensor], bool] | None = None

    @property
    def is_lowered(self) -> bool:
        """Whether the matmul is replaced by one of asp's ops."""
        return bool(self.inputs)

    @property
    def needs_timing(self) -> bool:
        """Whether a sparse kernel is possible, and the autotuner has yet to decide."""
        return not self.runs

    def is_sparse(self, role: str) -> list[bool]:
        """Return whether each token bucket runs sparse, or a single item if all buckets agree."""
        by_bucket = [run.kernel != DENSE for run in self.runs.get(role, ())]
        return by_bucket if len(set(by_bucket)) > 1 else [any(by_bucket)]


def plan_all(matches: Sequence[Match], options: Options) -> dict[Match, Plan]:
    """Return a complete plan for each match."""
    # This packs all weights before any is timed. A timing alternates between weights of the same
    # shape and format, so that none stays in the CPU's cache, and only packing shows the format.
    plans = {match: plan_without_timing(match, options) for match in matches}
    to_time = [match for match in matches if plans[match].needs_timing]
    similar = collections.defaultdict(list)
    for match in to_time:
        similar[_similarity_key(match)].append((match.weight.parameter, _spec(match)))
    lowered_nodes = set()
    for match, plan in plans.items():
        if match.node in lowered_nodes:  # In `a @ b`, both operands can be weights.
            plan.runs[OUTPUT] = [_OTHER_OPERAND]
            continue
        if plan.needs_timing:
            _autotune(match, plan, similar[_similarity_key(match)], options)
        if plan.is_lowered:
            lowered_nodes.add(match.node)
        else:
            _warn_or_raise_if_masked(match, plan, options)
    for match in to_time:  # Free the copies that were packed only to be timed.
        for is_transposed in (False, True):
            copy_of(match.weight.parameter, _spec(match, is_transposed)).release()
    return plans


def plan_without_timing(match: Match, options: Options) -> Plan:
    """Return a dense plan if a sparse kernel is ruled out, or else a plan that `needs_timing`."""
    parameter, is_trained, plan = match.weight.parameter, match.is_trained, Plan()
    masks_gradient = options.sparse_weight_grad and is_trained
    # Some mask-update algorithms, such as RigL, need the gradients of pruned entries. If one of
    # them updates this weight's mask, `policy_conflict` returns an error message.
    if masks_gradient and (conflict := mask_lookup.policy_conflict(parameter)):
        raise ValueError(conflict)
    reason: str | None
    if options.kernels == "dense":
        reason = TURNED_OFF.reason
    elif match.view is None:  # A match has a view only if a sparse kernel supports its matmul.
        reason = mask_lookup.exclusion(parameter) or match.unsupported_reason
    elif options.kernels == "auto" and not masks_gradient and _is_always_small(match):
        # The layer runs dense whatever its values are, so calls need not pay for a guard.
        reason = mask_lookup.exclusion(parameter) or TOO_SMALL.reason
    else:
        # `dense_reason` is None unless the weight is excluded, is sharded by FSDP, or is trained
        # without a mask to keep its zeros.
        reason = original_reason = mask_lookup.dense_reason(parameter, is_trained)
        plan.still_holds = lambda weight: (
            mask_lookup.dense_reason(weight, is_trained) == original_reason
            and not (masks_gradient and mask_lookup.policy_conflict(weight))
        )
        if reason is None:
            traits = pack_cached(parameter, _spec(match)).traits
            if isinstance(traits, str):  # The string says why the weight could not be packed.
                reason, plan.stays_dense = traits, Requirement(_spec(match), traits)
            elif options.is_export and not _saves_space(traits):
                reason = "packing would not make it smaller"
    if reason is not None:
        plan.runs[OUTPUT] = [Run(DENSE, reason)]
    return plan


def _autotune(match: Match, plan: Plan, similar: Similar, options: Options) -> None:
    """Complete `plan` by timing each role. `similar` lists the weights of this shape and format."""
    parameter, spec, held_before = match.weight.parameter, _spec(match), plan.still_holds
    # `match.matmul` holds the node's operands. It is None only if the matmul is unsupported or is
    # inside a fused attention op, and neither kind is timed.
    assert match.matmul is not None and held_before is not None
    # asp cannot see writes to memory that is shared, say with NumPy, so it repacks such a weight on
    # every call. A weight in training is repacked anyway, so for it the sharing does not matter.
    is_shared = is_unwatchable(parameter) and not match.is_trained

    def add_repacking_note(run: Run) -> Run:
        """If sparse lost a timing that included that repacking, say so in the reason."""
        lost_timing = is_shared and run.kernel == DENSE and run is not TOO_SMALL
        # REPACKED is the clause "packed anew for every call, as its memory is shared with ...".
        return Run(DENSE, f"{run.reason} when {REPACKED}") if lost_timing else run

    def decide(role: str, tuner: MatmulTuner) -> None:
        """Time one role. If any bucket runs sparse, add the packed weight to the op's inputs."""
        plan.runs[role] = list(map(add_repacking_note, tuner.tune(options.kernels)))
        if any(plan.is_sparse(role)):
            # During training, a mask may happen to become 2:4 and then stop being so. Keeping the
            # general format avoids compiling again each time. With `format=None`, each packing
            # picks the best format for the weight's current values.
            stays_general = match.is_trained and tuner.traits.format == GENERAL.name
            final_spec = tuner.spec._replace(format=GENERAL.name if stays_general else None)
            # A forced sparse kernel stays in use however dense the weight becomes.
            max_density = math.inf if options.kernels == "sparse" else tuner.traits.density
            plan.inputs[role] = Requirement(final_spec, tuner.traits._replace(density=max_density))
            copy_of(parameter, final_spec).is_needed = True  # This keeps its tensors cached.

    decide(OUTPUT, forward := MatmulTuner(match, OUTPUT, spec, similar))
    if not plan.is_lowered:
        # Dense won. Time the weight again if it is no longer shared, or if sparse may now be
        # faster. `is_as_fast` rules that out if the format is the same and the density is not much
        # lower.
        timed = forward.traits  # The lambda must not hold the tuner, which holds the graph.
        plan.still_holds = lambda weight: (
            held_before(weight)
            and (not is_shared or is_unwatchable(weight))
            and is_as_fast(timed, copy_of(weight, spec).current(weight, needs_tensors=False).traits)
        )
    if options.sparse_weight_grad and match.is_trained:
        # Lower it even if dense wins: which entries get a gradient must not depend on a timing.
        # `expected=None` asks for the weight's mask instead of its packed tensors.
        plan.inputs[WEIGHT_GRADIENT] = Requirement(spec, expected=None)
        plan.runs[WEIGHT_GRADIENT] = [_NO_GRADIENT_KERNEL]
        # This asks whether the device has a kernel that computes only the kept entries' gradient.
        if backend_for(parameter).has_kept_gradient:
            tuner = MatmulTuner(match, WEIGHT_GRADIENT, spec)
            plan.runs[WEIGHT_GRADIENT] = tuner.tune(options.kernels)
    has_input_grad = match.output.requires_grad and example_value(match.matmul.input).requires_grad
    # The input gradient multiplies by the transposed weight. That has a sparse kernel for linears,
    # and for convolutions with stride 1.
    if plan.is_lowered and has_input_grad and set(match.geometry.stride) <= {1}:
        plan.runs[INPUT_GRADIENT], transposed = [_NOT_TRANSPOSABLE], _spec(match, True)
        # `traits` is a string instead if the transposed weight cannot be packed.
        if isinstance(pack_cached(parameter, transposed).traits, WeightTraits):
            decide(INPUT_GRADIENT, MatmulTuner(match, INPUT_GRADIENT, transposed))


def _spec(match: Match, is_transposed: bool = False) -> CopySpec:
    """Describe the weight's packed copy. The input gradient uses the transposed one."""
    assert match.view is not None
    view = match.view.transposed if is_transposed else match.view
    return CopySpec(view, match.output.dtype, match.weight.parameter.device)


def _similarity_key(match: Match) -> object:
    """Return the weight's shape, device, format and dtype."""
    spec = _spec(match)
    return spec.view.shape, spec.device, pack_cached(match.weight.parameter, spec).traits[:2]


def _saves_space(traits: WeightTraits) -> bool:
    """Return whether packing shrinks a weight. The general format adds an index byte per value."""
    size = traits.dtype.itemsize
    return traits.format != GENERAL.name or traits.density * (size + 1) < size


def _is_always_small(match: Match) -> bool:
    """Return whether the matmul is too small to gain even at the largest token count to time."""
    shape = _spec(match).view.shape
    return match.matmul is not None and is_too_small(shape, max_expected_tokens(match))


def _warn_or_raise_if_masked(match: Match, plan: Plan, options: Options) -> None:
    """Tell the user about a masked layer that runs dense when they would expect it not to."""
    parameter, reason = match.weight.parameter, plan.runs[OUTPUT][-1].reason
    mask = mask_lookup.mask_of(parameter)
    if options.kernels == "dense" or mask is None or mask_lookup.exclusion(parameter):
        return
    # Packing a weight warns if it has lost its pattern, that is, if its pruned entries have been
    # filled in. A plan without `still_holds` never tried to pack, so the check is made here. The
    # temporary full weights that FSDP gathers from shards are not checked.
    if plan.still_holds is None and not mask_lookup.is_gathered(parameter):
        mask.warn_if_lost(parameter, "runs dense")
    # A weight that is no longer sparse, or whose sparse kernel failed, has had its own warning.
    has_warned = reason == NOT_SPARSE.reason or reason.startswith(FAILED)
    if options.kernels == "sparse" and not (has_warned or options.is_export):
        raise RuntimeError(
            f'kernels="sparse", but {mask.name!r} cannot run sparse: {reason}. '
            'Use kernels="auto" to leave such layers dense.'
        )
    # `_native.missing` is the text that says why asp's C++ extension is unavailable, or None.
    if reason == _native.missing:
        warnings.warn(f"the model runs dense: {reason}.", stacklevel=2)
