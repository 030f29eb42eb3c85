"""Catch a forward pass's products with some weights, whatever code makes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asp._native import has_memory
from asp.calibration import matmul_calls
from asp.calibration.batches import Padding
from asp.calibration.fast_matmuls import call_fast
from asp.calibration.matmul_calls import Use

# Makes the product, having passed each tensor operand through its argument.
Multiply = Callable[[Callable[[Tensor], Tensor]], Any]


class WeightIndex:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self._by_storage = weights, dict[int, list[int]]()
        for number, weight in enumerate(weights):
            self._by_storage.setdefault(weight.untyped_storage().data_ptr(), []).append(number)

    def number_of(self, tensor: Any) -> int | None:
        """The weight that `tensor` is, or is a view of."""
        if not isinstance(tensor, Tensor) or not has_memory(tensor) or tensor.is_nested:
            return None
        for number in self._by_storage.get(tensor.untyped_storage().data_ptr(), ()):
            weight = self.weights[number]
            if 0 <= tensor.data_ptr() - weight.data_ptr() < weight.nbytes:
                return number
        return None

    def replaced(self, tensor: Tensor, values_of: Callable[[int], Tensor | None]) -> Tensor:
        """The same view of its weight's other values, if there are any."""
        number = self.number_of(tensor)
        if number is None or (values := values_of(number)) is None:
            return tensor
        return same_view(values.to(tensor.device), self.weights[number], tensor)


def same_view(tensor: Tensor, weight: Tensor, view: Tensor) -> Tensor:
    """`tensor` is laid out as `weight`, which `view` is a part of."""
    return tensor.as_strided(
        view.shape, view.stride(), view.storage_offset() - weight.storage_offset()
    )


class Interceptor(TorchFunctionMode):
    def __init__(self, index: WeightIndex, padding: Padding) -> None:
        super().__init__()
        self.index, self.padding = index, padding

    def is_wanted(self, number: int) -> bool:
        return True

    def product(self, found: list[tuple[int, Use]], multiply: Multiply) -> Any:
        """Gives its result. `found` has the wanted weights' uses in it, and may be empty."""
        raise NotImplementedError

    def notice(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Of every call, before it runs."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        self.notice(name, args, kwargs)
        if function is matmul_calls.ATTENTION:
            return self._attend(matmul_calls.attention_arguments(args, kwargs))
        if not matmul_calls.is_product(name):
            return call_fast(function, args, kwargs)
        found = matmul_calls.uses_of(name, args, kwargs, self._is_wanted, self.padding)
        return self._product(found, function, args, kwargs)

    def _is_wanted(self, operand: Any) -> bool:
        return (number := self.index.number_of(operand)) is not None and self.is_wanted(number)

    def _product(self, found: Any, function: Any, args: Any, kwargs: Any) -> Any:
        def multiply(convert: Callable[[Tensor], Tensor]) -> Any:
            own = [convert(each) if isinstance(each, Tensor) else each for each in args]
            named = {k: convert(v) if isinstance(v, Tensor) else v for k, v in kwargs.items()}
            return call_fast(function, own, named)

        wanted = (use for use in found if use.views and self._is_wanted(use.views[0]))
        numbered: Any = [(self.index.number_of(use.views[0]), use) for use in wanted]
        return self.product(numbered, multiply)

    def _attend(self, given: dict[str, Any]) -> Any:
        """torch hides this call's products. An identity brings the last one's input out."""
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        given.update(out_proj_weight=identity, out_proj_bias=None)
        found = matmul_calls.projection_uses(given, self.padding)
        heads, attention = self._product(found, matmul_calls.ATTENTION, (), given)
        rows_of = functools.partial(self.padding.rows, is_batch_first=False)
        found = iter([matmul_calls.linear_use(weight, heads, rows_of)])
        return self._product(found, F.linear, (heads, weight, bias), {}), attention
