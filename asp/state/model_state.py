"""Stores masks on a model, and finds them again from a module or from a bare parameter.

asp keeps a module's state in one `ASPHelper` object, called the module's "helper". It holds the
masks of the module's weights, their "findings" (what pruning concluded about each weight), and
"exclusions" (the layers that the user wants to keep dense). A `Weight` is a parameter together with
its `slots`, the module attributes that hold it. A tied weight has several slots.

The helper is an entry in the module's `__dict__`. Masks cannot be buffers, which would break
torch's `AveragedModel` and become constants under `torch.export`. They cannot be attributes of the
`Parameter` either, because `deepcopy` drops those.

An optimizer knows only parameters, not modules. To let it find masks, all helpers are also listed
in a process-wide weak set. That set does not refer to the masked parameters themselves, because
`torch.utils.swap_tensors` rejects a parameter that has a weak reference.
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
from asp._compat.pickles import keep_pickle_path
from asp.distributed import fsdp
from asp.state.live_objects import live_instances
from asp.state.mask import Mask
from asp.state.weights import Weight, weights_of

_ATTRIBUTE = "_asp"


# `keep_pickle_path` makes pickles name a class by the module path that it was released under.
@keep_pickle_path
@dataclass(frozen=True)
class Finding:
    """What pruning concluded about one weight. `asp.summary` shows it.

    Pickled models name this class and its fields, so they must stay loadable.
    """

    input_dim: int  # The dimension of the weight that its matmul sums over.
    # How asp recognized the weight: by its layer's type ("registry"), by tracing the model
    # ("graph"), or because it already had a mask ("mask").
    found_by: str
    skipped: str | None = None  # Why the weight was left dense.
    # Why it was pruned by magnitude, although the user chose a method that uses calibration data.
    fallback: str | None = None
    # Why it got its pattern under `prune_model(max_divergence=...)`, which picks a pattern for each
    # layer within a limit on the change in the model's outputs. Old pickles lack this field.
    choice: str | None = None


@keep_pickle_path
class ASPHelper:
    """One module's state: the masks and findings of its own weights, and its exclusions.

    Pickled models name this class and its fields, so they must stay loadable.
    """

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module, "masks": {}, "findings": {}, "exclusions": []})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The reference is weak, so that a deleted model is freed without the cycle collector.
        owner = state["module"]
        self.module: weakref.ref[nn.Module] = weakref.ref(nn.Module() if owner is None else owner)
        self.masks: dict[str, Mask] = state["masks"]  # By the parameter's attribute name.
        self.findings: dict[str, Finding] = state["findings"]  # By attribute name too.
        # The names, globs and types that the user passed to `set_excluded_layers`.
        self.exclusions: list[str | type[nn.Module]] = state["exclusions"]
        # Exclusions from a checkpoint: maps a submodule's or parameter's exact name to the reason.
        self.loaded_exclusions: dict[str, str] = state.get("loaded_exclusions", {})
        _helpers.add(self)
        # The modules that define these hooks import this file, so importing them at the top would
        # be circular. The hooks are installed here because an unpickled model needs them too, and
        # this may be the only code of asp that unpickling runs.
        _install_torch_hooks()
        # `guard_peft` makes PEFT raise before it merges a dense adapter into a masked weight.
        when_peft_is_used(importlib.import_module("asp.state.adapter_guards").guard_peft)
        # asp's caches identify parameters by `id`. Once this module is freed, new parameters may
        # reuse the ids of its parameters, so the caches must be invalidated then.
        weakref.finalize(self, invalidate_caches)
        invalidate_caches()


_helpers: weakref.WeakSet[ASPHelper] = weakref.WeakSet()
# asp saves masks in an optimizer's `state_dict`, and loading that restores them. This maps a
# parameter to a mask restored in that way, if no module held the parameter at the time.
_unattached_masks = WeakIdKeyDictionary()
# Maps a parameter that asp took out of its model to the name of the call that did, such as
# "asp.pack", which replaces dense weights by compressed ones.
_replaced = WeakIdKeyDictionary()
# The masks that `_MaskPropagator` has shared with a second module, which may be outside the model.
_propagated_masks: weakref.WeakSet[Mask] = weakref.WeakSet()
_generation = 0  # See `generation`.


@functools.cache
def _install_torch_hooks() -> None:
    """Install the process-wide hooks that preserve masks. docs/development.md lists them."""
    # This hook makes every optimizer keep pruned entries at zero, even one that the user never
    # passed to `asp.decorate`, the explicit way to ask for that.
    importlib.import_module("asp.optim.undecorated").install_hook()
    nn.modules.module.register_module_parameter_registration_hook(_MaskPropagator())


class _MaskPropagator:
    """A hook that gives a mask to any module that registers an already masked parameter.

    Tools that swap layers do that, with `new_layer.weight = old_layer.weight`.
    """

    def __init__(self) -> None:
        # Maps the id of each masked parameter to a module and an attribute that held it.
        self._owners: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._generation = -1  # The value of `generation()` for which `_owners` is up to date.

    def __call__(self, module: nn.Module, attribute: str, parameter: Tensor) -> None:
        # While compiling, the module may be an FX graph that torch is building. Giving it a mask
        # would give it a helper, and torch's compile cache cannot hash a graph that holds one.
        if is_building_graph():
            return
        if self._generation != _generation:
            self._owners = {
                id(parameters_in(owner).get(name)): (helper.module, name)
                for owner, helper in live_helpers()
                for name in helper.masks
            }
        if _mask_at(module, attribute) is None and (mask := self._mask_of(parameter)) is not None:
            helper_of(module).masks[attribute] = mask
            _propagated_masks.add(mask)
            invalidate_caches()
        if _mask_at(module, attribute) is not None:
            self._owners[id(parameter)] = weakref.ref(module), attribute
        self._generation = _generation

    def _mask_of(self, parameter: Tensor) -> Mask | None:
        """Return the parameter's mask, if the module recorded in `_owners` still holds it."""
        if id(parameter) not in self._owners:
            return None
        reference, name = self._owners[id(parameter)]
        if (owner := reference()) is None or parameters_in(owner).get(name) is not parameter:
            return None
        return _mask_at(owner, name)


def _mask_at(module: nn.Module, attribute: str) -> Mask | None:
    helper = existing_helper(module)
    return None if helper is None else helper.masks.get(attribute)


def generation() -> int:
    """Return a counter that rises whenever a mask or an exclusion is added or removed.

    A cached look-up stays valid for as long as the counter is the same.
    """
    return _generation


def invalidate_caches() -> None:
    """Invalidate every cache that depends on `generation`."""
    global _generation
    _generation += 1


def existing_helper(module: nn.Module) -> ASPHelper | None:
    """Return the module's helper, or None if asp has no state on the module."""
    helper: ASPHelper | None = vars(module).get(_ATTRIBUTE)
    if helper is not None and helper.module() is None:  # A shallow copy outlived its original.
        helper.module = weakref.ref(module)
        invalidate_caches()
    return helper


def helper_of(module: nn.Module) -> ASPHelper:
    """Return the module's helper, creating it if necessary."""
    if (helper := existing_helper(module)) is None:
        helper = vars(module)[_ATTRIBUTE] = ASPHelper(module)
    return helper


def copy_helper(source: nn.Module, target: nn.Module) -> None:
    """Give the state of `source` to `target`, a module that takes over its parameters."""
    vars(target).pop(_ATTRIBUTE, None)
    if (old := existing_helper(source)) is not None:
        new = helper_of(target)
        new.masks, new.findings = dict(old.masks), dict(old.findings)
        new.exclusions, new.loaded_exclusions = list(old.exclusions), dict(old.loaded_exclusions)


def drop_helper(module: nn.Module) -> None:
    """Remove all of asp's state from the module itself. Submodules keep theirs."""
    if (helper := vars(module).pop(_ATTRIBUTE, None)) is not None:
        _helpers.discard(helper)
        invalidate_caches()


def live_helpers() -> Iterator[tuple[nn.Module, ASPHelper]]:
    """Yield every module in the process that has a helper, together with the helper."""
    for helper in list(_helpers):
        module = helper.module()
        if module is not None and vars(module).get(_ATTRIBUTE) is helper:
            yield module, helper


def attached_masks() -> Iterator[tuple[nn.Module, str, Tensor | None, Mask]]:
    """Yield (module, attribute, parameter, mask) for every mask on a module in the process.

    Under FSDP the parameter is the sharded one, even while the module holds a gathered copy in its
    place. It is None if the attribute is not a parameter.
    """
    sharded = fsdp.sharded_by_gathered_id()
    for module, helper in live_helpers():
        for attribute, mask in list(helper.masks.items()):
            parameter = parameters_in(module).get(attribute)
            yield module, attribute, sharded.get(id(parameter), parameter), mask


def mask_of(weight: Weight) -> Mask | None:
    """Return the weight's mask, or None if it has none."""
    # Loading an optimizer's `state_dict` may have brought a mask for this weight before any module
    # held the weight. Attach it now.
    if weight.tensor in _unattached_masks:
        set_mask(weight, _unattached_masks[weight.tensor])
    for slot in weight.slots:
        if (mask := _mask_at(slot.module, slot.attribute)) is not None:
            return mask
    return None


def set_mask(weight: Weight, mask: Mask | None) -> None:
    """Store `mask` on every module that holds the weight. None removes the weight's mask."""
    _unattached_masks.pop(weight.tensor, None)
    if (old := mask_of(weight)) is not None and old is not mask and old in _propagated_masks:
        forget_masks([weight.tensor])  # A module outside this model may still have the old mask.
    for slot in weight.slots:
        if mask is not None:
            helper_of(slot.module).masks[slot.attribute] = mask
        elif (helper := existing_helper(slot.module)) is not None:
            helper.masks.pop(slot.attribute, None)
    invalidate_caches()


def find_owners(
    parameters: Iterable[Tensor], model: nn.Module | None = None
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield (module, attribute, parameter) wherever a module holds one of `parameters`.

    Without `model`, this searches every module in the process, which is slow.
    """
    wanted, sharded = set(map(id, parameters)), fsdp.sharded_by_gathered_id()
    for module in live_instances(nn.Module) if model is None else model.modules():
        for attribute, parameter in parameters_in(module).items():
            parameter = sharded.get(id(parameter), parameter)
            if id(parameter) in wanted:
                yield module, attribute, parameter


def attach_masks(masks: list[tuple[Tensor, Mask]], model: nn.Module | None = None) -> None:
    """Store each mask on the modules that hold its parameter, in `model` or else anywhere.

    If no module holds a parameter, its mask waits in `_unattached_masks`.
    """
    by_id, attached = {id(parameter): mask for parameter, mask in masks}, set()
    for module, attribute, parameter in find_owners((parameter for parameter, _ in masks), model):
        helper_of(module).masks[attribute] = by_id[id(parameter)]
        attached.add(id(parameter))
    for parameter, mask in masks:
        if id(parameter) not in attached:
            _unattached_masks[parameter] = mask
            weakref.finalize(mask, invalidate_caches)
    invalidate_caches()


def forget_masks(parameters: Iterable[Tensor]) -> None:
    """Remove the parameters' masks from every module, including any that has left its model."""
    wanted = {id(parameter): parameter for parameter in parameters}
    for module, attribute, parameter, _ in attached_masks():
        if id(parameter) in wanted:
            del helper_of(module).masks[attribute]
    for parameter in wanted.values():
        _unattached_masks.pop(parameter, None)
    invalidate_caches()


def snapshot_global_tables(parameters: list[Tensor]) -> Callable[[], None]:
    """Return a function that resets `_unattached_masks` and `_replaced` for these parameters.

    Calling it brings their entries back to what they are now.
    """
    tables = (_unattached_masks, _replaced)
    saved = [(table, key, table.get(key)) for table in tables for key in parameters]

    def restore() -> None:
        for table, parameter, entry in saved:
            table.pop(parameter, None)
            if entry is not None:
                table[parameter] = entry
        invalidate_caches()

    return restore


def masked_weights(model: nn.Module) -> list[tuple[Weight, Mask]]:
    """Return each weight of the model that has a mask, together with the mask."""
    return [(weight, mask) for weight in weights_of(model) if (mask := mask_of(weight)) is not None]


def masked_parameters() -> dict[int, tuple[Tensor, Mask]]:
    """Return every masked parameter in the process with its mask, keyed by the parameter's `id`."""
    found = {id(parameter): (parameter, mask) for parameter, mask in _unattached_masks.items()}
    for _, _, parameter, mask in attached_masks():
        if parameter is not None:
            found[id(parameter)] = (parameter, mask)
    return found


def record_replaced(parameter: Tensor, by: str) -> None:
    """Record that the call named `by`, such as "asp.pack", took the parameter out of its model.

    An optimizer that still holds the parameter then raises, instead of training nothing.
    """
    _replaced[parameter] = by
    invalidate_caches()


def replaced_by(parameter: Tensor) -> str | None:
    """Return the name of the call that took the parameter out of its model, if one did."""
    return _replaced.get(parameter)  # type: ignore[no-any-return]


def finding_of(weight: Weight) -> Finding | None:
    """Return what pruning last concluded about the weight, or None if it never looked at it."""
    slot = weight.slots[0]
    helper = existing_helper(slot.module)
    return None if helper is None else helper.findings.get(slot.attribute)


def set_finding(weight: Weight, finding: Finding) -> None:
    for slot in weight.slots:
        helper_of(slot.module).findings[slot.attribute] = finding
