"""`prune_model` and `prepare`, which select a model's layers and give them masks.

A *candidate* (`Candidate`) is a weight that might be pruned. Its `skipped` field gives the reason
if it is to stay dense, and is None otherwise. The *plan* pairs each candidate to prune with its
sparsity pattern.
"""

from __future__ import annotations

import dataclasses
import numbers
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from asp._summary import Summary, summarize
from asp.calibration.batches import Calibration, explain_out_of_memory, read_batches
from asp.distributed import fsdp
from asp.distributed.sharding import gather_full
from asp.graph.capture import ExampleInputs
from asp.layers import exclusions
from asp.layers.candidates import Candidate
from asp.layers.prunable import NOT_SELECTED, nothing_to_prune_message, select_candidates
from asp.layers.selection import Entries
from asp.masks.pattern import MASK_1D, NM, MaskAlgo, Pattern, Unstructured, parse_nm, parse_pattern
from asp.pruning.budget import Budget
from asp.pruning.calibrated import PruningTask, prune_calibrated
from asp.pruning.distribution import Distribution, check_distribution, distribute
from asp.pruning.method import Chooser, parse_method
from asp.pruning.pattern_search import prune_within_budget
from asp.pruning.permute import permute_for_pruning
from asp.state import model_state, offloaded, replicas
from asp.state.mask import Mask
from asp.state.transaction import Transaction
from asp.state.versions import copy_out_of_mapped_file
from asp.state.weights import Weight, unwrap

_MEMORY_ADVICE = (
    "Use smaller or fewer batches or shorter sequences, or method='wanda', which needs only the "
    "diagonal of each layer's Hessian."
)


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
    min_agreement: float | None = None,
    max_divergence: float | None = None,
    permute: bool = False,
    layers: Entries | None = None,
    example_inputs: ExampleInputs | None = None,
    with_mask: bool = True,
    seed: int = 0,
    _budget: Budget | None = None,  # For `asp prune`, whose budgets have more settings.
) -> Summary:
    """Prune `model` in place, keeping `n` of every `m` weights along each layer's inputs.

    A call that raises or is interrupted leaves the model either unchanged or fully pruned.

    Args:
        model: Any module. Its classes, `Parameter` objects and `state_dict` keys stay the same.
        n: The number of weights to keep in each group.
        m: The size of a group.
        algo: A `MaskAlgo`, or its name in lower case. The default applies n:m along each row of a
            weight, and the 2D algorithms apply it along each column too.
        sparsity: Prune this fraction of the weights without structure, instead of n:m.
        distribution: How `sparsity` is distributed among the layers: "uniform", "erk" (small layers
            stay denser), "global" (one magnitude threshold for the whole model), or a mapping from
            layer names or globs to their sparsity.
        method: Without `calibration`: "magnitude" (the default), "random", or "from_zeros" to adopt
            the zeros of a checkpoint that was pruned elsewhere. With `calibration`: "admm" (the
            default), "sparsegpt" or "wanda".
        calibration: Batches of the model's inputs, each a tensor, a tuple or a mapping.
        min_agreement: A budget from 0 to 1: how often the pruned model must give the dense model's
            answer, as `asp.compare` measures it on held-out calibration batches. Each layer gets
            the requested pattern, a milder one (4:16, 2:4 or 8:16) or stays dense, whichever saves
            the most time within the budget.
        max_divergence: The same kind of budget for any model. It limits the KL divergence for
            logits, and otherwise the relative squared error.
        permute: First reorder the model's inner channels so that n:m pruning keeps more magnitude,
            as `permute_channels` does. It traces `example_inputs`, or else the first batch.
        layers: Prune only these layers, given as names, globs or module types. A listed layer is
            pruned even if asp skips it by default, as it does an output head, unless
            `set_excluded_layers` has excluded it. Other layers keep their masks.
        example_inputs: A tensor, tuple or mapping to capture the model's graph with. The graph
            reveals the weights of layer classes that asp does not know.
        with_mask: If False, the weights are zeroed but get no mask (the record of which entries are
            pruned), so training fills them again.
        seed: The seed for method="random".

    Returns:
        The result of `asp.summary(model)`, which lists each layer's pattern or why it is dense.

    >>> layer = torch.nn.Linear(8, 4)
    >>> prune_model(layer).to_dict()["layers"][0]["density"]
    0.5
    """
    wrapped, model = model, unwrap(model)
    check_distribution(distribution, sparsity)
    has_mapping = isinstance(distribution, Mapping)
    # With a mapping, this pattern only marks the pruning as unstructured, so any sparsity will do.
    pattern = parse_pattern(n, m, algo, 0.5 if has_mapping and sparsity is None else sparsity)
    has_budget = min_agreement is not None or max_divergence is not None
    budget = Budget(min_agreement, max_divergence) if has_budget else _budget
    pruner = parse_method(method, calibration is not None)
    if not pruner.takes_distribution and distribution != "uniform":
        raise ValueError(f'method="{pruner.name}" takes no distribution: it prunes nothing new.')
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, got {seed!r}.")
    # `ranks_weights` says that the method keeps the most important weights, unlike "random".
    if permute and (not isinstance(pattern, NM) or not pruner.ranks_weights):
        raise ValueError("permute=True helps only n:m pruning, by a method that ranks the weights.")
    if permute and example_inputs is None and calibration is None:
        raise ValueError("permute=True needs example_inputs or calibration, to trace the model.")
    if budget is not None and calibration is None:
        raise ValueError("a budget needs calibration=, some batches to measure it on.")
    if budget is not None:
        fsdp.refuse_sharded(model, "pruned within a budget")
    if permute:
        fsdp.refuse_sharded(model, "permuted")
    batches = [] if calibration is None else read_batches(model, calibration)
    with Transaction(model) as transaction:
        # The transaction restores the model if this block raises. Weights that accelerate has
        # offloaded must first become real tensors that can be written to.
        offloaded.memory_map_weights(model, transaction.on_failure)
        # Negligible layers (heads with very few outputs, and frozen weights that hold a fixed
        # formula) are skipped by default. They are included if a mapping might name them, and for
        # "from_zeros", the one method that takes no distribution, as it must adopt their zeros too.
        include_negligible = has_mapping or not pruner.takes_distribution
        candidates, chosen = select_candidates(
            model, pattern, layers, example_inputs, include_negligible
        )
        plan: Sequence[tuple[Candidate, Pattern]] = [(candidate, pattern) for candidate in chosen]
        if distribution != "uniform":
            plan = distribute(model, chosen, distribution, sparsity)
        if not plan:
            raise ValueError(nothing_to_prune_message(model, candidates))
        weights = [candidate.weight for candidate, _ in plan]
        for weight in weights:
            # A weight may still be a private memory map of its checkpoint file. Writing to the map
            # would leave modified pages in memory even after the weight has been copied elsewhere,
            # so it is copied first.
            copy_out_of_mapped_file(weight.tensor)
        if permute and isinstance(pattern, NM):
            permute_for_pruning(model, chosen, pattern, example_inputs, batches, transaction)
        masks: Sequence[Mask | None]
        if isinstance(pruner, Chooser):  # A method that needs no calibration data.
            with torch.inference_mode(False):
                masks = [pruner.choose(candidate, wanted, seed) for candidate, wanted in plan]
        else:
            task = PruningTask(model, plan, batches, pruner, transaction)
            # Inference tensors can only be updated in inference mode.
            is_inference = any(weight.tensor.is_inference() for weight in weights)
            with torch.inference_mode(is_inference), explain_out_of_memory(_MEMORY_ADVICE):
                if budget is not None:
                    masks = prune_within_budget(task, budget)
                else:
                    masks = prune_calibrated(task)
        # A mask of None means that the weight stays dense after all.
        masked = [(weight, mask) for weight, mask in zip(weights, masks, strict=True) if mask]
        is_by_magnitude = pruner.ranks_weights and not batches
        if with_mask and is_by_magnitude and masked and all(_already_has(*pair) for pair in masked):
            warnings.warn(
                "prune_model moved no mask: pruned weights are zero, so they are pruned again. For "
                "masks that change in training, use asp.decorate(optimizer, policy=asp.SRSTE()).",
                stacklevel=2,
            )
        _commit(model, candidates, masked, with_mask, transaction)
    # `differs_by_rank` is set for calibrated methods, as each rank may have its own data.
    if permute or pruner.differs_by_rank:
        replicas.share_first_ranks_result(wrapped)  # Under DDP, all ranks take rank 0's result.
    return summarize(model, candidates)


def _already_has(weight: Weight, mask: Mask) -> bool:
    """Return whether the weight's current mask has the same pattern and entries as `mask`."""
    current = model_state.mask_of(weight)
    if current is None or current.pattern != mask.pattern:
        return False
    return torch.equal(gather_full(current.kept).cpu(), gather_full(mask.kept).cpu())


def prepare(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    algo: MaskAlgo | str = MASK_1D,
    *,
    layers: Entries | None = None,
    example_inputs: ExampleInputs | None = None,
) -> Summary:
    """Mark layers to be pruned to n:m during training, and change no weight.

    The pruning is then done by `asp.decorate(optimizer, policy=...)`, with `asp.GMP` (gradual
    magnitude pruning) or `asp.SRSTE` (masks that are chosen anew as training goes on). The layers
    are selected as by `prune_model`, and each one without a mask gets an all-ones mask.

    >>> layer = torch.nn.Linear(8, 4)
    >>> prepare(layer).to_dict()["layers"][0]["density"]
    1.0
    """
    model, target = unwrap(model), parse_nm(n, m, algo)
    candidates, chosen = select_candidates(model, target, layers, example_inputs)
    masked = []
    for candidate in chosen:
        weight, mask = candidate.weight, model_state.mask_of(candidate.weight)
        # `sync_with` returns False if the weight has become dense again despite its mask.
        if mask is None or not mask.sync_with(weight.tensor):
            with torch.inference_mode(False):
                all_kept = torch.ones_like(weight.tensor, dtype=torch.bool)
            mask = Mask(all_kept, Unstructured(0.0), candidate.input_dim, weight.name)
        # A mask's `target` is the n:m pattern that the policy will prune the weight to.
        masked.append((weight, dataclasses.replace(mask, target=target)))
    with Transaction(model) as transaction:
        _commit(model, candidates, masked, with_mask=True, transaction=transaction)
    return summarize(model, candidates)


def _commit(
    model: nn.Module,
    candidates: list[Candidate],
    masked: list[tuple[Weight, Mask]],
    with_mask: bool,
    transaction: Transaction,
) -> None:
    """Attach the masks to the model, and zero the pruned entries as the transaction's last step."""
    if not masked:
        raise ValueError(nothing_to_prune_message(model, candidates))
    for weight, mask in masked:
        # Give the mask the weight's device and layout, and put it on disk if the weight is on disk.
        mask.kept = offloaded.stored_like(weight.tensor, mask.kept_like(weight.tensor))
        model_state.set_mask(weight, mask if with_mask else None)
    for candidate in candidates:
        _record_finding(candidate, with_mask)
    # Make `save_pretrained` store which layers are excluded from pruning. If the user excluded them
    # through a submodule, the whole model has not been set up for that yet.
    if exclusions.exclusions_by_name(model):
        exclusions.record_on_save(model)

    def zero_pruned() -> None:
        for weight, mask in masked:
            mask.zero_pruned(weight.tensor)

    transaction.finish(zero_pruned)


def _record_finding(candidate: Candidate, with_mask: bool) -> None:
    """Store on the model how a weight was found and why it got its pattern or stayed dense.

    That record is called a `Finding`, and later calls of `asp.summary` show it. Besides `skipped`,
    a candidate has three reasons, each of which may be None. `fallback` says why it was pruned by
    magnitude despite calibration data, `choice` why a budget gave it its pattern, and
    `unprunable` why it can never be pruned.
    """
    earlier = model_state.finding_of(candidate.weight)
    # If `layers=` left this weight out, keep the reasons from the earlier call.
    if candidate.skipped == NOT_SELECTED and earlier is not None:
        candidate.skipped, candidate.fallback = earlier.skipped, earlier.fallback
        candidate.choice = earlier.choice
    if (with_mask or earlier is not None) and candidate.unprunable is None:
        reasons = candidate.skipped, candidate.fallback, candidate.choice
        finding = model_state.Finding(candidate.input_dim, candidate.found_by, *reasons)
        model_state.set_finding(candidate.weight, finding)
