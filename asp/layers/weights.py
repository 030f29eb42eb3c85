"""A model's weights by name, with every place that holds each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn


class Place(NamedTuple):
    """One attribute that holds a weight. A shared weight has several."""

    module: nn.Module
    module_name: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}" if self.module_name else self.attribute


@dataclass(eq=False)
class Weight:
    tensor: Tensor
    places: list[Place] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name that `named_parameters()` gives it."""
        return self.places[0].name


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module inside torch's wrappers, so that names mean the same with and without."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}.")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def weights_of(model: nn.Module) -> list[Weight]:
    """Every parameter once, in the model's order."""
    weights: dict[int, Weight] = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module._parameters.items():
            if parameter is not None:
                weight = weights.setdefault(id(parameter), Weight(parameter))
                weight.places.append(Place(module, module_name, attribute))
    return list(weights.values())
