"""The state that asp keeps on a model, and the weak index that finds it from a parameter.

It lives in a plain attribute of each module. Buffers would break `AveragedModel` and become
export constants, and `deepcopy` drops the attributes of a `Parameter`. No weak reference leads to a
masked parameter, as `torch.utils.swap_tensors` refuses those.
"""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.dynamo import is_building_graph
from asp._compat.modules import parameters_in
from asp._compat.peft_hooks import when_peft_is_used
from asp._compat.pickles import pinned
from asp.distributed import fsdp
from asp.state.holders import live_instances
from asp.state.mask import Mask
from asp.state.weights import Weight, weights_of

_ATTRIBUTE = "_asp"


@pinned
@dataclass(frozen=True)
class Finding:
    """What the search for layers concluded about one weight."""

    input_dim: int
    found_by: str
    skipped: str | None = None
    fallback: str | None = None
    choice: str | None = None  # pickles from before this field lack it


@pinned
class ASPHelper:
    """One module's state: its own weights' masks and findings, and the exclusions set on it.

    Pickled models name this class and its fields, so they must stay loadable.
    """

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module, "masks": {}, "findings": {}, "exclusions": []})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Weak, so that a deleted model is freed at once and not by the cycle collector.
        owner = state["module"]
        self.module: weakref.ref[nn.Module] = weakref.ref(nn.Module() if owner is None else owner)
        self.masks: dict[str, Mask] = state["masks"]
        self.findings: dict[str, Finding] = state["findings"]
        self.exclusions: list[str | type[nn.Module]] = state["exclusions"]
        # From a checkpoint: the exact name of a submodule or parameter, and why it is excluded.
        self.loaded_exclusions: dict[str, str] = state.get("loaded_exclusions", {})
        _helpers.add(self)
        _install_hooks()
        weakref.finalize(self, note_change)  # other parameters may take over the freed ids
        note_change()


_helpers: weakref.WeakSet[ASPHelper] = weakref.WeakSet()
# Masks that an optimizer restored for parameters that it found in no module.
_unplaced = WeakIdKeyDictionary()
_replaced = WeakIdKeyDictionary()
_handed_over: weakref.WeakSet[Mask] = weakref.WeakSet()  # a module outside the model may have them
_generation = 0


def _install_hooks() -> None:
    """The process-wide hooks that keep masks. docs/development.md lists them."""
    _watch_registrations()
    # By name, because these modules import this one, and unpickling a model imports only this one.
    importlib.import_module("asp.optim.undecorated").install_hook()
    when_peft_is_used(importlib.import_module("asp.state.adapter_guards").guard_peft)


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_Handover())


class _Handover:
    """Gives a parameter's mask to a module that takes it over, as a swapping tool's does."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[weakref.ref[nn.Module], str]] = {}  # by the parameter's id
        self._generation = -1

    def __call__(self, module: nn.Module, attribute: str, parameter: Tensor) -> None:
        if is_building_graph():  # a graph that holds a helper has no key in torch's compile cache
            return
        if self._generation != _generation:
            self._places = {
                id(parameters_in(holder).get(name)): (helper.module, name)
                for holder, helper in live_helpers()
                for name in helper.masks
            }
        if _mask_at(module, attribute) is None and (mask := self._mask_of(parameter)) is not None:
            helper_of(module).masks[attribute] = mask
            _handed_over.add(mask)
            note_change()
        if _mask_at(module, attribute) is not None:
            self._places[id(parameter)] = weakref.ref(module), attribute
        self._generation = _generation

    def _mask_of(self, parameter: Tensor) -> Mask | None:
        if id(parameter) not in self._places:
            return None
        reference, name = self._places[id(parameter)]
        if (holder := reference()) is None or parameters_in(holder).get(name) is not parameter:
            return None
        return _mask_at(holder, name)


def _mask_at(module: nn.Module, attribute: str) -> Mask | None:
    helper = existing_helper(module)
    return None if helper is None else helper.masks.get(attribute)


def generation() -> int:
    """Moves whenever a mask or an exclusion comes or goes, so that look-ups can be cached."""
    return _generation


def note_change() -> None:
    global _generation
    _generation += 1


def existing_helper(module: nn.Module) -> ASPHelper | None:
    helper: ASPHelper | None = vars(module).get(_ATTRIBUTE)
    if helper is not None and helper.module() is None:  # a shallow copy outlived its original
        helper.module = weakref.ref(module)
        note_change()
    return helper


def helper_of(module: nn.Module) -> ASPHelper:
    helper = existing_helper(module)
    if helper is None:
        helper = vars(module)[_ATTRIBUTE] = ASPHelper(module)
    return helper


def copy_helper(source: nn.Module, target: nn.Module) -> None:
    """For a module that takes over the parameters of `source`."""
    vars(target).pop(_ATTRIBUTE, None)
    if (helper := existing_helper(source)) is not None:
        own = helper_of(target)
        own.masks, own.findings = dict(helper.masks), dict(helper.findings)
        own.exclusions = list(helper.exclusions)
        own.loaded_exclusions = dict(helper.loaded_exclusions)


def drop_helper(module: nn.Module) -> None:
    helper = vars(module).pop(_ATTRIBUTE, None)
    if helper is not None:
        _helpers.discard(helper)
        note_change()


def live_helpers() -> Iterator[tuple[nn.Module, ASPHelper]]:
    for helper in list(_helpers):
        module = helper.module()
        if module is not None and vars(module).get(_ATTRIBUTE) is helper:
            yield module, helper


def mask_of(weight: Weight) -> Mask | None:
    if weight.tensor in _unplaced:
        set_mask(weight, _unplaced[weight.tensor])
    for place in weight.places:
        if (mask := _mask_at(place.module, place.attribute)) is not None:
            return mask
    return None


def set_mask(weight: Weight, mask: Mask | None) -> None:
    _unplaced.pop(weight.tensor, None)
    if (old := mask_of(weight)) is not None and old is not mask and old in _handed_over:
        forget_masks([weight.tensor])
    for place in weight.places:
        if mask is not None:
            helper_of(place.module).masks[place.attribute] = mask
        elif (helper := existing_helper(place.module)) is not None:
            helper.masks.pop(place.attribute, None)
    note_change()


def holders_of(
    parameters: Iterable[Tensor], model: nn.Module | None = None
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each module and attribute that holds one of the parameters, in `model` or else anywhere."""
    wanted, sharded = set(map(id, parameters)), fsdp.sharded_behind()
    for module in live_instances(nn.Module) if model is None else model.modules():
        for attribute, parameter in parameters_in(module).items():
            parameter = sharded.get(id(parameter), parameter)
            if id(parameter) in wanted:
                yield module, attribute, parameter


def place_masks(masks: list[tuple[Tensor, Mask]], model: nn.Module | None = None) -> None:
    """Give each mask to the modules that hold its parameter."""
    by_id, placed = {id(parameter): mask for parameter, mask in masks}, set()
    for module, attribute, parameter in holders_of((parameter for parameter, _ in masks), model):
        helper_of(module).masks[attribute] = by_id[id(parameter)]
        placed.add(id(parameter))
    for parameter, mask in masks:
        if id(parameter) not in placed:
            _unplaced[parameter] = mask
            weakref.finalize(mask, note_change)
    note_change()


def forget_masks(parameters: Iterable[Tensor]) -> None:
    """In every module, also one that was swapped out."""
    sharded, wanted = fsdp.sharded_behind(), {id(each): each for each in parameters}
    for module, helper in live_helpers():
        for attribute in list(helper.masks):
            held = parameters_in(module).get(attribute)
            if id(sharded.get(id(held), held)) in wanted:
                del helper.masks[attribute]
    for parameter in wanted.values():
        _unplaced.pop(parameter, None)
    note_change()


def index_restorer(parameters: list[Tensor]) -> Callable[[], None]:
    """What puts back all that is now known of these parameters."""
    known = [
        (index, each, index.get(each)) for index in (_unplaced, _replaced) for each in parameters
    ]

    def restore() -> None:
        for index, parameter, entry in known:
            index.pop(parameter, None)
            if entry is not None:
                index[parameter] = entry
        note_change()

    return restore


def masked_weights(model: nn.Module) -> list[tuple[Weight, Mask]]:
    return [(weight, mask) for weight in weights_of(model) if (mask := mask_of(weight)) is not None]


def masked_parameters() -> dict[int, tuple[Tensor, Mask]]:
    """Every masked parameter in the process, by `id`."""
    found = {id(parameter): (parameter, mask) for parameter, mask in _unplaced.items()}
    sharded = fsdp.sharded_behind()
    for module, helper in live_helpers():
        for attribute, mask in helper.masks.items():
            if (held := parameters_in(module).get(attribute)) is not None:
                parameter = sharded.get(id(held), held)
                found[id(parameter)] = (parameter, mask)
    return found


def note_replaced(parameter: Tensor, by: str) -> None:
    """It has left its model, though an optimizer may still hold it."""
    _replaced[parameter] = by
    note_change()


def replaced_by(parameter: Tensor) -> str | None:
    return _replaced.get(parameter)  # type: ignore[no-any-return]


def finding_of(weight: Weight) -> Finding | None:
    place = weight.places[0]
    helper = existing_helper(place.module)
    return None if helper is None else helper.findings.get(place.attribute)


def set_finding(weight: Weight, finding: Finding) -> None:
    for place in weight.places:
        helper_of(place.module).findings[place.attribute] = finding
