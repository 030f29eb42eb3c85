"""`asp.pack` and `asp.unpack`, which convert between dense and packed weights.

A *packed* weight is stored in the compact form that asp's sparse kernels read, with no dense copy.
A *mask* records which entries of a weight were pruned. A *slot* is a module attribute that holds a
weight, and a tied weight has several. A *stack* is one parameter with the weights of all experts of
a mixture-of-experts layer.
"""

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
    # This strips wrappers such as DDP and torch.compile, and raises if FSDP shards the model.
    root = unwrap_unsharded(model, "packed")
    # The candidates are the weights of the layer types that asp can prune. `trace=False` skips
    # searching the model's graph for more. The packer first collects the weights to convert, and
    # changes the model only in `apply`.
    packer, candidates = Packer(root), find_candidates(root, trace=False)
    excluded = excluded_parameters()  # {id(parameter): reason} for layers that the user excluded.
    for candidate in candidates:
        if candidate.unprunable is None:  # If set, it says why the weight cannot be pruned.
            weight = candidate.weight
            packer.plan_if_sparse(weight, candidate.input_dim, excluded.get(id(weight.tensor)))
    # The message is None if any weight is about to be packed, or is packed already.
    if (message := packer.nothing_packed_message()) is not None:
        raise ValueError(message)
    with Transaction(root):  # This restores the model if the block raises.
        packer.apply()
    return model


def unpack(model: Model) -> Model:
    """Undo `pack` or `quantize`: the layers get their classes, float weights and masks back.

    Values that `quantize` rounded stay rounded. Returns `model`.
    """
    with Transaction(root := unwrap(model)):
        unpack_weights(root, packed_weights(root))
    return model


def unpack_weights(root: nn.Module, weights: list[Weight]) -> None:
    """Unpack these weights. If the model has other packed ones, a `Packer.apply` must follow."""
    for packed in weights:
        layers = [slot.module for slot in packed.slots if isinstance(slot.module, PackedLayer)]
        with torch.inference_mode(False):
            parameter = nn.Parameter(layers[0].dense_weight(), packed.tensor.requires_grad)
            # The argument is the weight's name from before it was packed, which labels the mask.
            mask = layers[0].mask(layers[0].slot(packed.slots[0].module_name).name)
        if isinstance(layers[0], PackedStack):
            slots = [unpack_stack(root, slot, parameter) for slot in packed.slots]
        else:
            slots = [slot._replace(attribute="weight") for slot in packed.slots]
            # Give each layer its original class back, with `parameter` as its weight.
            for layer in set(layers):
                make_plain(layer, parameter)
        model_state.set_mask(Weight(parameter, slots), mask)
        # Make any optimizer that still holds the packed parameter raise, as its steps would be
        # lost.
        model_state.record_replaced(packed.tensor, by="asp.unpack")
    # Packing turned off torch's fused encoder path, which needs dense weights. It also added a
    # guard that makes `save_pretrained` raise instead of saving packed tensors. Undo both.
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            fused_path.enable_fast_path(module)
        foreign_saves.remove_guard(module)
