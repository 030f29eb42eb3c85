"""One weight's mask, and how it follows weights that were replaced under it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from asp import _native
from asp._compat.pickles import pinned
from asp.distributed.sharding import is_sharded, local, on_any_rank, own_part, whole
from asp.masks.checks import calculate_density, holds, infer_pattern
from asp.masks.create import choose_mask
from asp.masks.matrix import row_chunks
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.state.versions import version_of

# The share of kept or of pruned entries that must differ before weights count as other weights.
_REAL_SHARE = 0.05
# Dead units leave some zeros in weights that trained without their mask, but not this many.
_CLEARLY_SPARSE = 0.3


@pinned
@dataclass(eq=False)
class Mask:
    """Pickled models name this class and its fields, so they must stay loadable."""

    kept: Tensor  # boolean, in the weight's shape, and sharded as it is
    pattern: Pattern
    input_dim: int
    name: str  # for messages
    agreed: Hashable = field(default=None, repr=False)  # the weight's version when it last fitted
    target: NM | None = None  # that `prepare` set, for a policy to reach
    changed: Tensor | float | None = None  # the share of entries that the last update flipped

    @property
    def is_dense(self) -> bool:
        return self.pattern == Unstructured(0.0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "agreed": None}

    def take_over(self, other: Mask) -> None:
        """In place, since modules and optimizers hold this object."""
        vars(self).update(vars(other), name=self.name, agreed=None)

    def kept_like(self, weight: Tensor) -> Tensor:
        """`kept`, having followed the weight to its device, memory format and shards."""
        if self.kept.shape != weight.shape:
            raise RuntimeError(
                f"{self.name!r} now has shape {list(weight.shape)}, but its mask has shape "
                f"{list(self.kept.shape)}. Call asp.prune_model again, or asp.remove_masks."
            )
        if is_sharded(weight) or is_sharded(self.kept):
            with torch.inference_mode(False):
                self.kept = own_part(self.kept, weight)
        kept, part = local(self.kept), local(weight)
        if kept.device != part.device or (kept.stride() != part.stride() and part.numel()):
            with torch.inference_mode(False):
                self.kept = torch.empty_like(weight, dtype=torch.bool)
                local(self.kept).copy_(kept)
        return self.kept

    def kept_with_strides(self, weight: Tensor) -> Tensor:
        """`kept_like`, with gaps where the weight has some."""
        kept = self.kept_like(weight)
        if kept.stride() == weight.stride():
            return kept
        return kept.new_empty_strided(weight.shape, weight.stride()).copy_(kept)

    def gathered(self, weight: Tensor) -> tuple[Tensor, Mask]:
        """The whole weight, and a copy of the mask that looks at every entry of it. Collective."""
        twin, values = copy.copy(self), whole(weight)
        if is_sharded(weight) and self.kept.shape == weight.shape:
            twin.kept = whole(self.kept_like(weight))
            # Ranks that pruned different weights before sharding each kept a part of their own.
            if not holds(twin.kept, self.pattern, self.input_dim):
                twin.kept = choose_mask(values, self.pattern, self.input_dim)
        return values, twin

    def covers(self, weight: Tensor) -> bool:
        """Whether all of the weight's non-zeros are kept. Collective."""
        chunks = (row_chunks(local(each).detach(), 1) for each in (weight, self.kept_like(weight)))
        strays = any((part.bool() & ~kept).any() for part, kept in zip(*chunks, strict=True))
        return not on_any_rank([strays], [weight])[0]

    def follow(self, weight: Tensor) -> bool:
        """Become the mask of `weight` if that holds other sparse weights by now.

        Returns false if the weight has lost its pattern, so that masking will change it.
        Collective.
        """
        if is_sharded(weight):
            return self._follow_shards(weight)
        if not self.covers(weight):
            pattern = self._pattern_of_replacement(weight.detach())
            if pattern is None:
                return False
            self.warn_if_other(pattern)
            with torch.inference_mode(False):
                self.kept, self.pattern = weight.detach().bool(), pattern
        return True

    def warn_if_other(self, pattern: Pattern) -> None:
        """Of weights that are being loaded."""
        if _with_axes(pattern) != _with_axes(self.pattern):
            warnings.warn(
                f"{self.name!r} was pruned {_with_axes(self.pattern)}, but the weights loaded into "
                f"it are {_with_axes(pattern)}. asp keeps their zeros from here on.",
                stacklevel=3,
            )

    def warn_if_flattened(self, pattern: Pattern | None) -> None:
        """Before another mask takes its place."""
        if pattern is not None and isinstance(self.pattern, NM) and self.pattern.is_2d:
            self.warn_if_other(pattern)

    def follow_writes(self, weight: Tensor) -> bool:
        """`follow`, if the weight has been written to since it last fitted."""
        version = version_of(weight)
        fits = version == self.agreed or self.follow(weight)
        self.agreed = version if fits else None
        return fits

    def warn_if_lost(self, weight: Tensor, consequence: str) -> bool:
        """Whether the weight has lost its pattern, as after loading dense weights."""
        is_lost = not self.follow(weight)
        if is_lost:
            self.warn_lost(consequence)
        return is_lost

    def warn_lost(self, consequence: str) -> None:
        warnings.warn(
            f"{self.name!r} has lost its {self.pattern} pattern, so it {consequence}. Call "
            "asp.apply_masks(model) to zero the pruned entries again.",
            stacklevel=3,
        )

    def apply(self, weight: Tensor) -> None:
        """`zero_pruned`, for an optimizer: from here on, writes to the weight are watched for."""
        self.zero_pruned(weight)
        self.agreed = version_of(weight)

    def zero_pruned(self, weight: Tensor) -> None:
        """Set the pruned entries to +0.0, whatever they held."""
        kept, weight = local(self.kept_like(weight)), local(weight)
        if _native.extension and _native.is_plain_cpu(weight) and _is_one_run(weight, kept):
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

    def _follow_shards(self, weight: Tensor) -> bool:
        values, twin = self.gathered(weight)
        fits = twin.follow(values)
        with torch.inference_mode(False):
            self.kept, self.pattern = own_part(twin.kept, weight), twin.pattern
        return fits

    def _pattern_of_replacement(self, weight: Tensor) -> Pattern | None:
        """None for weights that are dense, or that only drifted off this mask."""
        if isinstance(self.pattern, NM):
            for pattern in (self.pattern, NM(self.pattern.n, self.pattern.m)):
                if holds(weight, pattern, self.input_dim):
                    return pattern
        inferred = infer_pattern(weight, self.input_dim)
        if not isinstance(inferred, Unstructured):
            return inferred

        occupied, kept_share = weight.bool(), calculate_density(self.kept)
        if calculate_density(self.kept & ~occupied) >= _REAL_SHARE * kept_share:
            return inferred  # training never zeroes kept entries in numbers
        regrown = calculate_density(occupied & ~self.kept) >= _REAL_SHARE * (1 - kept_share)
        if isinstance(self.pattern, Unstructured) and regrown:
            # An earlier checkpoint of a gradual pruning run keeps a superset of the entries.
            return inferred if inferred.sparsity >= _CLEARLY_SPARSE else None
        return None


def _with_axes(pattern: Pattern) -> str:
    return f"{pattern} 2D" if isinstance(pattern, NM) and pattern.is_2d else str(pattern)


def _is_one_run(weight: Tensor, kept: Tensor) -> bool:
    """Whether both fill their memory without gaps, in the same order, with words of 2-8 bytes."""
    # `kept` is always laid out without gaps, so equal strides say the same of the weight.
    return (
        weight.stride() == kept.stride()
        and weight.element_size() in (2, 4, 8)
        and weight.untyped_storage().nbytes()
        >= (weight.storage_offset() + weight.numel()) * weight.element_size()
    )
