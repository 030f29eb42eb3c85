"""How large each input channel of some layers gets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from asp.calibration.batches import Calibration, Padding, blamed, evaluating, read_batches


def input_ranges(
    model: nn.Module, layers: Iterable[nn.Module], calibration: Calibration
) -> dict[nn.Module, Tensor]:
    """The largest magnitudes, for the linears and convolutions that the batches reach."""
    ranges: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        (x,) = (*args, *kwargs.values())
        for part in x.unbind() if x.is_nested else [x]:
            if isinstance(layer, (nn.Conv1d, nn.Conv2d)):
                part = part.movedim(-1 - len(layer.kernel_size), -1)
            if len(rows := padding.rows(part)):
                largest = rows.abs().amax(dim=0).float()
                ranges[layer] = largest.maximum(ranges.get(layer, largest))

    batches = read_batches(model, calibration)
    with contextlib.ExitStack() as stack, evaluating(model), torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        for batch in batches:
            args, kwargs = batch.fresh(model)
            padding = Padding(model, args, kwargs)
            with blamed(batch, model):
                model(*args, **kwargs)
            if not all(each.isfinite().all() for each in ranges.values()):
                raise ValueError(f"calibration batch {batch.number} gives a layer NaN or inf.")
    return ranges
