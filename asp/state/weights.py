"""Lists a model's modules and weights under names that do not depend on wrappers.

`torch.compile`, `checkpoint_wrapper` and (Distributed)DataParallel each add a level to the names of
the modules inside them. The functions here leave those levels out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from asp._compat.modules import WRAPPED, children_in, parameters_in
from asp.distributed import fsdp

Model = TypeVar("Model", bound=nn.Module)  # For functions that return the model they are given.


class WeightSlot(NamedTuple):
    """A module attribute that holds a weight. A tied weight has several slots."""

    module: nn.Module
    module_name: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}" if self.module_name else self.attribute


@dataclass(eq=False)
class Weight:
    """A parameter, and every module attribute that holds it."""

    tensor: Tensor
    slots: list[WeightSlot] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Return the name that `named_parameters()` gives the weight in an unwrapped model."""
        return self.slots[0].name


def unwrap(model: nn.Module) -> nn.Module:
    """Return the user's module inside torch's wrappers.

    Under FSDP this also reshards the model, so that it holds the parameters that are trained and
    not temporary gathered copies.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}.")
    fsdp.reshard(model)
    return _strip_wrappers(model)


def unwrap_unsharded(model: nn.Module, action: str) -> nn.Module:
    """Return `unwrap(model)`, or raise if FSDP shards it.

    `action` is a word for the error message, such as "packed", that says what was refused.
    """
    model = unwrap(model)
    fsdp.refuse_sharded(model, action)
    return model


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every module once for each of its names, skipping wrappers."""
    model = _strip_wrappers(model)
    yield name, model
    for attribute, child in children_in(model).items():
        if child is not None:
            yield from named_modules(child, f"{name}.{attribute}" if name else attribute)


def unwrapped_key(key: str) -> str:
    """Return a `state_dict` key without the levels that wrappers such as `torch.compile` add."""
    return ".".join(part for part in key.split(".") if part not in WRAPPED)


def unwrapped_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the model's `state_dict`, with live parameters and with `unwrapped_key` as keys."""
    return {unwrapped_key(key): value for key, value in model.state_dict(keep_vars=True).items()}


def _strip_wrappers(module: nn.Module) -> nn.Module:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _strip_wrappers(module.module)
    # `WRAPPED` has the names of the child in which `torch.compile` and `checkpoint_wrapper` keep
    # the module that they wrap.
    inner = next((children_in(module)[key] for key in WRAPPED if key in children_in(module)), None)
    return module if inner is None else _strip_wrappers(inner)


def weights_of(model: nn.Module) -> list[Weight]:
    """Return every parameter of the model once, in the order of `named_parameters()`."""
    weights: dict[int, Weight] = {}
    for module_name, module in named_modules(model):
        for attribute, parameter in parameters_in(module).items():
            if parameter is not None:
                weight = weights.setdefault(id(parameter), Weight(parameter))
                weight.slots.append(WeightSlot(module, module_name, attribute))
    return list(weights.values())


class substituted_weights:
    """A context in which the model uses the given tensors instead of some of its weights.

    Unlike `functional_call`, it can span a backward pass. Use it inside asp's `Transaction`
    context, which undoes changes to a model on any exception, and so restores the weights if Ctrl-C
    interrupts the swap itself.

    This is a class and not a `contextlib` generator. An interrupt could leave a generator
    suspended, and it would then swap the weights back much later, when it is garbage-collected.
    """

    def __init__(self, swaps: Sequence[tuple[Weight, Tensor]]) -> None:
        self._swaps = swaps

    def __enter__(self) -> None:
        _put(self._swaps)

    def __exit__(self, *details: object) -> None:
        _put([(weight, weight.tensor) for weight, _ in self._swaps])


def _put(swaps: Sequence[tuple[Weight, Tensor]]) -> None:
    """Store each tensor in every module attribute that holds its weight."""
    for weight, values in swaps:
        for slot in weight.slots:
            parameters_in(slot.module)[slot.attribute] = values
