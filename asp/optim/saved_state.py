"""Saves masks, policy state and exclusions in an optimizer's `state_dict`, and restores them.

A "policy", such as RigL, changes masks during training. An "exclusion" says that the user wants a
parameter to stay dense, and has a "reason" text for `asp.summary`. "Live" state and groups are the
optimizer's own, as opposed to those in a saved `state_dict`.

A parameter's mask is stored as extra fields of its entry in "state". Exclusions are stored in the
parameter's group. docs/formats.md describes the format. DCP is `torch.distributed.checkpoint`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from asp._compat.optimizers import is_called_by_distributed_checkpoint, takes_hooks
from asp.distributed.sharding import is_sharded
from asp.layers import exclusions
from asp.optim.mask_applier import MaskApplier
from asp.optim.mask_fields import MASK_FIELD, decode, encode, is_asp_field
from asp.optim.mask_updater import Progress
from asp.state import model_state
from asp.state.mask import Mask

# If a parameter has no optimizer state yet, its mask is stored under this key of its parameter
# group instead. A mask in "state" would make Adam think that it had initialized that state already.
_GROUP_MASKS = "asp_masks"

StateDict = dict[str, Any]


@dataclass
class _Loaded:
    """What was read from a `state_dict`, and has not taken effect yet."""

    masks: list[tuple[Tensor, Mask]] = field(default_factory=list)
    exclusions: dict[Tensor, str] = field(default_factory=dict)  # The reason, by parameter.
    progress: Progress = field(default_factory=Progress)  # The policy's step count and tensors.


class SavedState:
    """The hooks on one optimizer's `state_dict` and `load_state_dict`.

    `applier` is the object that knows the optimizer's masked parameters and runs its policy.
    `asp.decorate(optimizer)` sets up both objects, and the optimizer is then called "decorated".
    """

    def __init__(self, optimizer: Optimizer, applier: MaskApplier) -> None:
        self._applier, self._has_placeholders = applier, False
        # A checkpoint that was loaded before `decorate` has left asp's fields in the live state.
        self._loaded = _read(optimizer, _live_state(optimizer))
        _remove_asp_fields(_live_state(optimizer))
        self._after_load(optimizer)
        # `takes_hooks` is False if the optimizer never ran `Optimizer.__init__`.
        if takes_hooks(optimizer):
            optimizer.register_state_dict_post_hook(self._after_save)
            optimizer.register_load_state_dict_pre_hook(self._before_load)
            optimizer.register_load_state_dict_post_hook(self._after_load)

    def clear_placeholders(self, optimizer: Optimizer) -> None:
        """Undo `_add_placeholders`. This must happen before the optimizer's next step."""
        if self._has_placeholders:
            _remove_asp_fields(_live_state(optimizer))
            self._has_placeholders = False

    def _after_save(self, optimizer: Optimizer, saved: StateDict) -> None:
        """Add asp's fields to the `state_dict` that torch has built."""
        self.clear_placeholders(optimizer)
        saved.update(_copy_without_asp_fields(saved))
        masks = {id(weight): mask for weight, mask in self._applier.masked(optimizer)}
        # Leave the exclusions out for DCP, which needs the same keys when it loads as when it
        # saved. Their key exists only while there are exclusions, so a model without any could not
        # load the checkpoint.
        excluded = {} if is_called_by_distributed_checkpoint() else exclusions.excluded_parameters()
        for group, live_group in zip(saved["param_groups"], optimizer.param_groups, strict=False):
            ids = enumerate(map(id, live_group["params"]))
            reasons = {str(position): excluded[key] for position, key in ids if key in excluded}
            group.update(exclusions.config_entry(reasons))
        for group, position, key, weight in _saved_parameters(optimizer, saved):
            if (mask := masks.get(id(weight))) is None:
                continue
            if is_sharded(weight):
                # Just shard the mask like the weight. `sync_with`, below, would gather the weight
                # and so need every rank to take part. It is left to the next optimizer step.
                mask.kept_like(weight)
            else:
                # If a differently pruned weight was loaded since, take the mask from its zeros.
                mask.sync_with(weight)
            fields = encode(weight, mask, self._applier.updater)
            if saved["state"].get(key):
                saved["state"][key].update(fields)
            else:
                group.setdefault(_GROUP_MASKS, {})[position] = fields
        # DCP calls `state_dict` just before it loads. Expect that if the masks are sharded, or if
        # DCP has taken the dummy optimizer step with which it creates a new optimizer's state.
        if self._applier.saw_dcp_step or any(is_sharded(mask.kept) for mask in masks.values()):
            self._add_placeholders(optimizer, saved)

    def _add_placeholders(self, optimizer: Optimizer, saved: StateDict) -> None:
        """Put asp's keys into the live state, with empty values.

        When DCP loads a flattened `state_dict`, it restores only the keys that the live state has.
        """
        self._has_placeholders = True
        for _, _, key, weight in _saved_parameters(optimizer, saved):
            if names := list(filter(is_asp_field, saved["state"].get(key, ()))):
                optimizer.state[weight].update(dict.fromkeys(names))
        for group, live_group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            if _GROUP_MASKS in group:
                live_group[_GROUP_MASKS] = {}

    def _before_load(self, optimizer: Optimizer, saved: StateDict) -> StateDict:
        """Take asp's fields out of the `state_dict`, since torch would cast the masks to float."""
        self._loaded = _read(optimizer, saved)
        # A dummy step shows that DCP is the one loading. DCP loads no masks into a model that has
        # none, so this flag makes the next step derive them from the weights' zeros.
        self._applier.was_loaded_by_dcp = self._applier.saw_dcp_step
        return _copy_without_asp_fields(saved)

    def _after_load(self, optimizer: Optimizer) -> None:
        """Make the loaded masks take effect, now that torch has accepted the rest of the state."""
        loaded, self._loaded = self._loaded, _Loaded()
        current = {id(weight): mask for weight, mask in self._applier.masked(optimizer)}
        if new := [(weight, mask) for weight, mask in loaded.masks if id(weight) not in current]:
            model_state.attach_masks(new)
        for weight, loaded_mask in loaded.masks:
            if (mask := current.get(id(weight))) is not None:
                # Warn if a 2D mask, which is n:m along both dimensions, gets another pattern.
                mask.warn_if_2d_pattern_replaced(loaded_mask.pattern)
                mask.copy_from(loaded_mask)
        self._applier.updater.progress = loaded.progress
        excluded = exclusions.excluded_parameters() if loaded.exclusions else {}
        if missing := [weight for weight in loaded.exclusions if id(weight) not in excluded]:
            for module, attribute, weight in model_state.find_owners(missing):
                exclusions.restore(module, {attribute: loaded.exclusions[weight]})


def has_loaded_masks(optimizer: Optimizer) -> bool:
    """Return whether an undecorated optimizer has loaded the state of a decorated one."""
    in_groups = any(_GROUP_MASKS in group for group in optimizer.param_groups)
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return in_groups or any(MASK_FIELD in state for state in states)


def _live_state(optimizer: Optimizer) -> StateDict:
    """Return the optimizer's own state and groups, uncopied, in the layout of a `state_dict`."""
    return {"state": optimizer.state, "param_groups": optimizer.param_groups}


def _saved_parameters(
    optimizer: Optimizer, saved: StateDict
) -> Iterator[tuple[dict[str, Any], str, Any, Tensor]]:
    """For each parameter, yield (saved group, position in it, key in "state", live parameter)."""
    # If the lengths differ, torch's `load_state_dict` reports that itself.
    for group, live_group in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        pairs = zip(group["params"], live_group["params"], strict=False)
        for position, (key, weight) in enumerate(pairs):
            yield group, str(position), key, weight


def _read(optimizer: Optimizer, saved: StateDict) -> _Loaded:
    """Decode the masks, exclusions and policy state in `saved`, without applying them."""
    loaded = _Loaded()
    for number, (group, position, key, weight) in enumerate(_saved_parameters(optimizer, saved)):
        fields = group.get(_GROUP_MASKS, {}).get(position) or saved["state"].get(key, {})
        if any(is_asp_field(name) and fields[name] is not None for name in fields):
            name = f"the optimizer's parameter {number}"
            loaded.masks.append((weight, decode(fields, weight, name, loaded.progress)))
        if reason := exclusions.stored_reasons(group, "the optimizer's state").get(position):
            loaded.exclusions[weight] = reason
    return loaded


def _copy_without_asp_fields(saved: StateDict) -> StateDict:
    """Return a copy whose per-parameter and per-group dicts are new. The tensors are shared."""
    state = {key: copy.copy(fields) for key, fields in saved["state"].items()}
    copied = {**saved, "state": state, "param_groups": list(map(dict, saved["param_groups"]))}
    _remove_asp_fields(copied)
    return copied


def _remove_asp_fields(saved: StateDict) -> None:
    for group in saved["param_groups"]:
        group.pop(_GROUP_MASKS, None)
        group.pop(exclusions.CONFIG_KEY, None)
    for fields in saved["state"].values():
        if isinstance(fields, dict):
            for name in list(filter(is_asp_field, fields)):
                del fields[name]
