"""Matches the user's choice of layers against a model, for exclusions and for `layers=`.

The choice consists of "entries". An entry is a module or parameter name, a glob or a module type.

Exclusions are the layers passed to `asp.set_excluded_layers`. `layers=` is the argument with which
`asp.prune_model` and similar calls are limited to some layers. A `Weight` is a parameter together
with its `slots`, the module attributes that hold it. A tied weight has several names.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from asp._text import did_you_mean
from asp.layers.registry import is_module_type
from asp.state.weights import Weight, named_modules, weights_of

Entry = str | type[nn.Module]
Entries = Entry | Iterable[Entry]


class Selector:
    """Matches entries against one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model_name = type(model).__name__
        # These names leave out wrappers, such as the "module." of DistributedDataParallel.
        self._modules = dict(named_modules(model))
        parameter_names = (slot.name for weight in weights_of(model) for slot in weight.slots)
        self._names = [*self._modules, *parameter_names]

    def parse(self, entries: Entries, role: str) -> list[Entry]:
        """Return the entries as a list. Raises if one is malformed or matches nothing.

        `role` is what error messages call an entry, such as "excluded layer".
        """
        single = isinstance(entries, (str, type)) or not isinstance(entries, Iterable)
        parsed: list[Entry] = [entries] if single else list(entries)  # type: ignore[list-item, arg-type]
        for entry in parsed:
            if not (entry and isinstance(entry, str)) and not is_module_type(entry):
                shown = f"a {type(entry).__name__} object" if entry else repr(entry)
                raise TypeError(f"{role} must be a name, a glob or a module type, got {shown}.")
            if not any(self._matches(entry, name) for name in self._names):
                raise ValueError(
                    f"{role} {describe(entry)} matches nothing in {self._model_name}. "
                    + self._suggest(entry)
                )
        return parsed

    def select(self, layers: Entries, weights: Sequence[Weight], expected: str) -> set[Weight]:
        """Return those of `weights` that `layers` covers.

        If an entry covers none of them, the error says that the layer "holds no {expected}".
        """
        selected: set[Weight] = set()
        for entry in self.parse(layers, "selected layer"):
            if not (covered := [weight for weight in weights if self.covers(entry, weight)]):
                raise ValueError(f"selected layer {describe(entry)} holds no {expected}.")
            selected.update(covered)
        return selected

    def covers(self, entry: Entry, weight: Weight) -> bool:
        """Return whether `entry` matches a name of the weight, or a module that contains it."""
        return any(self._matches(entry, name) for name in enclosing_names(weight))

    def _matches(self, entry: Entry, name: str) -> bool:
        if isinstance(entry, str):
            return name == entry or fnmatchcase(name, entry)
        return isinstance(self._modules.get(name), entry)

    def _suggest(self, entry: Entry) -> str:
        """Return a hint for the error about an entry that matches nothing."""
        if not isinstance(entry, str):
            types = sorted({type(module).__name__ for module in self._modules.values()})
            return f"Its module types are: {', '.join(types)}."
        names = [name for name in self._names if name]
        if any(name.endswith(f".{entry}") for name in names):
            return f"Did you mean {'*.' + entry!r}?"
        advice = "Use a name from model.named_modules() or model.named_parameters()."
        return did_you_mean(entry, names, cutoff=0.5).lstrip() or advice


def enclosing_names(weight: Weight) -> Iterator[str]:
    """Yield the weight's names, and the names of all the modules that contain it."""
    for slot in weight.slots:
        parts = slot.name.split(".")
        yield from (".".join(parts[:end]) for end in range(len(parts) + 1))


def describe(entry: Entry) -> str:
    """Return the entry as messages show it."""
    return repr(entry) if isinstance(entry, str) else entry.__name__
