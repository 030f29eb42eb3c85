"""Arguments that other libraries take, and what to do in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def instead_of(
    **remedies: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Add a remedy to the `TypeError` for each of these keywords, which the function lacks."""

    def wrap(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            for name in remedies.keys() & kwargs.keys():
                owner = function.__qualname__.removesuffix(".__init__")
                raise TypeError(f"{owner} takes no {name}=. {remedies[name]}")
            return function(*args, **kwargs)

        return checked

    return wrap


USE_ALGO = 'Pass algo="mask_1d", "mask_2d_greedy" or "mask_2d_best". n counts the weights kept.'
