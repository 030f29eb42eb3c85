"""Layers that the user keeps dense."""

from __future__ import annotations

from torch import nn

from asp.model import state
from asp.model.selection import Entries, Selector, describe
from asp.model.weights import unwrap, weights_of


def set_excluded_layers(model: nn.Module, names: Entries) -> None:
    """Keep layers of `model` out of later pruning, and off the sparse kernels. Calls add up.

    Args:
        model: The model that the names belong to.
        names: Module or parameter names, globs, or module types. A module covers everything
            below it. An entry that matches nothing raises, and then none is added.
    """
    model = unwrap(model)
    entries = Selector(model).parse(names, "excluded layer")
    state.helper_of(model).exclusions.extend(entries)
    state.note_change()


def reset_excluded_layers(model: nn.Module) -> None:
    """Forget the exclusions set on `model` and on its submodules."""
    for module in unwrap(model).modules():
        helper = state.existing_helper(module)
        if helper is not None:
            helper.exclusions.clear()
            if not helper.masks and not helper.findings:
                state.drop_helper(module)
    state.note_change()


def excluded_parameters() -> dict[int, str]:
    """The reason for each excluded parameter in the process, by `id`.

    Going by parameter lets an exclusion hold when a part or a wrapper of its model is pruned.
    """
    reasons = {}
    for module, helper in state.live_helpers():
        if helper.exclusions:
            selector = Selector(module)
            for weight in weights_of(module):
                for entry in helper.exclusions:
                    if selector.covers(entry, weight):
                        reasons[id(weight.tensor)] = f"excluded by {describe(entry)}"
    return reasons
