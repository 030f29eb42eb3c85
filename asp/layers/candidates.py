"""Find the weights that could be pruned, by registry and by graph."""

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
from asp.layers.registry import MaskFn, Support, support_for
from asp.state import model_state
from asp.state.packed import Packed
from asp.state.weights import Place, Weight, named_modules, weights_of


@dataclass
class Candidate:
    weight: Weight
    input_dim: int
    found_by: str
    mask_fn: MaskFn | None = None
    is_looked_up: bool = False  # the graph also uses it as an embedding table
    unprunable: str | None = None  # why a weight that is no parameter cannot be pruned
    skipped: str | None = None
    fallback: str | None = None  # why a calibrated method gave way to magnitude
    choice: str | None = None  # why `max_divergence` gave it its pattern


def find_candidates(
    model: nn.Module, example_inputs: ExampleInputs | None = None, *, trace: bool = True
) -> list[Candidate]:
    """In the model's order. Weights that an earlier call found stay candidates."""
    load_from_configs(model)
    uses: dict[int, list[int | None]] = {}
    # Tracing a lazy module would initialise it.
    if trace and not any(map(nn.parameter.is_lazy, model.parameters())):
        for node, parameter in parameter_nodes(model, example_inputs).items():
            if parameter.dim() >= 2:
                uses.setdefault(id(parameter), []).extend(weight_uses(node, parameter))

    candidates = list(_computed_weights(model))
    for weight in weights_of(model):
        own_uses = uses.get(id(weight.tensor), [])
        candidate = _candidate(weight, [dim for dim in own_uses if dim is not None])
        if candidate is not None:
            candidate.is_looked_up = None in own_uses
            candidates.append(candidate)
    order = {name: index for index, (name, _) in enumerate(named_modules(model))}
    return sorted(candidates, key=lambda candidate: order[candidate.weight.places[0].module_name])


def _candidate(weight: Weight, traced_dims: list[int]) -> Candidate | None:
    for place in weight.places:
        support = support_for(place.module)
        if support is not None and place.attribute in support.weights:
            input_dim = _registered_dim(place, weight.tensor, support)
            return Candidate(weight, input_dim, "registry", support.mask_fn)
    if traced_dims:
        return Candidate(weight, traced_dims[0], "graph")
    if (finding := model_state.finding_of(weight)) is not None:
        return Candidate(weight, finding.input_dim, finding.found_by)
    if (mask := model_state.mask_of(weight)) is not None:
        return Candidate(weight, mask.input_dim, "mask")
    return None


def _registered_dim(place: Place, tensor: Tensor, support: Support) -> int:
    dim = support.weights[place.attribute]
    if nn.parameter.is_lazy(tensor):
        return dim
    if tensor.dim() < 2 or not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(
            f"{place.name!r} has shape {list(tensor.shape)}, so it is no matrix with input "
            f"dimension {dim}. Correct `weights` in asp.add_supported_layer."
        )
    return dim % tensor.dim()


def _computed_weights(model: nn.Module) -> Iterator[Candidate]:
    """Registered weights that are not parameters, so that zeros written to them would not last."""
    first_names = {module: name for name, module in reversed(list(named_modules(model)))}
    for module, module_name in first_names.items():
        support = support_for(module)
        if isinstance(module, Packed) and not isinstance(module, nn.Embedding):  # its head tells
            weight = Weight(module.weight, [module.place(module_name)])
            yield Candidate(weight, module.input_dim, "registry", unprunable="it is packed")
        if support is None or isinstance(module, Packed):
            continue
        for attribute in support.weights:
            if attribute in parameters_in(module):
                continue
            place = Place(module, module_name, attribute)
            if nn.utils.parametrize.is_parametrized(module, attribute):
                with torch.no_grad():  # on a stand-in: spectral_norm updates buffers as it runs
                    tensor = getattr(shallow_clone(module), attribute)
                reason = "computed by a parametrization; remove it to prune this layer"
            else:
                tensor = getattr(module, attribute, None)
                reason = "not a parameter: a buffer, or computed by a hook or parametrization"
            if not isinstance(tensor, Tensor):
                raise ValueError(
                    f"{type(module).__name__} is registered with the weight {attribute!r}, but "
                    f"{place.name!r} is no tensor. Correct `weights` in asp.add_supported_layer."
                )
            input_dim = _registered_dim(place, tensor, support)
            yield Candidate(Weight(tensor, [place]), input_dim, "registry", unprunable=reason)
