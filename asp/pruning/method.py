"""What a pruning method is. Each file in methods/ registers one, under the file's name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from asp.layers.candidates import Candidate
from asp.masks.pattern import Pattern
from asp.pruning import methods
from asp.state.mask import Mask

_DENSEST_PRUNED = 0.99  # a few zeros are chance
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True, kw_only=True)
class _Traits:
    name: str
    ranks_weights: bool = True  # so that permuting helps it
    takes_distribution: bool = True
    differs_by_rank: bool = False  # so that replicas take the first one's result


@dataclass(frozen=True)
class Chooser(_Traits):
    """Gives a weight its mask without data, and changes nothing."""

    # Takes the seed too. It returns None for a layer that it leaves dense, having set the reason.
    choose: Callable[[Candidate, Pattern, int], Mask | None]


@dataclass(frozen=True)
class Solver(_Traits):
    """Gives a matrix its new values and its mask, from the second moments of its inputs."""

    solve: Callable[..., tuple[Tensor, Tensor]]  # (weight, moments, pattern, damping)
    changes_weights: bool = True  # or else it only needs the moments' diagonal
    # It gets the weight that best gives the dense model's outputs, and then two more arguments:
    # the entries that it may use, or None for all; and the Fisher factor's diagonal blocks.
    fits_dense_model: bool = False


Method = Chooser | Solver
_registered: dict[str, Method] = {}


def entries_in_use(matrix: Tensor) -> Tensor | None:
    """Of a weight that was pruned before, whose zeros must stay. None for a dense one."""
    in_use = matrix != 0
    return in_use if in_use.count_nonzero() <= _DENSEST_PRUNED * matrix.numel() else None


def register(kind: type[Method], **traits: bool) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        own = {"differs_by_rank": kind is Solver, **traits}  # each rank may have its own data
        _registered[function.__name__] = kind(function, name=function.__name__, **own)  # type: ignore[arg-type]
        return function

    return add


@functools.cache
def all_methods() -> dict[str, Method]:
    for name in methods.names():
        importlib.import_module(f"{methods.__name__}.{name}")
    return _registered


def parse_method(method: str | None, is_calibrated: bool) -> Method:
    name = ("admm" if is_calibrated else "magnitude") if method is None else method
    if not isinstance(name, str) or name not in all_methods():
        choices = ", ".join(map(repr, sorted(all_methods())))
        raise ValueError(f"unknown method {method!r}. Choose one of {choices}.")
    found = all_methods()[name]
    if isinstance(found, Solver) and not is_calibrated:
        raise ValueError(f"method={name!r} needs calibration=, some batches of the model's inputs.")
    if isinstance(found, Chooser) and is_calibrated:
        raise ValueError(f"method={name!r} reads no calibration. Leave one of them out.")
    return found
