"""Checks the masked parameters of one optimizer before a step, and masks them again after it.

A weight's `Mask` records which entries are kept, and `model_state` holds every mask in the process.
A "policy", such as RigL, changes the masks during training. DCP is `torch.distributed.checkpoint`.
Before DCP saves or loads an optimizer that has no state yet, it takes a dummy step to create it.
"""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asp._compat.modules import parameters_in
from asp.distributed.processes import has_peers
from asp.distributed.sharding import copy_to_replicas, local_shard, on_any_rank
from asp.graph.shallow_clone import shallow_clone
from asp.optim import dcp
from asp.optim.mask_updater import MaskedParameters, MaskUpdater, Progress
from asp.state import model_state, replicas
from asp.state.mask import Mask
from asp.state.versions import copy_out_of_mapped_file, version_of


class MaskApplier:
    """Applies the masks of one optimizer's parameters. Its `updater` runs the policy, if any."""

    def __init__(self) -> None:
        self.updater = MaskUpdater()
        self._masked: MaskedParameters = []
        self._cache_key: Hashable = None  # What `_masked` and `_step_error` were computed for.
        self._step_error: str | None = None  # Why the optimizer must not take a step.
        # The masks that all ranks have agreed on. It is None until the first distributed step.
        self._synchronized: weakref.WeakSet[Mask] | None = None
        self.saw_dcp_step = False  # DCP has taken its dummy step.
        self.was_loaded_by_dcp = False  # DCP has loaded state since the last real step.

    def masked(self, optimizer: Optimizer) -> MaskedParameters:
        """Return (parameter, mask) for each of the optimizer's parameters that has a mask now."""
        ids = list(map(id, parameters_of(optimizer)))
        # `generation` changes whenever any mask in the process is added or removed.
        cache_key = (model_state.generation(), *ids)
        if cache_key != self._cache_key:
            by_id = model_state.masked_parameters()
            self._masked = [by_id[key] for key in dict.fromkeys(ids) if key in by_id]
            self._cache_key = cache_key
            self._step_error = _step_error(parameters_of(optimizer))
            for weight, _ in self._masked:
                # asp cannot detect writes to a weight that is memory-mapped from a checkpoint, so
                # give such a weight memory of its own.
                copy_out_of_mapped_file(weight)
        return self._masked

    def check_weights(self, optimizer: Optimizer) -> None:
        """Before a step, make the masks and weights agree again if either has changed."""
        if self.was_loaded_by_dcp:
            parameters, has_no_masks = parameters_of(optimizer), not self.masked(optimizer)
            # DCP loads no masks into a model that has none, so derive them from the weights' zeros.
            # That gathers sharded weights, so all ranks must take part. This includes the first,
            # which may have masks if DCP broadcast the checkpoint from it.
            if any(on_any_rank([has_no_masks] * len(parameters), parameters)):
                dcp.recover_masks(parameters, self.updater.policy)
                self.updater.progress = Progress()  # Reset the policy's step count and state.
            self.was_loaded_by_dcp = False
        if has_peers():  # This process is one of several ranks.
            self._synchronize_new_masks(optimizer)
        masked = self.masked(optimizer)
        if self._step_error is not None:
            self._cache_key = None  # Check again at the next step, in case the user has fixed it.
            raise RuntimeError(self._step_error)
        # Find the weights that were written to since they last matched their masks (`agreed` is the
        # weight's version at that time). For a sharded weight, all ranks must agree on the answer,
        # because `sync_with` communicates between them.
        is_written = [version_of(weight) != mask.agreed for weight, mask in masked]
        is_written = on_any_rank(is_written, [weight for weight, _ in masked])
        written = itertools.compress(masked, is_written)
        # If other sparse values were loaded, `sync_with` adopts their zeros as the mask. It returns
        # False if the weight has lost its sparsity pattern instead.
        if lost := [(weight, mask) for weight, mask in written if not mask.sync_with(weight)]:
            others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
            warnings.warn(
                f"{lost[0][1].name!r}{others} changed outside the optimizer and lost the "
                f"{lost[0][1].pattern} pattern, so asp applies the old mask again. After loading "
                "dense weights, call asp.prune_model to choose new masks, or asp.remove_masks to "
                "train dense.",
                stacklevel=2,
            )
        for weight, mask in lost:
            mask.apply(weight)

    def mask_weights(self, optimizer: Optimizer) -> None:
        """Zero the pruned entries after a step.

        Masking the gradients instead would not be enough: momentum, and optimizers that mix
        entries (such as Muon), still move the pruned entries.
        """
        for weight, mask in self.masked(optimizer):
            # Skip a weight that has no gradient and has not been written to since it was masked.
            if weight.grad is not None or version_of(weight) != mask.agreed:
                mask.apply(weight)

    def mask_gradients(self, optimizer: Optimizer) -> None:
        """Zero the gradients of the pruned entries."""
        for weight, mask in self.masked(optimizer):
            if weight.grad is not None:
                # `kept_like` is the boolean mask, on the weight's device and sharded like it.
                local_shard(weight.grad).masked_fill_(~local_shard(mask.kept_like(weight)), 0)

    def _synchronize_new_masks(self, optimizer: Optimizer) -> None:
        """Give every replica the first rank's masks and weights, if there is a new mask.

        The first step always does this, because only the first rank may have loaded masks.
        """
        known = self._synchronized
        if known is None or any(mask not in known for _, mask in self.masked(optimizer)):
            # Each `wrapper` is a `DistributedDataParallel` that holds some of the parameters.
            for wrapper in replicas.wrappers_of(parameters_of(optimizer)):
                replicas.broadcast_masks_and_weights(wrapper)
            for weight, mask in self.masked(optimizer):
                for tensor in (weight, mask.kept_like(weight)):
                    copy_to_replicas(tensor)  # For DTensors whose shards several ranks hold (HSDP).
            self._synchronized = weakref.WeakSet(mask for _, mask in self.masked(optimizer))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def bypassed_masks(parameters: list[Tensor]) -> list[tuple[nn.Module, str, Mask]]:
    """Return (module, attribute, mask) for each masked weight that is no longer a parameter.

    That happens if `weight_norm` or another parametrization is added after pruning. The result is
    limited to modules that have at least one parameter of two or more dimensions in `parameters`.
    """
    ids = set(map(id, parameters))
    return [
        (module, attribute, mask)
        for module, attribute, _, mask in model_state.attached_masks()
        if attribute not in parameters_in(module)
        and any(id(parameter) in ids for parameter in module.parameters() if parameter.dim() > 1)
    ]


def _step_error(parameters: list[Tensor]) -> str | None:
    """Return the error message if a step on `parameters` would do nothing or would lose a mask."""
    # `replaced_by` names the call, such as `asp.pack`, that took a parameter out of its model.
    if call := next(filter(None, map(model_state.replaced_by, parameters)), None):
        return (
            f"{call} has replaced parameters of this optimizer, so a step would not change the "
            "model. Make a new optimizer after asp.unpack(model)."
        )
    for module, attribute, mask in bypassed_masks(parameters):
        if not _stays_masked(module, attribute, mask):
            return (
                f"{mask.name!r} is now computed by a parametrization or a hook, so training would "
                "fill its zeros. Remove the parametrization, or call asp.remove_masks on that "
                "layer to train it dense."
            )
    return None


@torch.no_grad()
def _stays_masked(module: nn.Module, attribute: str, mask: Mask) -> bool:
    """Return whether a weight that a parametrization computes will keep its zeros in training.

    It does if the mask has moved to the underlying parameter, and the computed weight is zero at
    every pruned entry.
    """
    if not any(source_mask is mask for _, source_mask in model_state.masked_weights(module)):
        return False
    # Use a clone of the module, because spectral_norm updates buffers when it runs.
    return mask.covers(getattr(shallow_clone(module), attribute))
