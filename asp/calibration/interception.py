"""Intercepts the matmuls of a forward pass that multiply by given weights.

It watches torch calls and recognises a weight by its memory. Unlike module hooks, that also finds
weights that are sliced, transposed, or multiplied outside the module that owns them.

A *use* (`WeightUse`) describes one multiplication: `views` holds the views of the weight that are
multiplied, and `inputs` gives their input rows. A weight is identified by its index in the list
that `WeightLookup` was given.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asp._native import is_plain_tensor
from asp.calibration import matmul_calls
from asp.calibration.batches import Padding
from asp.calibration.fast_matmuls import call_fast
from asp.calibration.matmul_calls import WeightUse
from asp.graph.matmuls import is_matmul

# Runs an intercepted matmul and returns its result. Each tensor operand is first passed through
# the given function, which may substitute another tensor for it.
RunMatmul = Callable[[Callable[[Tensor], Tensor]], Any]


class WeightLookup:
    """Finds which weight of a list a tensor is a view of."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self._by_storage = weights, dict[int, list[int]]()
        for index, weight in enumerate(weights):
            self._by_storage.setdefault(weight.untyped_storage().data_ptr(), []).append(index)

    def index_of(self, tensor: object) -> int | None:
        """Return the index of the weight that `tensor` is, or is a view of; None if none."""
        # Only a plain tensor, which is strided and not a subclass, has a storage to compare.
        if not isinstance(tensor, Tensor) or not is_plain_tensor(tensor) or tensor.is_nested:
            return None
        for index in self._by_storage.get(tensor.untyped_storage().data_ptr(), ()):
            if 0 <= tensor.data_ptr() - self.weights[index].data_ptr() < self.weights[index].nbytes:
                return index
        return None

    def substitute(self, tensor: Tensor, replacement: Callable[[int], Tensor | None]) -> Tensor:
        """If `tensor` is a view of weight i, return the same view of `replacement(i)`.

        Return `tensor` itself if it belongs to no weight, or if the replacement is None.
        """
        if (index := self.index_of(tensor)) is None or (values := replacement(index)) is None:
            return tensor
        return same_view(values.to(tensor.device), self.weights[index], tensor)


def same_view(tensor: Tensor, base: Tensor, view: Tensor) -> Tensor:
    """Slice `tensor` in the same way as `view` was sliced from `base`.

    `tensor` and `base` must have the same strides.
    """
    offset = view.storage_offset() - base.storage_offset()
    return tensor.as_strided(view.shape, view.stride(), offset)


class Interceptor(TorchFunctionMode):
    """A context that passes every matmul and convolution to `on_matmul`, which subclasses define.

    `padding` marks the current batch's padding tokens, which are left out of the input rows.
    """

    def __init__(self, lookup: WeightLookup, padding: Padding) -> None:
        super().__init__()
        self.lookup, self.padding = lookup, padding

    def is_wanted(self, index: int) -> bool:
        """Return whether the uses of this weight should be reported to `on_matmul`."""
        return True

    def on_matmul(self, uses: list[tuple[int, WeightUse]], run: RunMatmul) -> Any:
        """Return the matmul's result, usually by calling `run`.

        `uses` has the index of each wanted weight in the matmul, with the matrices and input rows
        that are multiplied. It is empty if the matmul involves no wanted weight.
        """
        raise NotImplementedError

    def on_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Observe any torch call, matmul or not, before it runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        self.on_call(name, args, kwargs)
        if func is matmul_calls.ATTENTION:  # This is `F.multi_head_attention_forward`.
            return self._attention(inspect.signature(func).bind(*args, **kwargs).arguments)
        # `call_fast` makes the call, and only takes a faster route for slow CPU matmuls.
        if not is_matmul(name):
            return call_fast(func, args, kwargs)
        uses = matmul_calls.uses_in_call(name, args, kwargs, self._is_wanted_operand, self.padding)
        return self._report(uses, func, args, kwargs)

    def _is_wanted_operand(self, operand: object) -> bool:
        return (index := self.lookup.index_of(operand)) is not None and self.is_wanted(index)

    def _report(
        self, uses: Iterable[WeightUse], func: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Pass a call to `on_matmul`, with those of its `uses` that involve a wanted weight."""

        def run(convert: Callable[[Tensor], Tensor]) -> Any:
            new_args = [convert(arg) if isinstance(arg, Tensor) else arg for arg in args]
            new_kwargs = {k: convert(v) if isinstance(v, Tensor) else v for k, v in kwargs.items()}
            return call_fast(func, new_args, new_kwargs)

        # A use has no views if the shapes of its operands do not fit each other.
        wanted = (use for use in uses if use.views and self._is_wanted_operand(use.views[0]))
        indexed: Any = [(self.lookup.index_of(use.views[0]), use) for use in wanted]
        return self.on_matmul(indexed, run)

    def _attention(self, arguments: dict[str, Any]) -> Any:
        """Run `F.multi_head_attention_forward`, whose inner matmuls a function mode cannot see.

        It runs with an identity matrix as its output projection, so that it returns the input of
        that projection. The real projection then follows as a separate linear.
        """
        weight, bias = arguments["out_proj_weight"], arguments["out_proj_bias"]
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        arguments.update(out_proj_weight=identity, out_proj_bias=None)
        uses = matmul_calls.projection_uses(arguments, self.padding)
        heads, attention_weights = self._report(uses, matmul_calls.ATTENTION, (), arguments)
        rows_of = functools.partial(self.padding.rows, is_batch_first=False)
        use = matmul_calls.linear_use(weight, heads, rows_of)
        return self._report([use], F.linear, (heads, weight, bias), {}), attention_weights
