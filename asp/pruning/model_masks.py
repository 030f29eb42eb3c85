"""Read, apply and remove a model's masks."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from asp.distributed.sharding import own_part
from asp.layers.exclusions import reset_excluded_layers
from asp.state import model_state, runs
from asp.state.mask import Mask
from asp.state.packed import Packed
from asp.state.weights import Weight, unwrap, weights_of


def get_masks(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the boolean masks, by parameter name, in each weight's shape."""
    masks = {}
    for weight, mask in model_state.masked_weights(unwrap(model)):
        mask.follow(weight.tensor)
        masks[weight.name] = mask.kept_like(weight.tensor).clone()
    return masks


def apply_masks(model: nn.Module, source: nn.Module | None = None) -> None:
    """Zero the pruned entries again.

    A weight that was replaced by other sparse weights keeps them, and its mask follows.

    Args:
        model: The model to change, or an EMA that holds it, such as torch's or timm's.
        source: A model with the same parameter names, whose masks `model` takes first.
    """
    model = _module_of(model)
    if source is None:
        masked = model_state.masked_weights(model)
        for weight, mask in masked:
            mask.follow(weight.tensor)
    else:
        masked = _copied_masks(model, _module_of(source))
        for weight, mask in masked:
            if old := model_state.mask_of(weight):
                old.warn_if_flattened(mask.pattern)
            model_state.set_mask(weight, mask)
    for weight, mask in masked:
        mask.zero_pruned(weight.tensor)


def remove_masks(model: nn.Module) -> None:
    """Leave the zeros, and no trace of asp: no masks and no exclusions."""
    model = unwrap(model)
    reset_excluded_layers(model)
    model_state.forget_masks(model.parameters())
    for parameter in model.parameters():
        runs.forget(parameter)
    for module in model.modules():
        model_state.drop_helper(module)
        if isinstance(module, Packed):
            module.forget_mask()


def _module_of(model: Any) -> nn.Module:
    """timm's first `ModelEma` is no module."""
    return unwrap(model if isinstance(model, nn.Module) else getattr(model, "ema", model))


def _counterparts(model: nn.Module, source: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Either may be an EMA, which keeps its copy of the other as a child."""

    def names(module: nn.Module) -> set[str]:
        return {weight.name for weight in weights_of(module)}

    pairs = [
        (model, source),
        *((child, source) for child in model.children()),
        *((model, child) for child in source.children()),
    ]
    alike = (
        (ours, theirs)
        for ours, theirs in pairs
        if unwrap(ours) is not unwrap(theirs) and names(ours) == names(theirs)
    )
    return next(alike, (model, source))


def _copied_masks(model: nn.Module, source: nn.Module) -> list[tuple[Weight, Mask]]:
    model, source = _counterparts(model, source)
    targets = {place.name: weight for weight in weights_of(model) for place in weight.places}
    copies = []
    for weight, mask in model_state.masked_weights(source):
        target = targets.get(weight.name)
        if target is None or target.tensor.shape != weight.tensor.shape:
            raise ValueError(
                f"the source masks {weight.name!r} of shape {list(weight.tensor.shape)}, but the "
                "model has no such parameter. Pass two models of the same architecture."
            )
        mask.follow(weight.tensor)
        kept = own_part(mask.kept, target.tensor).clone()
        copies.append((target, dataclasses.replace(mask, kept=kept, agreed=None)))
    if not copies:
        raise ValueError("the source has no masks. Prune it with asp.prune_model first.")
    return copies
