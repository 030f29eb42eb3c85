"""Run all batches through a model in step, stopping before each weight's first product.

Each batch's forward pass is a coroutine. When all have stopped, the earliest weight's inputs are
complete, and it can be changed before any of them goes on. So one pass serves any architecture,
and every layer sees its predecessors as they were left.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import greenlet
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from asp._native import has_memory
from asp.calibration import uses
from asp.calibration.batches import Batch, Padding, blamed, evaluating
from asp.calibration.uses import Use
from asp.graph.capture import stand_in

# A weight's number, and for each of its parts the uses of it in all the batches.
Stop = tuple[int, list[list[Use]]]
_LARGEST_CLONED_BUFFER = 1 << 14


@contextlib.contextmanager
def stops(
    model: nn.Module, batches: Sequence[Batch], weights: Sequence[Tensor]
) -> Iterator[Iterator[Stop]]:
    """`weights` are in the model's order, which decides where batches took different branches."""
    layer_by_layer = _Lockstep(model, weights)
    with evaluating(model), torch.no_grad():
        try:
            yield layer_by_layer.run(batches)
        finally:
            layer_by_layer.cancel()


class _Lockstep:
    def __init__(self, model: nn.Module, weights: Sequence[Tensor]) -> None:
        self._model, self._weights = model, weights
        self._by_storage: dict[int, list[int]] = {}
        for number, weight in enumerate(weights):
            self._by_storage.setdefault(weight.untyped_storage().data_ptr(), []).append(number)
        self._seen: set[Hashable] = set()
        self._unseen = [weight.numel() for weight in weights]
        self._waiting: dict[Any, tuple[int, list[Use]]] = {}
        self._devices = {"cpu", *(weight.device.type for weight in weights)}

    def run(self, batches: Sequence[Batch]) -> Iterator[Stop]:
        for batch in batches:
            self._advance(greenlet.greenlet(lambda batch=batch: self._forward(batch)))
        while self._waiting:
            first = min((number, _key(own[0])) for number, own in self._waiting.values())
            parts: dict[Hashable, list[Use]] = {}
            due = [
                each
                for each, (number, own) in self._waiting.items()
                if (number, _key(own[0])) == first
            ]
            for use in (use for each in due for use in self._waiting[each][1]):
                parts.setdefault(_key(use), []).append(use)
            self._seen.update(parts)
            self._unseen[first[0]] -= sum(v.numel() for own in parts.values() for v in own[0].views)
            yield first[0], list(parts.values())
            parts.clear()
            if max(self._unseen) <= 0:
                return  # what follows the last weight does not matter
            for each in due:
                self._advance(each)

    def cancel(self) -> None:
        for each in list(self._waiting):
            with self._own_modes(), contextlib.suppress(Exception):
                each.throw()
        self._waiting.clear()

    def number_of(self, tensor: Any) -> int | None:
        """The weight that `tensor` is, or is a view of."""
        if not isinstance(tensor, Tensor) or not has_memory(tensor) or tensor.is_nested:
            return None
        for number in self._by_storage.get(tensor.untyped_storage().data_ptr(), ()):
            weight = self._weights[number]
            if 0 <= tensor.data_ptr() - weight.data_ptr() < weight.nbytes:
                return number
        return None

    def wait_for(self, found: Iterator[Use]) -> None:
        by_weight: dict[int | None, list[Use]] = {}
        for use in (each for each in found if each.views):
            by_weight.setdefault(self.number_of(use.views[0]), []).append(use)
        for number, own in by_weight.items():
            own = [use for use in own if _key(use) not in self._seen]
            if number is not None and own and self._unseen[number] > 0:
                current: Any = greenlet.getcurrent()
                self._waiting[current] = (number, own)
                with self._own_modes():
                    current.parent.switch()

    def _advance(self, coroutine: Any) -> None:
        self._waiting.pop(coroutine, None)
        with self._own_modes():
            coroutine.switch()

    def _forward(self, batch: Batch) -> None:
        # A stand-in, so that what one pass notes on a module does not reach another.
        model = stand_in(self._model, largest_cloned=_LARGEST_CLONED_BUFFER, keeps_hooks=True)
        args, kwargs = batch.fresh(model)
        with blamed(batch, model), _Interceptor(self, Padding(model, args, kwargs)):
            model(*args, **kwargs)

    @contextlib.contextmanager
    def _own_modes(self) -> Iterator[None]:
        """torch keeps these for the thread, and coroutines share one."""
        is_grad_enabled = torch.is_grad_enabled()
        casts = {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in filter(torch.amp.is_autocast_available, self._devices)
        }
        try:
            yield
        finally:
            torch.set_grad_enabled(is_grad_enabled)
            for device, (is_enabled, dtype) in casts.items():
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)


class _Interceptor(TorchFunctionMode):
    def __init__(self, layer_by_layer: _Lockstep, padding: Padding) -> None:
        super().__init__()
        self._lockstep, self._padding = layer_by_layer, padding

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is uses.ATTENTION:
            return self._attend(uses.attention_arguments(args, kwargs))
        found = uses.uses_of(function, args, kwargs, self._is_wanted, self._padding)
        self._lockstep.wait_for(found)
        return function(*args, **kwargs)

    def _is_wanted(self, operand: Any) -> bool:
        return self._lockstep.number_of(operand) is not None

    def _attend(self, given: dict[str, Any]) -> Any:
        """torch hides this call's products. An identity brings the last one's input out."""
        self._lockstep.wait_for(uses.projection_uses(given, self._padding))
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        given.update(out_proj_weight=identity, out_proj_bias=None)
        heads, attention = uses.ATTENTION(**given)
        rows = self._padding.rows(heads, is_batch_first=False)
        self._lockstep.wait_for(iter([uses.product_use(weight, rows)]))
        return F.linear(heads, weight, bias), attention


def _key(use: Use) -> tuple[Any, ...]:
    view = use.views[0]
    return view.data_ptr(), tuple(view.shape), view.stride()
