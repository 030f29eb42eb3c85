"""`decorate`."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from torch.optim import Optimizer

from asp.optim.keeper import MaskKeeper
from asp.optim.saved_masks import SavedMasks
from asp.optim.stepping import Stepper

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
_ATTRIBUTE = "_asp_keeper"


def decorate(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Make `optimizer` keep its parameters' masks, and return the same object.

    It may be called before or after `prune_model`, and more than once. The masks then travel in
    `optimizer.state_dict()`.

    >>> import asp, torch
    >>> layer = torch.nn.Linear(8, 4)
    >>> optimizer = asp.decorate(torch.optim.AdamW(layer.parameters()))
    >>> _ = asp.prune_model(layer)
    >>> layer(torch.ones(8)).sum().backward()
    >>> optimizer.step()
    >>> asp.check_sparsity(layer.weight)
    True
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}. "
            "asp.decorate takes the optimizer, and asp.prune_model the model."
        )
    inner = vars(optimizer).get("optimizer")
    if isinstance(inner, Optimizer) and not hasattr(optimizer, "_optimizer_step_post_hooks"):
        decorate(inner)  # a wrapper such as Accelerate's, which passes everything on
    elif _ATTRIBUTE not in vars(optimizer):
        keeper = MaskKeeper()
        SavedMasks(optimizer, keeper)
        Stepper(optimizer, keeper)
        vars(optimizer)[_ATTRIBUTE] = keeper
        # torch drops hooks from a copied or pickled optimizer, which would then train dense.
        vars(optimizer)["__reduce_ex__"] = functools.partial(_reduce, optimizer)
    return optimizer


def _reduce(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    return _rebuild, (type(optimizer), optimizer.__getstate__())


def _rebuild(cls: type[Optimizer], state: dict[str, Any]) -> Optimizer:
    """Pickled optimizers name this function, so it must stay here."""
    optimizer = cls.__new__(cls)
    optimizer.__setstate__(state)
    return decorate(optimizer)
