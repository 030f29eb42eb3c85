"""The pruning methods. Each has one file, whose name is what users pass as `method=`."""

import pkgutil


def names() -> list[str]:
    """List the methods without importing them, so that the command's help does not load torch."""
    return [module.name for module in pkgutil.iter_modules(__path__)]
