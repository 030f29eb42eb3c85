"""`asp.pack` and `asp.unpack`, which convert between dense and packed weights."""

from __future__ import annotations

import torch
from torch import nn

from asp.inference import foreign_saves
from asp.inference.packed_layers import PackedLayer, make_plain, packed_weights
from asp.inference.packed_stacks import PackedStack, unpack_stack
from asp.inference.packer import Packer
from asp.layers import fused_path
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.state import model_state
from asp.state.transaction import Transaction
from asp.state.weights import Model, Weight, unwrap, unwrap_unsharded


def pack(model: Model) -> Model:
    """Replace the sparse weights with packed ones, in place, to save memory in inference.

    The packed layers always run on the sparse kernels, compiled or not. `summary` gives the reason
    for each sparse weight that is not packed. Returns `model`.

    >>> import asp
    >>> layer = nn.Linear(64, 16)
    >>> _ = asp.prune_model(layer)
    >>> pack(layer)
    PackedLinear(in_features=64, out_features=16, bias=True)
    """
    root = unwrap_unsharded(model, "packed")
    packer, candidates = Packer(root), find_candidates(root, trace=False)
    excluded = excluded_parameters()
    for candidate in candidates:
        if candidate.unprunable is None:
            weight = candidate.weight
            packer.plan_if_sparse(weight, candidate.input_dim, excluded.get(id(weight.tensor)))
    if (message := packer.nothing_packed_message()) is not None:
        raise ValueError(message)
    with Transaction(root):
        packer.apply()
    return model


def unpack(model: Model) -> Model:
    """Undo `pack` or `quantize`: the layers get their classes, float weights and masks back.

    Values that `quantize` rounded stay rounded. Returns `model`.
    """
    with Transaction(root := unwrap(model)):
        _unpack(root)
    return model


def _unpack(root: nn.Module) -> None:
    for packed in packed_weights(root):
        layers = [slot.module for slot in packed.slots if isinstance(slot.module, PackedLayer)]
        with torch.inference_mode(False):
            parameter = nn.Parameter(layers[0].dense_weight(), packed.tensor.requires_grad)
            mask = layers[0].mask(layers[0].slot(packed.slots[0].module_name).name)
        if isinstance(layers[0], PackedStack):
            slots = [unpack_stack(root, slot, parameter) for slot in packed.slots]
        else:
            slots = [slot._replace(attribute="weight") for slot in packed.slots]
            for layer in set(layers):
                make_plain(layer, parameter)
        model_state.set_mask(Weight(parameter, slots), mask)
        model_state.record_replaced(packed.tensor, by="asp.unpack")
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            fused_path.enable_fast_path(module)
        foreign_saves.remove_guard(module)
