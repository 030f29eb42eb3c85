"""Masks in an optimizer's `state_dict`. docs/formats.md describes the format."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from asp._compat.optimizers import takes_hooks
from asp.distributed.sharding import is_sharded, own_part
from asp.masks.pattern import (
    MASK_1D,
    MASK_2D_BEST,
    MASK_2D_GREEDY,
    NM,
    Pattern,
    Unstructured,
    parse_nm,
)
from asp.optim import saved_exclusions
from asp.optim.mask_applier import MaskApplier
from asp.optim.mask_updater import MaskUpdater, Progress
from asp.optim.policies.policy import BY_NUMBER
from asp.state import model_state
from asp.state.mask import Mask

VERSION = 1
_ALGOS = (MASK_1D, MASK_2D_GREEDY, MASK_2D_BEST)  # stored by position: torch mangles strings here
_PREFIX = "asp_"
# Adam takes any state for its own, so masks of parameters without state wait in their group.
_WAITING = "asp_masks"
_MASK = "asp_mask"

StateDict = dict[str, Any]
Fields = dict[str, Any]


class SavedMasks:
    def __init__(self, optimizer: Optimizer, applier: MaskApplier) -> None:
        self._applier, self._has_placeholders = applier, False
        # A checkpoint that was loaded before `decorate` left its masks in the live state.
        self._loading, self._progress = _read(optimizer, _live(optimizer))
        self._exclusions = saved_exclusions.read(optimizer, optimizer.param_groups)
        _strip(_live(optimizer))
        self._restore(optimizer)
        if takes_hooks(optimizer):
            optimizer.register_state_dict_post_hook(self._save)
            optimizer.register_load_state_dict_pre_hook(self._take_out)
            optimizer.register_load_state_dict_post_hook(self._restore)

    def clear_placeholders(self, optimizer: Optimizer) -> None:
        if self._has_placeholders:
            _strip(_live(optimizer))
            self._has_placeholders = False

    def _save(self, optimizer: Optimizer, saved: StateDict) -> None:
        self.clear_placeholders(optimizer)
        saved["state"] = {key: copy.copy(each) for key, each in saved["state"].items()}
        _strip(saved)
        saved_exclusions.write(optimizer, saved["param_groups"])
        masks = {id(weight): mask for weight, mask in self._applier.bound(optimizer)}
        for group, position, key, weight in _slots(optimizer, saved):
            mask = masks.get(id(weight))
            if mask is None:
                continue
            if is_sharded(weight):
                mask.kept_like(weight)  # following takes every rank, and the next step does it
            else:
                mask.follow(weight)
            fields = {**_encode(mask), **_encode_progress(self._applier.updater, weight, mask)}
            if saved["state"].get(key):
                saved["state"][key].update(fields)
            else:
                group.setdefault(_WAITING, {})[str(position)] = fields
        if self._applier.was_rehearsed or any(is_sharded(mask.kept) for mask in masks.values()):
            self._leave_placeholders(optimizer, saved)

    def _leave_placeholders(self, optimizer: Optimizer, saved: StateDict) -> None:
        """Until the next step: DCP's flattened form loads only keys that the live state has."""
        self._has_placeholders = True
        for _, _, key, weight in _slots(optimizer, saved):
            if names := list(filter(_is_ours, saved["state"].get(key, ()))):
                optimizer.state[weight].update(dict.fromkeys(names))
        for group, live_group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            if _WAITING in group:
                live_group[_WAITING] = {}

    def _take_out(self, optimizer: Optimizer, saved: StateDict) -> StateDict:
        """Before torch casts the masks to float. They take effect once its own checks pass."""
        self._loading, self._progress = _read(optimizer, saved)
        self._exclusions = saved_exclusions.read(optimizer, saved["param_groups"])
        self._applier.was_resumed = self._applier.was_rehearsed
        remainder = {
            **saved,
            "state": {
                key: dict(each) if isinstance(each, dict) else each
                for key, each in saved["state"].items()
            },
            "param_groups": [dict(group) for group in saved["param_groups"]],
        }
        _strip(remainder)
        return remainder

    def _restore(self, optimizer: Optimizer) -> None:
        current = {id(weight): mask for weight, mask in self._applier.bound(optimizer)}
        if new := [(weight, mask) for weight, mask in self._loading if id(weight) not in current]:
            model_state.place_masks(new)
        for weight, loaded in self._loading:
            if (mask := current.get(id(weight))) is not None:
                mask.warn_if_flattened(loaded.pattern)
                mask.take_over(loaded)
        self._applier.updater.progress = self._progress
        saved_exclusions.restore(self._exclusions)
        self._loading, self._exclusions, self._progress = [], [], Progress()


def has_loaded_masks(optimizer: Optimizer) -> bool:
    """Whether an optimizer that is not decorated has loaded the state of one that was."""
    tables = [*optimizer.param_groups, *optimizer.state.values()]
    return any(
        name in table for table in tables if isinstance(table, dict) for name in (_WAITING, _MASK)
    )


def _live(optimizer: Optimizer) -> StateDict:
    return {"state": optimizer.state, "param_groups": optimizer.param_groups}


def _slots(
    optimizer: Optimizer, saved: StateDict
) -> Iterator[tuple[dict[str, Any], int, Any, Tensor]]:
    # Lengths that differ are left for torch to report.
    for group, live_group in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        for position, (key, weight) in enumerate(
            zip(group["params"], live_group["params"], strict=False)
        ):
            yield group, position, key, weight


def _read(optimizer: Optimizer, saved: StateDict) -> tuple[list[tuple[Tensor, Mask]], Progress]:
    masks, progress = [], Progress()
    for number, (group, position, key, weight) in enumerate(_slots(optimizer, saved)):
        fields = group.get(_WAITING, {}).get(str(position)) or saved["state"].get(key, {})
        if any(_is_ours(name) and fields[name] is not None for name in fields):
            name = f"the optimizer's parameter {number}"
            masks.append((weight, _decode(fields, weight, name, progress)))
    return masks, progress


def _strip(saved: StateDict) -> None:
    for group in saved["param_groups"]:
        group.pop(_WAITING, None)
        group.pop(saved_exclusions.KEY, None)
    for fields in saved["state"].values():
        if isinstance(fields, dict):
            for name in list(filter(_is_ours, fields)):
                del fields[name]


def _is_ours(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_PREFIX)


def _encode(mask: Mask) -> Fields:
    pattern = mask.pattern
    return {
        "asp_version": VERSION,
        _MASK: mask.kept,
        "asp_input_dim": mask.input_dim,
        "asp_n": pattern.n if isinstance(pattern, NM) else 0,
        "asp_m": pattern.m if isinstance(pattern, NM) else 0,
        "asp_algo": _ALGOS.index(pattern.algo) if isinstance(pattern, NM) else 0,
        "asp_sparsity": pattern.sparsity if isinstance(pattern, Unstructured) else 0.0,
        **_encode_target(mask.target),
    }


def _encode_target(target: NM | None) -> Fields:
    if target is None:
        return {}
    algo = _ALGOS.index(target.algo)
    return {"asp_target_n": target.n, "asp_target_m": target.m, "asp_target_algo": algo}


def _encode_progress(updater: MaskUpdater, weight: Tensor, mask: Mask) -> Fields:
    """With the same keys before the first step as after it, since DCP loads no others."""
    progress, policy = updater.progress, updater.policy
    if policy is not None and progress.policy != policy._name:
        progress = Progress(policy._name)
    kind = next((each for each in BY_NUMBER.values() if each._name == progress.policy), None)
    if kind is None:
        return {}
    state = dict(progress.states.get(weight, {}))
    for name in kind._state_names if policy is not None else ():
        if name not in state:
            state[name] = torch.zeros_like(weight)
    return {
        "asp_policy": kind._number,
        "asp_step": progress.step,
        "asp_changed": -1.0 if mask.changed is None else float(mask.changed),
        **{_PREFIX + name: each for name, each in state.items()},
    }


def _decode(fields: Fields, weight: Tensor, name: str, progress: Progress) -> Mask:
    """Adds the parameter's part of a policy's state to `progress`."""
    if fields.get("asp_version", VERSION) != VERSION:
        raise ValueError(
            f"the saved mask of {name} has format version {fields['asp_version']}, and this asp "
            f"reads version {VERSION}. Upgrade asp."
        )
    pattern: Pattern
    try:
        kept, input_dim = fields[_MASK], range(weight.dim())[fields["asp_input_dim"]]
        if fields["asp_m"]:
            pattern = parse_nm(fields["asp_n"], fields["asp_m"], _ALGOS[fields["asp_algo"]])
        else:
            pattern = Unstructured(float(fields["asp_sparsity"]))
        fits, target = kept.shape == weight.shape, None
        if "asp_target_m" in fields:
            algo = _ALGOS[fields["asp_target_algo"]]
            target = parse_nm(fields["asp_target_n"], fields["asp_target_m"], algo)
        if "asp_policy" in fields:
            kind = BY_NUMBER[int(fields["asp_policy"])]
            progress.policy, progress.step = kind._name, int(fields["asp_step"])
            progress.states[weight] = {
                each: _copy_like(weight, fields[_PREFIX + each], weight.dtype)
                for each in kind._state_names
                if fits and _PREFIX + each in fields
            }
        changed = float(fields.get("asp_changed", -1))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the saved mask of {name} cannot be restored ({type(error).__name__}: {error}). "
            "The checkpoint is damaged, or belongs to another model."
        ) from error
    if not fits:
        raise ValueError(
            f"the saved mask of {name} has shape {list(kept.shape)}, but the parameter has shape "
            f"{list(weight.shape)}. Build the optimizer with the parameters it was saved with."
        )
    kept = _copy_like(weight, kept, torch.bool)
    return Mask(kept, pattern, input_dim, name, None, target, None if changed < 0 else changed)


def _copy_like(weight: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.shape != weight.shape:
        raise ValueError(f"it has shape {list(values.shape)}")
    return torch.empty_like(weight, dtype=dtype).copy_(own_part(values, weight))
