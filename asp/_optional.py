"""Imports optional dependencies, with an error that says how to install them."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import and return `module`, or raise an error that gives the pip command to install it.

    Args:
        module: The module's dotted name.
        purpose: What needs the module, as the subject of the message, such as "reading images".
        extra: asp's extra that includes the module. Without it, the message names the package.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        package = f"'asp-sparsity[{extra}]'" if extra else missing.replace("_", "-")
        raise ModuleNotFoundError(
            f"{purpose} needs {missing}: pip install {package}", name=missing
        ) from error
