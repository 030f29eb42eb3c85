"""The table of pruning methods, which `prune_model(method=...)` looks up by name.

Each file in methods/ registers one method, whose function has the same name as the file. A method
is a `Chooser` if it needs no data, and a `Solver` if it reads calibration data.
"""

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

# If more of a weight's entries than this are nonzero, its few zeros are taken to be accidental.
_MAX_PRUNED_DENSITY = 0.99
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True, kw_only=True)
class _Traits:
    """What `prune_model` needs to know about any method."""

    name: str
    # Whether it keeps the most important weights. If so, it can help to reorder the input channels
    # first, so that fewer important weights compete within one n:m group.
    ranks_weights: bool = True
    takes_distribution: bool = True  # Whether it can be told how sparse to make each layer.
    differs_by_rank: bool = False  # Whether data-parallel replicas may get different results.


@dataclass(frozen=True)
class Chooser(_Traits):
    """A method that chooses a mask without data, and changes no kept weight."""

    # (candidate, pattern, seed) -> mask, where the candidate describes the weight to prune. To
    # leave the weight dense, the function sets `candidate.skipped` to the reason and returns None.
    choose: Callable[[Candidate, Pattern, int], Mask | None]


@dataclass(frozen=True)
class Solver(_Traits):
    """A method that computes a matrix's mask and new values from the Hessian of its inputs."""

    # (weight, hessian, pattern, damping) -> (values, mask). `hessian` is XᵀX for the layer's inputs
    # X, and `damping` is the fraction of its diagonal to add to it before inverting it.
    solve: Callable[..., tuple[Tensor, Tensor]]
    # Whether it updates the kept values. If False, `solve` gets only the Hessian's diagonal.
    changes_weights: bool = True
    # Whether it aims at the dense model's outputs. If so, `weight` is first adjusted to compensate
    # for the errors of earlier pruned layers, and `solve` gets two more arguments: a mask of the
    # entries that may be nonzero (None for all), and the diagonal blocks of a matrix that says how
    # much each of the layer's outputs matters (the output-side factor of the Fisher matrix).
    fits_dense_model: bool = False


Method = Chooser | Solver
_registered: dict[str, Method] = {}


def nonzeros_if_pruned(matrix: Tensor) -> Tensor | None:
    """Return the nonzero mask of a weight that is at least 1% zeros, and otherwise None.

    Such a weight counts as already pruned, and solvers use the mask to keep its zeros at zero.
    """
    nonzeros = matrix != 0
    return nonzeros if nonzeros.count_nonzero() <= _MAX_PRUNED_DENSITY * matrix.numel() else None


def register(kind: type[Method], **traits: bool) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as a `Chooser` or `Solver`.

    The method gets the function's name. `traits` sets the boolean fields of `kind`.
    """

    def add(function: Function) -> Function:
        fields = {"differs_by_rank": kind is Solver, **traits}  # Each rank may have its own data.
        _registered[function.__name__] = kind(function, name=function.__name__, **fields)  # type: ignore[arg-type]
        return function

    return add


@functools.cache
def all_methods() -> dict[str, Method]:
    """Import every file in methods/, and return the registered methods by name."""
    for name in methods.names():
        importlib.import_module(f"{methods.__name__}.{name}")
    return _registered


def parse_method(method: str | None, is_calibrated: bool) -> Method:
    """Return the named or default method.

    Raise if it needs calibration data and there is none, or if it would ignore the given data.
    """
    name = ("admm" if is_calibrated else "magnitude") if method is None else method
    if not isinstance(name, str) or name not in all_methods():
        choices = ", ".join(map(repr, sorted(all_methods())))
        raise ValueError(f"unknown method {method!r}. Choose one of {choices}.")
    found = all_methods()[name]
    if isinstance(found, Solver) and not is_calibrated:
        raise ValueError(f"method={name!r} needs calibration=, some batches of the model's inputs.")
    if isinstance(found, Chooser) and is_calibrated:
        raise ValueError(f"method={name!r} reads no calibration data. Omit one of the two.")
    return found
