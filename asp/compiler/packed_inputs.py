"""The per-call inputs that a compiled graph needs for a weight, and how to fetch them.

A graph with sparse kernels takes *packed* (compact) copies of its weights as extra inputs. A Dynamo
guard fetches them before each call, and fails if a weight no longer fits the graph. A `CopySpec`
identifies one cached packed copy of a parameter. The copy's `WeightTraits` are its format, dtype
and *density*, the fraction of the dense matmul's multiplications that remain. A *mask* records
which entries of a weight are pruned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from asp.backends.backend import WeightTraits
from asp.compiler import mask_lookup
from asp.compiler.packed_copies import CopySpec, copy_of

# Returns the tensors for the parameter's current values, or None if it no longer fits the graph.
Fetch = Callable[[Tensor], Sequence[Tensor] | None]
_MAX_DENSITY_INCREASE = 0.15  # If the density rises by more than this, the graph is recompiled.


class Requirement(NamedTuple):
    """What a graph needs from one weight on each call. The type of `expected` says what that is.

    - `WeightTraits`: the packed tensors, in this format and at about this density or less.
    - `str`: no tensors. The graph uses the dense weight, because it could not be packed for the
      reason that the string gives. That reason must still hold.
    - None: the weight's mask. `asp.compile(sparse_weight_grad=True)` needs it to leave out the
      gradients of pruned entries.
    """

    spec: CopySpec
    expected: WeightTraits | str | None

    @property
    def format(self) -> str:
        """The name of the packed format, or "" if no packed tensors are required."""
        return self.expected.format if isinstance(self.expected, WeightTraits) else ""

    def fetcher(self, parameter: Tensor) -> Fetch:
        """Return the function that the guard calls with `parameter` before each call."""
        copy, expected = copy_of(parameter, self.spec), self.expected
        copy.is_needed |= isinstance(expected, WeightTraits)  # This keeps its tensors cached.
        accepted = None  # The traits that passed the last check, which need not be compared again.

        def fetch_packed(parameter: Tensor) -> Sequence[Tensor] | None:
            nonlocal accepted
            _, _, traits, packed = copy.current(parameter)  # It repacks a modified weight.
            if packed is None or (traits is not accepted and not is_as_fast(traits, expected)):
                return None
            accepted = traits
            return packed.tensors

        def check_dense(parameter: Tensor) -> Sequence[Tensor] | None:
            # For a weight that cannot be packed, `traits` is a string that gives the reason.
            return () if copy.current(parameter).traits == expected else None

        if expected is None:
            return self.fetch_mask
        return check_dense if isinstance(expected, str) else fetch_packed

    def fetch_mask(self, parameter: Tensor) -> Sequence[Tensor] | None:
        """Return a list of just the boolean mask, or None if the parameter has no valid mask."""
        mask = mask_lookup.mask_of(parameter)
        # If new values were written to the weight, `sync_if_written` updates the mask to match
        # their zeros. It returns False if they have no sparsity pattern.
        if mask is None or not mask.sync_if_written(parameter):
            return None
        # `spec.view` is the shape and strides with which the matmul reads the parameter, such as
        # transposed. Give the boolean mask the parameter's strides, and view it in the same way.
        return [self.spec.view.of(mask.kept_with_strides(parameter))]


def is_as_fast(traits: WeightTraits | str | None, other: WeightTraits | str | None) -> bool:
    """Return whether the sparse kernel is about as fast for `traits` as for `other`, or faster.

    That takes the same format, and a density that is higher by at most `_MAX_DENSITY_INCREASE`.
    """
    if not isinstance(traits, WeightTraits) or not isinstance(other, WeightTraits):
        return False
    return traits.format == other.format and traits.density <= other.density + _MAX_DENSITY_INCREASE
