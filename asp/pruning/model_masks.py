"""`get_masks`, `apply_masks` and `remove_masks`, which act on the masks that a model has.

A `Weight` is a parameter with its name, and a `Mask` holds the boolean tensor `kept` with its
sparsity pattern. `mask.sync_with(tensor)` makes a mask keep the weight's non-zeros, if other sparse
values have been loaded into the weight. `mask.kept_like(tensor)` is `kept` with the weight's device
and layout. `unwrap` returns the module inside wrappers such as DDP and `torch.compile`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from asp.distributed.sharding import shard_like
from asp.layers.exclusions import reset_excluded_layers
from asp.state import model_state, runs
from asp.state.mask import Mask
from asp.state.packed import PackedLayerBase
from asp.state.weights import Weight, unwrap, weights_of


def get_masks(model: nn.Module) -> dict[str, Tensor]:
    """Return copies of the boolean masks by parameter name, each in its weight's shape."""
    masks = {}
    for weight, mask in model_state.masked_weights(unwrap(model)):
        mask.sync_with(weight.tensor)  # The user may have loaded other sparse weights since.
        masks[weight.name] = mask.kept_like(weight.tensor).clone()
    return masks


def apply_masks(model: nn.Module, source: nn.Module | None = None) -> None:
    """Set the pruned entries of every masked weight to zero again.

    If a weight was overwritten with other sparse values, as by loading a checkpoint, those values
    stay and the mask is updated to match them.

    Args:
        model: The model to change, or an exponential moving average (EMA) wrapper that holds it,
            such as torch's or timm's.
        source: A model with the same parameter names. If given, its masks are copied to `model`.
    """
    model = _module_of(model)
    if source is None:
        masked = model_state.masked_weights(model)
        for weight, mask in masked:
            mask.sync_with(weight.tensor)
    else:
        masked = _copied_masks(model, _module_of(source))
        for weight, mask in masked:
            if old := model_state.mask_of(weight):
                # A 2D mask is N:M along both rows and columns, which the new one may not be.
                old.warn_if_2d_pattern_replaced(mask.pattern)
            model_state.set_mask(weight, mask)
    for weight, mask in masked:
        mask.zero_pruned(weight.tensor)


def remove_masks(model: nn.Module) -> None:
    """Remove the model's masks and all other asp state. The zeros stay.

    That includes the list of layers that `set_excluded_layers` has excluded from pruning.
    """
    model = unwrap(model)
    reset_excluded_layers(model)
    model_state.forget_masks(model.parameters())
    for parameter in model.parameters():
        runs.forget(parameter)  # The record of which kernel last ran this weight.
    for module in model.modules():
        model_state.drop_helper(module)  # The attribute in which asp keeps a module's state.
        if isinstance(module, PackedLayerBase):  # A layer that is compressed for inference.
            module.forget_mask()


def _module_of(model: Any) -> nn.Module:
    """Unwrap a model, or timm's original `ModelEma`, which is not an `nn.Module`."""
    return unwrap(model if isinstance(model, nn.Module) else getattr(model, "ema", model))


def _counterparts(model: nn.Module, source: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Return the modules within `model` and `source` that have the same parameter names.

    Either argument may be an EMA wrapper, so their direct children are tried too. If no pair
    matches, the arguments are returned as they are.
    """

    def names(module: nn.Module) -> set[str]:
        return {weight.name for weight in weights_of(module)}

    pairs = [(target, source) for target in (model, *model.children())]
    pairs += [(model, child) for child in source.children()]
    for target, origin in pairs:
        if unwrap(target) is not unwrap(origin) and names(target) == names(origin):
            return target, origin
    return model, source


def _copied_masks(model: nn.Module, source: nn.Module) -> list[tuple[Weight, Mask]]:
    """Return a copy of each of the source's masks, with the weight of `model` that it is for."""
    model, source = _counterparts(model, source)
    # A tied weight has several names, one for each module attribute (slot) that holds it.
    targets = {slot.name: weight for weight in weights_of(model) for slot in weight.slots}
    copies = []
    for weight, mask in model_state.masked_weights(source):
        target = targets.get(weight.name)
        if target is None or target.tensor.shape != weight.tensor.shape:
            raise ValueError(
                f"the source masks {weight.name!r} of shape {list(weight.tensor.shape)}, but the "
                "model has no such parameter. Pass two models of the same architecture."
            )
        mask.sync_with(weight.tensor)
        # If the target is a DTensor, its mask must be sharded in the same way.
        kept = shard_like(mask.kept, target.tensor).clone()
        # `agreed=None` marks the copy as not yet checked against its new weight.
        copies.append((target, dataclasses.replace(mask, kept=kept, agreed=None)))
    if not copies:
        raise ValueError("the source has no masks. Prune it with asp.prune_model first.")
    return copies
