"""Packages that only some work needs."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, purpose: str, extra: str | None = None) -> Any:
    """The module, or an error that says what to install: asp's `extra`, or else what is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        package = f"'asp-sparsity[{extra}]'" if extra else missing.replace("_", "-")
        raise ModuleNotFoundError(
            f"{purpose} needs {missing}: pip install {package}", name=missing
        ) from error
