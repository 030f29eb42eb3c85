"""The syntax of exclusions and of `layers=`: names, globs and module types."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from asp.layers.registry import is_module_type
from asp.state.weights import Weight, named_modules, weights_of

Entry = str | type[nn.Module]
Entries = Entry | Iterable[Entry]


class Selector:
    """Matches entries against one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model_name = type(model).__name__
        self._modules = dict(named_modules(model))
        self._parameter_names = [p.name for weight in weights_of(model) for p in weight.places]

    def parse(self, entries: Entries, role: str) -> list[Entry]:
        """The entries as a list. Raises for one that matches nothing."""
        single = isinstance(entries, (str, type)) or not isinstance(entries, Iterable)
        parsed: list[Entry] = [entries] if single else list(entries)  # type: ignore[list-item, arg-type]
        for entry in parsed:
            if not (entry and isinstance(entry, str)) and not is_module_type(entry):
                shown = f"a {type(entry).__name__} object" if entry else repr(entry)
                raise TypeError(f"{role} must be a name, a glob or a module type, got {shown}.")
            if not any(self._is(entry, name) for name in [*self._modules, *self._parameter_names]):
                raise ValueError(
                    f"{role} {describe(entry)} matches nothing in {self._model_name}. "
                    + self._suggest(entry)
                )
        return parsed

    def select(self, layers: Entries, weights: Sequence[Weight], wanted: str) -> set[Weight]:
        """Those of `weights` that `layers=` names. `wanted` ends the error for an idle entry."""
        selected: set[Weight] = set()
        for entry in self.parse(layers, "selected layer"):
            if not (covered := [each for each in weights if self.covers(entry, each)]):
                raise ValueError(f"selected layer {describe(entry)} holds no {wanted}.")
            selected.update(covered)
        return selected

    def covers(self, entry: Entry, weight: Weight) -> bool:
        """Whether `entry` is the weight, or a module above it, in any of its places."""
        return any(self._is(entry, name) for name in enclosing_names(weight))

    def _is(self, entry: Entry, name: str) -> bool:
        if isinstance(entry, str):
            return name == entry or fnmatchcase(name, entry)
        return isinstance(self._modules.get(name), entry)

    def _suggest(self, entry: Entry) -> str:
        if not isinstance(entry, str):
            types = sorted({type(module).__name__ for module in self._modules.values()})
            return f"Its module types are: {', '.join(types)}."
        names = [name for name in [*self._modules, *self._parameter_names] if name]
        if any(name.endswith(f".{entry}") for name in names):
            return f"Did you mean {'*.' + entry!r}?"
        nearest = difflib.get_close_matches(entry, names, n=3, cutoff=0.5)
        if nearest:
            return f"Did you mean {' or '.join(map(repr, nearest))}?"
        return "Use a name from model.named_modules() or model.named_parameters()."


def enclosing_names(weight: Weight) -> Iterator[str]:
    """The weight's names, and those of all the modules above it."""
    for place in weight.places:
        parts = place.name.split(".")
        yield from (".".join(parts[:end]) for end in range(len(parts) + 1))


def describe(entry: Entry) -> str:
    return repr(entry) if isinstance(entry, str) else entry.__name__
