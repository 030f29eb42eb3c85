"""Read, apply and remove a model's masks."""

from __future__ import annotations

import dataclasses

from torch import Tensor, nn

from asp.kernels import records
from asp.kernels.packed_layers import PackedLayer
from asp.layers import state
from asp.layers.mask import Mask
from asp.layers.weights import Weight, unwrap, weights_of


def get_masks(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the boolean masks, by parameter name, in each weight's shape."""
    masks = {}
    for weight, mask in state.masked_weights(unwrap(model)):
        mask.follow(weight.tensor)
        masks[weight.name] = mask.kept_like(weight.tensor).clone()
    return masks


def apply_masks(model: nn.Module, source: nn.Module | None = None) -> None:
    """Zero the pruned entries again, and drop the packed copies of the model's weights.

    A weight that was replaced by other sparse weights keeps them, and its mask follows.

    Args:
        model: The model to change.
        source: A model with the same parameter names, whose masks `model` takes first.
    """
    model = unwrap(model)
    if source is None:
        masked = state.masked_weights(model)
        for weight, mask in masked:
            mask.agreed = None  # single entries may have been edited unseen
            mask.follow(weight.tensor)
    else:
        masked = _copied_masks(model, unwrap(source))
        for weight, mask in masked:
            state.set_mask(weight, mask)
    for weight, mask in masked:
        mask.apply(weight.tensor)
    for tensor in (*model.parameters(), *model.buffers()):
        records.mark_stale(tensor)


def remove_masks(model: nn.Module) -> None:
    """Leave the zeros, and no trace of asp: no masks and no exclusions."""
    model = unwrap(model)
    for weight in weights_of(model):
        state.set_mask(weight, None)
        records.forget(weight.tensor)
    for module in model.modules():
        state.drop_helper(module)
        if isinstance(module, PackedLayer):
            module.packing = dataclasses.replace(module.packing, pattern=None, kept_zeros=None)


def _copied_masks(model: nn.Module, source: nn.Module) -> list[tuple[Weight, Mask]]:
    from torch.optim.swa_utils import AveragedModel

    if isinstance(model, AveragedModel) and not isinstance(source, AveragedModel):
        model = model.module
    targets = {place.name: weight for weight in weights_of(model) for place in weight.places}
    copies = []
    for weight, mask in state.masked_weights(source):
        target = targets.get(weight.name)
        if target is None or target.tensor.shape != weight.tensor.shape:
            raise ValueError(
                f"the source masks {weight.name!r} of shape {list(weight.tensor.shape)}, but the "
                "model has no such parameter. Pass two models of the same architecture."
            )
        mask.follow(weight.tensor)
        copies.append((target, dataclasses.replace(mask, kept=mask.kept.clone(), agreed=None)))
    if not copies:
        raise ValueError("the source has no masks. Prune it with asp.prune_model first.")
    return copies
