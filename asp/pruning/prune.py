"""`prune_model` and `prepare`."""

from __future__ import annotations

import dataclasses
import numbers
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from asp._summary import Summary, summarize
from asp.calibration.batches import Batch, Calibration, read_batches
from asp.distributed import fsdp
from asp.distributed.sharding import whole
from asp.graph.capture import ExampleInputs, split_inputs
from asp.layers import exclusions
from asp.layers.candidates import Candidate
from asp.layers.prunable import NOT_SELECTED, nothing_to_prune, select
from asp.layers.selection import Entries
from asp.masks.pattern import MASK_1D, NM, MaskAlgo, Pattern, Unstructured, parse_nm, parse_pattern
from asp.pruning import permute as permutation
from asp.pruning.budget import prune_within
from asp.pruning.calibrated import input_squares, prune_calibrated
from asp.pruning.distribution import Distribution, check_distribution, distribute
from asp.pruning.method import Chooser, parse_method
from asp.pruning.sharded import prune_gathered
from asp.state import model_state, offloaded, replicas
from asp.state.mask import Mask
from asp.state.transaction import Transaction
from asp.state.versions import leave_file
from asp.state.weights import Weight, unwrap

_ANY_SPARSITY = 0.5


def prune_model(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    algo: MaskAlgo | str = MASK_1D,
    *,
    sparsity: float | None = None,
    distribution: Distribution = "uniform",
    method: str | None = None,
    calibration: Calibration | None = None,
    max_divergence: float | None = None,
    permute: bool = False,
    layers: Entries | None = None,
    example_inputs: ExampleInputs | None = None,
    with_mask: bool = True,
    seed: int = 0,
) -> Summary:
    """Prune `model` in place, keeping `n` of every `m` weights along each layer's inputs.

    A call that raises or is interrupted leaves the model as it was, or else wholly pruned.

    Args:
        model: Any module. Its classes, `Parameter` objects and `state_dict` keys stay the same.
        n: The number kept of every `m`.
        m: The size of a group.
        algo: A `MaskAlgo`, or its name in lower case.
        sparsity: Prune this fraction of each layer without structure, instead of n:m.
        distribution: How layers share `sparsity`: "uniform", "erk" (small layers stay denser),
            "global" (by magnitude), or a mapping from names or globs to each one's sparsity.
        method: "magnitude" (the default), "random", or "from_zeros" to adopt the zeros of a
            checkpoint that was pruned elsewhere. With `calibration`: "admm" (the default),
            "sparsegpt" or "wanda".
        calibration: Batches of the model's inputs, each a tensor, a tuple or a mapping.
        max_divergence: With `calibration`: give each layer the asked pattern, 8:16 or none, so as
            to save the most time while `compare`'s divergence stays under this on held-out batches.
        permute: First `permute_channels`, on `example_inputs` or else the first batch.
        layers: Prune only these, written as for `set_excluded_layers`. It overrides the default
            skips but not exclusions, and other layers keep their masks.
        example_inputs: A tensor, tuple or mapping to capture the model's graph with, which finds
            weights in layers that asp does not know.
        with_mask: False only zeroes the weights, so that training fills them again.
        seed: For "random".

    Returns:
        The model's `summary`.

    >>> layer = torch.nn.Linear(8, 4)
    >>> prune_model(layer).to_dict()["layers"][0]["density"]
    0.5
    """
    wrapped, model = model, unwrap(model)
    check_distribution(distribution, sparsity)
    is_mapped = isinstance(distribution, Mapping)
    pattern = parse_pattern(
        n, m, algo, _ANY_SPARSITY if is_mapped and sparsity is None else sparsity
    )
    way = parse_method(method, calibration is not None)
    if not way.takes_distribution and distribution != "uniform":
        raise ValueError(f'method="{way.name}" takes each layer as it is, and no distribution.')
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, got {seed!r}.")
    if permute and (not isinstance(pattern, NM) or not way.ranks_weights):
        raise ValueError("permute=True helps only n:m pruning that ranks the weights.")
    if permute and example_inputs is None and calibration is None:
        raise ValueError("permute=True needs example_inputs or calibration, to trace the model.")
    if max_divergence is not None:
        _check_budget(model, max_divergence, calibration)
    if permute:
        fsdp.refuse_sharded(model, "permuted")
    batches: Sequence[Batch] = [] if calibration is None else read_batches(model, calibration)
    with Transaction(model) as change:
        offloaded.map_weights(model, change.on_failure)
        is_by_layer = is_mapped or not way.takes_distribution
        candidates = select(model, pattern, layers, example_inputs, takes_negligible=is_by_layer)
        plan = _plan(model, candidates, pattern, distribution, sparsity)
        if not plan:
            raise ValueError(nothing_to_prune(model, candidates))
        for candidate, _ in plan:
            leave_file(candidate.weight.tensor)  # later, its changed pages would stay behind
        if permute and isinstance(pattern, NM):
            chosen = [candidate for candidate, _ in plan]
            squares = input_squares(model, chosen, batches) if batches else {}
            example = (
                batches[0] if example_inputs is None else Batch(0, *split_inputs(example_inputs))
            )
            permutation.permute(model, chosen, pattern, example, squares, change)
        masks: Sequence[Mask | None]
        is_inference = any(candidate.weight.tensor.is_inference() for candidate, _ in plan)
        with torch.inference_mode(is_inference and bool(batches)):
            if isinstance(way, Chooser):
                masks = [way.choose(candidate, own, seed) for candidate, own in plan]
            elif max_divergence is not None:
                masks = prune_within(model, plan, batches, way, float(max_divergence), change)
            else:
                solve = prune_calibrated if fsdp.any_shard(model) is None else prune_gathered
                masks = solve(model, plan, batches, way, change)
        pairs = zip(plan, masks, strict=True)
        made = [(each.weight, mask) for (each, _), mask in pairs if mask]
        if with_mask and way.ranks_weights and not batches and _moves_nothing(made):
            warnings.warn(
                "prune_model moved no mask: the pruned weights are zero, so they lose again. For "
                "masks that follow training, use asp.decorate(optimizer, policy=asp.SRSTE()).",
                stacklevel=2,
            )
        _commit(model, candidates, made, with_mask, change)
    if permute or way.differs_by_rank:
        for wrapper in replicas.wrappers_in(wrapped):
            replicas.share(wrapper, even_unmasked=True)
    return summarize(model, candidates)


def _moves_nothing(masks: list[tuple[Weight, Mask]]) -> bool:
    def is_as_before(weight: Weight, mask: Mask) -> bool:
        earlier = model_state.mask_of(weight)
        if earlier is None or earlier.pattern != mask.pattern:
            return False
        return torch.equal(whole(earlier.kept).cpu(), whole(mask.kept).cpu())

    return bool(masks) and all(is_as_before(*each) for each in masks)


def _check_budget(model: nn.Module, budget: float, calibration: Calibration | None) -> None:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not budget >= 0:
        raise ValueError(f"max_divergence must be a number from 0 on, got {budget!r}.")
    if calibration is None:
        raise ValueError("max_divergence needs calibration=, some batches to measure it on.")
    fsdp.refuse_sharded(model, "pruned within a budget")


def _plan(
    model: nn.Module,
    candidates: list[Candidate],
    pattern: Pattern,
    distribution: Distribution,
    sparsity: float | None,
) -> list[tuple[Candidate, Pattern]]:
    chosen = [candidate for candidate in candidates if candidate.skipped is None]
    if distribution == "uniform":
        return [(candidate, pattern) for candidate in chosen]
    plan: list[tuple[Candidate, Pattern]] = []
    for candidate, own in zip(
        chosen, distribute(model, chosen, distribution, sparsity), strict=True
    ):
        if own is None:
            candidate.skipped = "the distribution leaves it dense"
        else:
            plan.append((candidate, own))
    return plan


def prepare(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    algo: MaskAlgo | str = MASK_1D,
    *,
    layers: Entries | None = None,
    example_inputs: ExampleInputs | None = None,
) -> Summary:
    """Select layers as `prune_model` does but change no weight, for `GMP` or `SRSTE` to prune.

    >>> layer = torch.nn.Linear(8, 4)
    >>> prepare(layer).to_dict()["layers"][0]["density"]
    1.0
    """
    model, target = unwrap(model), parse_nm(n, m, algo)
    candidates, masks = select(model, target, layers, example_inputs), []
    for candidate in (each for each in candidates if each.skipped is None):
        weight, mask = candidate.weight, model_state.mask_of(candidate.weight)
        if mask is None or not mask.follow(weight.tensor):
            with torch.inference_mode(False):
                everything = torch.ones_like(weight.tensor, dtype=torch.bool)
            mask = Mask(everything, Unstructured(0.0), candidate.input_dim, weight.name)
        masks.append((weight, dataclasses.replace(mask, target=target)))
    with Transaction(model) as change:
        _commit(model, candidates, masks, True, change)
    return summarize(model, candidates)


def _commit(
    model: nn.Module,
    candidates: list[Candidate],
    masks: list[tuple[Weight, Mask]],
    with_mask: bool,
    change: Transaction,
) -> None:
    if not masks:
        raise ValueError(nothing_to_prune(model, candidates))
    for weight, mask in masks:
        mask.kept = offloaded.stored_like(weight.tensor, mask.kept_like(weight.tensor))
        model_state.set_mask(weight, mask if with_mask else None)
    _note_findings(candidates, with_mask)
    if exclusions.exclusions_by_name(model):  # they may have been set on a submodule
        exclusions.record_on_save(model)

    def zero_pruned() -> None:
        for weight, mask in masks:
            mask.zero_pruned(weight.tensor)

    change.finish(zero_pruned)


def _note_findings(candidates: list[Candidate], with_mask: bool) -> None:
    for candidate in candidates:
        earlier = model_state.finding_of(candidate.weight)
        if candidate.skipped == NOT_SELECTED and earlier is not None:
            candidate.skipped, candidate.fallback = earlier.skipped, earlier.fallback
            candidate.choice = earlier.choice
        if (with_mask or earlier is not None) and candidate.unprunable is None:
            finding = model_state.Finding(
                candidate.input_dim,
                candidate.found_by,
                candidate.skipped,
                candidate.fallback,
                candidate.choice,
            )
            model_state.set_finding(candidate.weight, finding)
