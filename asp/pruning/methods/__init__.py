"""One file for each pruning method, named as users name it."""

import pkgutil


def names() -> list[str]:
    """Without importing them, and so torch, for the command's help."""
    return [module.name for module in pkgutil.iter_modules(__path__)]
