"""What a graph needs of a weight on each call: some tensors, or that it is still dense."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from asp.backends.backend import WeightTraits
from asp.compiler import mask_lookup
from asp.compiler.packed_copies import Recipe, copy_of

# Gives the tensors as the parameter is now; None if it no longer is as the graph needs it.
Fetch = Callable[[Tensor], Sequence[Tensor] | None]
_DENSITY_DRIFT = 0.15  # that a weight may have before its kernel is chosen again


class Need(NamedTuple):
    recipe: Recipe
    layout: (
        WeightTraits | str | None
    )  # of the copy; a reason, if it is to have none; None for the mask

    def fetcher(self, parameter: Tensor) -> Fetch:
        copy, planned = copy_of(parameter, self.recipe), self.layout
        copy.is_needed |= isinstance(planned, WeightTraits)

        approved = None

        def packed(parameter: Tensor) -> Sequence[Tensor] | None:
            nonlocal approved
            _, _, layout, weight = copy.current(parameter)
            if weight is None or (layout is not approved and not is_as_fast(layout, planned)):
                return None
            approved = layout
            return weight.tensors

        def nothing(parameter: Tensor) -> Sequence[Tensor] | None:
            return () if copy.current(parameter).layout == planned else None

        return self._mask if planned is None else nothing if isinstance(planned, str) else packed

    def _mask(self, parameter: Tensor) -> Sequence[Tensor] | None:
        mask = mask_lookup.mask_of(parameter)
        if mask is None or not mask.follow_writes(parameter):
            return None
        return [self.recipe.view.of(mask.kept_with_strides(parameter))]


def is_as_fast(layout: WeightTraits | str | None, other: WeightTraits | str | None) -> bool:
    """Whether the sparse kernel runs about as fast on `layout` as on `other`, or faster."""
    if not isinstance(layout, WeightTraits) or not isinstance(other, WeightTraits):
        return False
    return layout.format == other.format and layout.density <= other.density + _DENSITY_DRIFT
