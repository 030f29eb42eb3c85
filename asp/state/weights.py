"""A model's weights by name, with every place that holds each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from asp._compat.modules import WRAPPED, children_in, parameters_in
from asp.distributed import fsdp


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
        """The name that `named_parameters()` gives it where nothing is wrapped."""
        return self.places[0].name


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module inside torch's wrappers, holding its own parameters and not FSDP's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}.")
    fsdp.reshard(model)
    return _inside(model)


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, which mean the same with and without wrappers."""
    model = _inside(model)
    yield name, model
    for own, child in children_in(model).items():
        if child is not None:
            yield from named_modules(child, f"{name}.{own}" if name else own)


def plain_key(key: str) -> str:
    """A `state_dict` key without the marks of `torch.compile`."""
    return ".".join(part for part in key.split(".") if part not in WRAPPED)


def plain_state(model: nn.Module) -> dict[str, Any]:
    return {plain_key(key): each for key, each in model.state_dict(keep_vars=True).items()}


def _inside(module: nn.Module) -> nn.Module:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _inside(module.module)
    inner = next((children_in(module)[key] for key in WRAPPED if key in children_in(module)), None)
    return module if inner is None else _inside(inner)


def weights_of(model: nn.Module) -> list[Weight]:
    """Every parameter once, in the model's order."""
    weights: dict[int, Weight] = {}
    for module_name, module in named_modules(model):
        for attribute, parameter in parameters_in(module).items():
            if parameter is not None:
                weight = weights.setdefault(id(parameter), Weight(parameter))
                weight.places.append(Place(module, module_name, attribute))
    return list(weights.values())


class holding:
    """Other values in the weights' places. Unlike `functional_call`, it can span `backward`.

    Use it inside a `Transaction`, which restores the weights if the swap is interrupted.
    It is not a generator, because an interrupted one would swap them back much later.
    """

    def __init__(self, swaps: Sequence[tuple[Weight, Tensor]]) -> None:
        self._swaps = swaps

    def __enter__(self) -> None:
        _put(self._swaps)

    def __exit__(self, *details: object) -> None:
        _put([(weight, weight.tensor) for weight, _ in self._swaps])


def _put(swaps: Sequence[tuple[Weight, Tensor]]) -> None:
    for weight, values in swaps:
        for place in weight.places:
            parameters_in(place.module)[place.attribute] = values
