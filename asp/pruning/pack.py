"""`pack` and `unpack`."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn

from asp import _native
from asp.kernels import packing, records
from asp.kernels.packed_layers import PackedLayer, Packing, make_packed, make_plain
from asp.layers import fused_path, state
from asp.layers.exclusions import excluded_parameters
from asp.layers.mask import Mask
from asp.layers.weights import Place, Weight, unwrap, weights_of
from asp.masks.checks import holds, infer_pattern
from asp.pruning.candidates import Candidate, find_candidates

Model = TypeVar("Model", bound=nn.Module)
_GPT2_FORWARD = "transformers.pytorch_utils.Conv1D.forward"


def pack(model: Model) -> Model:
    """For inference: replace the sparse weights by packed ones, in place, so that memory falls.

    The packed layers always run on the sparse kernels, compiled or not. `summary` gives the reason
    for each sparse weight that stays as it was. Returns `model`.

    >>> import asp
    >>> layer = nn.Linear(64, 16)
    >>> _ = asp.prune_model(layer)
    >>> pack(layer)
    PackedLinear(in_features=64, out_features=16, bias=True)
    """
    root = unwrap(model)
    if _native.missing is not None:
        raise RuntimeError(f"cannot pack: {_native.missing}.")
    excluded, hidden = excluded_parameters(), fused_path.read_by_attention(root)
    plans, left = [], {}
    for candidate in find_candidates(root, trace=False):
        weight = candidate.weight
        if candidate.unprunable is None and _is_sparse(candidate):
            reason = excluded.get(id(weight.tensor)) or _obstacle(weight, hidden)
            plan = None if reason else _plan(weight)
            if plan is None:
                left[weight] = reason or "packing would not make it smaller"
            else:
                plans.append((weight, *plan))
    if not plans and not any(isinstance(module, PackedLayer) for module in root.modules()):
        reasons = "".join(
            f"\n  {weight.name}: {reason}" for weight, reason in list(left.items())[:5]
        )
        raise ValueError(
            f"nothing to pack in {type(root).__name__}:"
            + (reasons or " no weight is sparse. Call asp.prune_model first.")
        )

    for weight, reason in left.items():
        if records.has_memory(weight.tensor):
            records.record_of(weight.tensor).note(
                records.Run(records.DENSE, f"not packed: {reason}")
            )
    for weight, description, (values, *indices) in plans:
        parameter = nn.Parameter(values, weight.tensor.requires_grad)
        state.set_mask(weight, None)
        records.forget(weight.tensor)
        for module in {place.module for place in weight.places}:
            make_packed(module, description, parameter, indices)
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            fused_path.close(module)
    return model


def unpack(model: Model) -> Model:
    """Undo `pack`: the layers get their classes, weights and masks back. Returns `model`."""
    root = unwrap(model)
    shared = [
        weight for weight in weights_of(root) if weight.places[0].attribute == "weight_values"
    ]
    for values in shared:
        layers = [place.module for place in values.places if isinstance(place.module, PackedLayer)]
        if not layers:
            continue
        description = layers[0].packing
        with torch.inference_mode(False):
            parameter = nn.Parameter(layers[0].dense_weight(), values.tensor.requires_grad)
            kept = parameter.detach().bool()
            if description.kept_zeros is not None:
                kept.view(-1)[description.kept_zeros] = True
        for layer in set(layers):
            make_plain(layer, parameter)
        if description.pattern is not None:
            weight = Weight(
                parameter, [place._replace(attribute="weight") for place in values.places]
            )
            # A checkpoint of another pattern may have been loaded since.
            pattern = description.pattern
            if not holds(parameter, pattern, description.input_dim):
                pattern = infer_pattern(parameter, description.input_dim) or pattern
            state.set_mask(weight, Mask(kept, pattern, description.input_dim, weight.name))
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            fused_path.reopen(module)
    return model


def _is_sparse(candidate: Candidate) -> bool:
    weight, mask = candidate.weight, state.mask_of(candidate.weight)
    if nn.parameter.is_lazy(weight.tensor) or weight.tensor.is_meta:
        return False
    if mask is None:
        return infer_pattern(weight.tensor, candidate.input_dim) is not None
    if not mask.follow(weight.tensor):
        raise ValueError(
            f"{weight.name!r} has lost its {mask.pattern} pattern. Call asp.apply_masks(model) "
            "before packing, and train with asp.decorate(optimizer)."
        )
    return True


def _obstacle(weight: Weight, hidden: set[nn.Module]) -> str | None:
    tensor = weight.tensor
    if not _native.is_plain_cpu(tensor) or tensor.dtype not in packing.DTYPES:
        return f"no sparse kernel for {tensor.dtype} on {tensor.device.type}"
    input_dims = {None if place.module in hidden else _input_dim(place) for place in weight.places}
    if None in input_dims or len(input_dims) > 1:
        return "it is not used by a plain Linear, Conv1D or ungrouped Conv1d or Conv2d alone"
    return None


def _input_dim(place: Place) -> int | None:
    """None unless the module's forward is one that `PackedLayer` reproduces."""
    module, forward = place.module, type(place.module).forward
    if (
        place.attribute != "weight"
        or "forward" in vars(module)
        or nn.utils.parametrize.is_parametrized(module)
    ):
        return None
    if f"{forward.__module__}.{forward.__qualname__}" == _GPT2_FORWARD:
        return 0
    for plain in (nn.Conv1d, nn.Conv2d):
        if isinstance(module, plain) and forward is plain.forward:
            return (
                1
                if module.groups == 1 and type(module)._conv_forward is plain._conv_forward
                else None
            )
    return 1 if forward is nn.Linear.forward else None


def _plan(weight: Weight) -> tuple[Packing, tuple[torch.Tensor, ...]] | None:
    tensor, input_dim = weight.tensor.detach(), _input_dim(weight.places[0]) or 0
    view = tensor.T if input_dim == 0 else tensor.unsqueeze(2) if tensor.dim() == 3 else tensor
    with torch.inference_mode(False):
        packed = packing.pack(view)
    if packed is None or sum(each.nbytes for each in packed.tensors) >= tensor.nbytes:
        return None
    mask, pattern, kept_zeros = state.mask_of(weight), None, None
    if mask is not None:
        pattern, kept_zeros = mask.pattern, (mask.kept & (tensor == 0)).flatten().nonzero()[:, 0]
    return Packing(
        packed.shape, tuple(tensor.shape), input_dim, pattern, kept_zeros
    ), packed.tensors
