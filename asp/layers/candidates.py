"""Finds the candidates for pruning: the weights that a model uses in matmuls or convolutions.

A weight is a candidate if tracing the model shows such a use, or if its layer's type is in the
"registry". That is asp's table of known layer types, which `asp.add_supported_layer` extends, and
`spec_for` looks a module up in it.

A `Weight` is a parameter together with its `slots`, the module attributes that hold it. A "packed"
layer is one that `asp.pack` or `asp.quantize` has converted to a compressed format.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asp._compat.modules import parameters_in
from asp.graph.capture import ExampleInputs, parameter_nodes
from asp.graph.matmuls import weight_uses
from asp.graph.shallow_clone import shallow_clone
from asp.layers.exclusions import load_from_configs
from asp.layers.registry import MaskFn, spec_for
from asp.state import model_state
from asp.state.packed import PackedLayerBase
from asp.state.weights import Weight, WeightSlot, named_modules, weights_of


@dataclass
class Candidate:
    """A weight that might be pruned. Pruning sets `skipped`, `fallback` and `choice`."""

    weight: Weight
    input_dim: int  # The dimension of the weight that its matmul sums over.
    found_by: str  # "registry", "graph" (tracing), or "mask" (it already has a pruning mask).
    mask_fn: MaskFn | None = None  # The user's own mask function, from `add_supported_layer`.
    is_embedding_table: bool = False  # The model also uses it as an embedding table.
    # Why it can never be pruned: it is packed, or is not a parameter.
    unprunable: str | None = None
    skipped: str | None = None  # Why it stays dense in this pruning call, for whatever cause.
    # Why it was pruned by magnitude, although the user chose a method that uses calibration data.
    fallback: str | None = None
    # Why it got its pattern under `prune_model(max_divergence=...)`, which picks one for each layer
    # so that the model's outputs change by at most that much.
    choice: str | None = None


def find_candidates(
    model: nn.Module, example_inputs: ExampleInputs | None = None, *, trace: bool = True
) -> list[Candidate]:
    """Return the model's candidates, in the order of its modules.

    A weight that an earlier pruning found by tracing remains a candidate, even without `trace`.
    """
    # A transformers config may list layers to keep dense. Put those exclusions into effect first.
    load_from_configs(model)
    # For each traced parameter, the input dimension of every use. None is an embedding look-up.
    uses: dict[int, list[int | None]] = {}
    # Tracing a lazy module would initialise it.
    if trace and not any(map(nn.parameter.is_lazy, model.parameters())):
        for node, parameter in parameter_nodes(model, example_inputs).items():
            if parameter.dim() >= 2:
                uses.setdefault(id(parameter), []).extend(weight_uses(node, parameter))

    candidates = list(_unprunable_candidates(model))
    for weight in weights_of(model):
        dims = uses.get(id(weight.tensor), [])
        if candidate := _as_candidate(weight, [dim for dim in dims if dim is not None]):
            candidate.is_embedding_table = None in dims
            candidates.append(candidate)
    order = {name: index for index, (name, _) in enumerate(named_modules(model))}
    return sorted(candidates, key=lambda candidate: order[candidate.weight.slots[0].module_name])


def _as_candidate(weight: Weight, traced_dims: list[int]) -> Candidate | None:
    """Return the weight as a candidate, or None if nothing shows that a matmul uses it."""
    # A registry entry's `weights` maps each weight attribute's name to its input dimension.
    for slot in weight.slots:
        if (spec := spec_for(slot.module)) and slot.attribute in spec.weights:
            input_dim = _checked_dim(slot, weight.tensor, spec.weights[slot.attribute])
            return Candidate(weight, input_dim, "registry", spec.mask_fn)
    if traced_dims:
        return Candidate(weight, traced_dims[0], "graph")
    # A "finding" is what an earlier pruning call recorded about the weight.
    if (finding := model_state.finding_of(weight)) is not None:
        return Candidate(weight, finding.input_dim, finding.found_by)
    if (mask := model_state.mask_of(weight)) is not None:
        return Candidate(weight, mask.input_dim, "mask")
    return None


def _checked_dim(slot: WeightSlot, tensor: Tensor, dim: int) -> int:
    """Check a registered input dimension against the tensor, and make it non-negative."""
    if nn.parameter.is_lazy(tensor):
        return dim
    if tensor.dim() < 2 or not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(
            f"{slot.name!r} has shape {list(tensor.shape)}, so it is not a matrix with input "
            f"dimension {dim}. Correct `weights` in asp.add_supported_layer."
        )
    return dim % tensor.dim()


def _unprunable_candidates(model: nn.Module) -> Iterator[Candidate]:
    """Yield the weights of known layers that are not parameters, and so cannot keep zeros."""
    first_names = {module: name for name, module in reversed(list(named_modules(model)))}
    for module, module_name in first_names.items():
        if isinstance(module, PackedLayerBase):
            # A packed embedding shares its weight with the output head, which is listed instead.
            if not isinstance(module, nn.Embedding):
                weight = Weight(module.weight, [module.slot(module_name)])
                yield Candidate(weight, module.input_dim, "registry", unprunable="it is packed")
        elif (spec := spec_for(module)) is not None:
            for attribute, dim in spec.weights.items():
                if attribute not in parameters_in(module):
                    yield _computed_weight(WeightSlot(module, module_name, attribute), dim)


def _computed_weight(slot: WeightSlot, dim: int) -> Candidate:
    """Return an unprunable candidate for a weight that is a buffer, or is computed on each call."""
    module, _, attribute = slot
    if nn.utils.parametrize.is_parametrized(module, attribute):
        with torch.no_grad():  # Use a clone, because spectral_norm updates buffers when it runs.
            tensor = getattr(shallow_clone(module), attribute)
        reason = "computed by a parametrization; remove it to prune this layer"
    else:
        tensor = getattr(module, attribute, None)
        reason = "not a parameter: a buffer, or computed by a hook or parametrization"
    if not isinstance(tensor, Tensor):
        raise ValueError(
            f"{type(module).__name__} is registered with the weight {attribute!r}, but "
            f"{slot.name!r} is not a tensor. Correct `weights` in asp.add_supported_layer."
        )
    input_dim = _checked_dim(slot, tensor, dim)
    return Candidate(Weight(tensor, [slot]), input_dim, "registry", unprunable=reason)
