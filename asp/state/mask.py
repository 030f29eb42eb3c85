"""The mask of one weight, and how it adapts when other values are loaded into that weight.

A mask "matches" a weight if the weight is zero at every pruned entry. A weight has "lost its
pattern" if its pruned entries were filled in, for example by loading dense values. A "policy", such
as RigL, changes masks during training, and `asp.prepare` gives it all-True masks to start from. A
"2D" pattern is n:m along both rows and columns.

A method marked "collective" communicates between ranks if the weight is sharded, so every rank must
call it.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from asp import _native
from asp._compat.pickles import keep_pickle_path
from asp.distributed.sharding import gather_full, is_sharded, local_shard, on_any_rank, shard_like
from asp.masks.checks import (
    calculate_density,
    infer_clear_pattern,
    infer_pattern,
    satisfies_pattern,
)
from asp.masks.create import choose_mask
from asp.masks.matrix import row_chunks
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.state.versions import version_of

# An unstructured weight counts as newly loaded once this fraction of the mask's kept entries is
# zero, or this fraction of its pruned entries is non-zero. Fewer can change by chance.
_MIN_CHANGED_FRACTION = 0.05
# Zeros count as the result of pruning from this sparsity on. A weight that was trained without its
# mask may have zeros in dead units, but fewer than this.
_MIN_DELIBERATE_SPARSITY = 0.3


@keep_pickle_path  # Pickles name this class by the module path that it was first released in.
@dataclass(eq=False)
class Mask:
    """Records which entries of one weight are kept, and the sparsity pattern that they form.

    Pickled models name this class and its fields, so they must stay loadable.
    """

    kept: Tensor  # Boolean, with the weight's shape and sharding.
    pattern: Pattern
    input_dim: int  # The dimension of the weight that its matmul sums over.
    name: str  # The weight's name, for messages.
    # The weight's version when it was last known to match this mask, or None. `version_of` returns
    # the version, which changes at every write to the weight.
    agreed: Hashable = field(default=None, repr=False)
    target: NM | None = None  # The n:m pattern that `asp.prepare` set as the goal for a policy.
    changed: Tensor | float | None = None  # The fraction of entries that a policy last flipped.

    @classmethod
    def inferred(cls, weight: Tensor, input_dim: int, name: str) -> Mask | None:
        """Return a mask of the non-zeros if the weight is clearly pruned, else None. Collective.

        That takes a float dtype of 16 bits or more, and at least 10% zeros, but not only zeros.
        """
        values = gather_full(weight).detach()
        if (pattern := infer_clear_pattern(values, input_dim)) is None:
            return None
        mask = cls(values.bool(), pattern, input_dim, name)
        mask.kept_like(weight)  # This shards the mask like the weight.
        return mask

    @property
    def is_dense(self) -> bool:
        """Return whether the mask prunes nothing, as after `asp.prepare`."""
        return self.pattern == Unstructured(0.0)  # The argument is the fraction that is pruned.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "agreed": None}  # A version says nothing about a copy of the weight.

    def copy_from(self, other: Mask) -> None:
        """Take over the fields of `other`, except its name.

        The change is in place, because modules and optimizers hold references to this object.
        """
        vars(self).update(vars(other), name=self.name, agreed=None)

    def kept_like(self, weight: Tensor) -> Tensor:
        """Move `kept` to the weight's device, memory format and sharding, and return it."""
        if self.kept.shape != weight.shape:
            raise RuntimeError(
                f"{self.name!r} now has shape {list(weight.shape)}, but its mask has shape "
                f"{list(self.kept.shape)}. Call asp.prune_model again, or asp.remove_masks."
            )
        if is_sharded(weight) or is_sharded(self.kept):
            with torch.inference_mode(False):
                self.kept = shard_like(self.kept, weight)
        kept, shard = local_shard(self.kept), local_shard(weight)
        if kept.device != shard.device or (kept.stride() != shard.stride() and shard.numel()):
            with torch.inference_mode(False):
                self.kept = torch.empty_like(weight, dtype=torch.bool)
                local_shard(self.kept).copy_(kept)
        return self.kept

    def kept_with_strides(self, weight: Tensor) -> Tensor:
        """Return `kept` with exactly the weight's strides.

        `kept_like` copies only the order of the dimensions in memory. That gives different strides
        if the weight is a slice of a larger tensor.
        """
        kept = self.kept_like(weight)
        if kept.stride() == weight.stride():
            return kept
        return kept.new_empty_strided(weight.shape, weight.stride()).copy_(kept)

    def gathered(self, weight: Tensor) -> tuple[Tensor, Mask]:
        """Return the unsharded weight, and an unsharded copy of this mask. Collective."""
        full_mask, values = copy.copy(self), gather_full(weight)
        if is_sharded(weight) and self.kept.shape == weight.shape:
            full_mask.kept = gather_full(self.kept_like(weight))
            # If the ranks pruned different values before sharding, their shards come from
            # different masks, and together they may break the pattern.
            if not satisfies_pattern(full_mask.kept, self.pattern, self.input_dim):
                full_mask.kept = choose_mask(values, self.pattern, self.input_dim)
        return values, full_mask

    def covers(self, weight: Tensor) -> bool:
        """Return whether the weight is zero at every pruned entry. Collective."""
        # Compare a few rows at a time, to bound the extra memory.
        value_chunks = row_chunks(local_shard(weight).detach(), input_dim=1)
        kept_chunks = row_chunks(local_shard(self.kept_like(weight)), input_dim=1)
        pairs = zip(value_chunks, kept_chunks, strict=True)
        is_violated = any((values.bool() & ~kept).any() for values, kept in pairs)
        return not on_any_rank([is_violated], [weight])[0]

    def sync_with(self, weight: Tensor) -> bool:
        """Update the mask if other sparse values were loaded into `weight`. Collective.

        Returns:
            True if the mask now matches the weight. False if the weight has lost its pattern, in
            which case the mask is unchanged and applying it would change the weight.
        """
        if is_sharded(weight):
            values, full_mask = self.gathered(weight)
            matches = full_mask.sync_with(values)
            with torch.inference_mode(False):
                self.kept, self.pattern = shard_like(full_mask.kept, weight), full_mask.pattern
            return matches
        if not self.covers(weight):
            if (pattern := self._pattern_of_loaded_values(weight.detach())) is None:
                return False
            self._warn_if_pattern_differs(pattern)
            with torch.inference_mode(False):
                self.kept, self.pattern = weight.detach().bool(), pattern
        return True

    def sync_if_written(self, weight: Tensor) -> bool:
        """Do what `sync_with` does, but skip the work if the weight was not written to."""
        version = version_of(weight)
        matches = version == self.agreed or self.sync_with(weight)
        self.agreed = version if matches else None
        return matches

    def warn_if_2d_pattern_replaced(self, pattern: Pattern | None) -> None:
        """Warn if this is a 2D mask that is about to be replaced by a different `pattern`."""
        if pattern is not None and isinstance(self.pattern, NM) and self.pattern.is_2d:
            self._warn_if_pattern_differs(pattern)

    def require_pattern(self, weight: Tensor, action: str) -> None:
        """Call `sync_with`, and raise if the pattern is lost. `action` is a word like "packing"."""
        if not self.sync_with(weight):
            raise ValueError(
                f"{self.name!r} has lost its {self.pattern} pattern. Call asp.apply_masks(model) "
                f"before {action}."
            )

    def warn_if_lost(self, weight: Tensor, consequence: str) -> bool:
        """Call `sync_with`. If the weight has lost its pattern, warn and return True."""
        if is_lost := not self.sync_with(weight):
            self.warn_lost(consequence)
        return is_lost

    def warn_lost(self, consequence: str) -> None:
        """Warn that the weight has lost its pattern, with a `consequence` like "runs dense"."""
        warnings.warn(
            f"{self.name!r} has lost its {self.pattern} pattern, so it {consequence}. Call "
            "asp.apply_masks(model) to zero the pruned entries again.",
            stacklevel=3,
        )

    def apply(self, weight: Tensor) -> None:
        """Zero the pruned entries, and record the weight's version so that later writes show."""
        self.zero_pruned(weight)
        self.agreed = version_of(weight)

    def zero_pruned(self, weight: Tensor) -> None:
        """Set the pruned entries to +0.0, even if they hold NaN or infinity."""
        kept, weight = local_shard(self.kept_like(weight)), local_shard(weight)
        # Use asp's C++ kernel if it is built and can handle this weight. `is_plain_cpu` rules out
        # other devices, sparse layouts and tensor subclasses.
        if _native.extension and _native.is_plain_cpu(weight) and _suits_kernel(weight, kept):
            _native.extension.apply_mask(
                weight.data_ptr(),
                kept.data_ptr(),
                weight.numel(),
                weight.element_size(),
                torch.get_num_threads(),
            )
            torch.autograd.graph.increment_version(weight)
        else:
            with torch.inference_mode(weight.is_inference()), torch.no_grad():
                weight.masked_fill_(~kept, 0)

    def _warn_if_pattern_differs(self, pattern: Pattern) -> None:
        if _describe(pattern) != _describe(self.pattern):
            warnings.warn(
                f"{self.name!r} was pruned {_describe(self.pattern)}, but the weights loaded into "
                f"it are {_describe(pattern)}. asp keeps their zeros as the new mask.",
                stacklevel=3,
            )

    def _pattern_of_loaded_values(self, weight: Tensor) -> Pattern | None:
        """Return the pattern of a weight that no longer matches this mask.

        The result is None if the weight is dense, or was only trained without the mask.
        """
        if isinstance(self.pattern, NM):
            # Try the mask's own pattern first, and then the same n:m without the 2D constraint.
            for pattern in (self.pattern, NM(self.pattern.n, self.pattern.m)):
                if satisfies_pattern(weight, pattern, self.input_dim):
                    return pattern
        # This gives the n:m pattern that the zeros form, or else `Unstructured` with their
        # fraction, or None if there are hardly any.
        inferred = infer_pattern(weight, self.input_dim)
        if not isinstance(inferred, Unstructured):
            return inferred

        nonzero, density = weight.bool(), calculate_density(self.kept)
        if calculate_density(self.kept & ~nonzero) >= _MIN_CHANGED_FRACTION * density:
            # Training never zeroes this many kept entries, so other pruned values were loaded.
            return inferred
        has_grown = calculate_density(nonzero & ~self.kept) >= _MIN_CHANGED_FRACTION * (1 - density)
        if isinstance(self.pattern, Unstructured) and has_grown:
            # Pruned entries have been filled in. If many zeros remain, the values come from an
            # earlier checkpoint of gradual pruning. Otherwise the weight was trained unmasked.
            return inferred if inferred.sparsity >= _MIN_DELIBERATE_SPARSITY else None
        return None


def _describe(pattern: Pattern) -> str:
    return f"{pattern} 2D" if isinstance(pattern, NM) and pattern.is_2d else str(pattern)


def _suits_kernel(weight: Tensor, kept: Tensor) -> bool:
    """Return whether the C++ kernel can treat both tensors as flat arrays in the same order."""
    # `kept` never has gaps in memory, so a weight with the same strides has none either.
    return (
        weight.stride() == kept.stride()
        and weight.element_size() in (2, 4, 8)
        and weight.untyped_storage().nbytes()
        >= (weight.storage_offset() + weight.numel()) * weight.element_size()
    )
