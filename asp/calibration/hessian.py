"""Accumulates a layer's Hessian from its calibration inputs.

With the inputs as the rows of X, the Hessian of the layer's squared output error is H = XᵀX.

Once earlier layers are pruned, X differs from the input X_dense that the layer has in the dense
model. The residual stream R, which the layer's output is added to, likewise differs from R_dense.
This file calls the two differences *errors*. A pruning method can adjust the layer's weight to
compensate for both errors. To do so, it also needs the *drift sums*, which are (X_dense - X)ᵀX and
(R_dense - R)ᵀX. Each row of X is called a *token*.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.calibration.algebra import fast_dtype, full_precision, times_transposed

# Rows are buffered up to these limits, because one large matmul is faster than many small ones.
_MAX_BUFFERED_ROWS, _MAX_BUFFERED_ENTRIES = 4096, 1 << 22
# H is symmetric, so only its upper triangle is summed, in stripes of this many rows.
_STRIPE = 512


class Hessian:
    """The running sums for one layer. Unless `is_full`, only the diagonal of H is summed.

    With `may_round`, each buffer of rows is multiplied in bfloat16 if that is faster. The sums
    themselves stay in `dtype`. If only one weight multiplies these inputs, pass it as `weight`.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        is_full: bool,
        may_round: bool = False,
        weight: Tensor | None = None,
    ) -> None:
        self._dtype, self._is_full, self._may_round = dtype, is_full, may_round
        # If the weight has few outputs, it is cheaper to multiply the errors by it before summing.
        is_narrow = weight is not None and 2 * len(weight) <= weight.shape[1]
        self._narrow_weight = weight if is_narrow else None
        self._buffer: list[Sequence[Tensor]] = []  # Chunks of X, each followed by its errors.
        self._sums: list[Tensor] = []  # XᵀX, followed by errorᵀX for each kind of error.
        self._squared_input_error, self.tokens = 0.0, 0
        # The caller sets this to False if X and X_dense ever hold different tokens, as when a
        # mixture-of-experts router chooses differently. The errors are then meaningless.
        self.matches_dense = True

    def add(self, rows: Tensor, *errors: Tensor) -> None:
        """Add rows of X. `errors` are the same rows of X_dense - X, and then of R_dense - R."""
        limit = max(_STRIPE, min(_MAX_BUFFERED_ROWS, _MAX_BUFFERED_ENTRIES // rows.shape[1]))
        for chunks in zip(*(tensor.split(limit) for tensor in (rows, *errors)), strict=True):
            if len(chunks[0]):
                self._buffer.append(chunks)
                self.tokens += len(chunks[0])
            if sum(len(buffered[0]) for buffered in self._buffer) >= limit:
                self._flush()

    def value(self) -> Tensor | None:
        """Return H, or only its diagonal unless `is_full`. Return None if no rows were added."""
        self._flush()
        if not self._sums:
            return None
        total = self._sums[0]
        if self._is_full:  # Mirror the upper triangle into the lower one.
            for start in range(_STRIPE, len(total), _STRIPE):
                total[start:, start - _STRIPE : start] = total[start - _STRIPE : start, start:].T
        return total

    def is_finite(self) -> bool:
        self._flush()
        stripes = (stripe for total in self._sums for stripe in total.split(_STRIPE))
        return all(stripe.abs().amax().isfinite() for stripe in stripes)

    def drift(self, weight: Tensor) -> Tensor | None:
        """Return EᵀX, where E is how far the layer's outputs have drifted from the dense model's.

        E = (X_dense - X) weightᵀ + (R_dense - R), so `weight + drift @ inverse(H)` is the weight
        that best restores the dense model's outputs. The result is None if E is unknown.
        """
        self._flush()
        if not self.matches_dense or len(self._sums) < 2:
            return None
        if self._squared_input_error > self._sums[0].trace():
            # The trace is X's squared norm. An error larger than X itself suggests that X and
            # X_dense hold different tokens.
            return None
        if self._narrow_weight is not None:
            return self._sums[1]
        drift = times_transposed(weight, self._sums[1].T)
        return drift + self._sums[2] if len(self._sums) > 2 else drift

    def free_drift_sums(self) -> None:
        """Free all sums except H. `drift` returns None afterwards."""
        del self._sums[1:]

    def _flush(self) -> None:
        """Add the buffered rows to the sums. `times_transposed(a, b)` below is `a @ b.T`."""
        if not self._buffer:
            return
        x, *errors = (torch.cat(kind) for kind in zip(*self._buffer, strict=False))
        self._buffer, size = [], x.shape[1]
        if not self._is_full:
            squares = x.to(self._dtype).square().sum(dim=0)
            self._sums = [squares + self._sums[0] if self._sums else squares]
            return
        dtype = fast_dtype(x, self._dtype) if self._may_round else self._dtype
        if errors:
            self._squared_input_error += float(errors[0].norm(dtype=self._dtype)) ** 2
        with full_precision(x.device):  # No autocast, and no TF32 or bfloat16 inside matmuls.
            if errors and self._narrow_weight is not None:
                drift = times_transposed(errors[0].to(dtype), self._narrow_weight.to(dtype))
                errors = [sum(errors[1:], drift)]
            # From here on, the tensors are transposed: [features, tokens].
            x, *errors = (tensor.to(dtype).T.contiguous() for tensor in (x, *errors))
            if not self._sums:
                self._sums = [x.new_zeros(len(t), size, dtype=self._dtype) for t in (x, *errors)]
            for start in range(0, size, _STRIPE):
                stripe = slice(start, start + _STRIPE)
                self._sums[0][stripe, start:] += times_transposed(x[stripe], x[start:])
            for total, error in zip(self._sums[1:], errors, strict=False):
                for out, rows in zip(*(t.split(4 * _STRIPE) for t in (total, error)), strict=True):
                    out += times_transposed(rows, x)
