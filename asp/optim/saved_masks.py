"""Masks in an optimizer's `state_dict`. docs/training.md describes the format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from asp.layers import state
from asp.layers.mask import Mask
from asp.masks.pattern import (
    MASK_1D,
    MASK_2D_BEST,
    MASK_2D_GREEDY,
    NM,
    Pattern,
    Unstructured,
    parse_nm,
)
from asp.optim.keeper import MaskKeeper

VERSION = 1
_ALGOS = (MASK_1D, MASK_2D_GREEDY, MASK_2D_BEST)  # stored by position: torch mangles strings here
_PREFIX = "asp_"
# Adam takes any state for its own, so masks of parameters without state wait in their group.
_WAITING = "asp_masks"

StateDict = dict[str, Any]
Fields = dict[str, Any]


class SavedMasks:
    def __init__(self, optimizer: Optimizer, keeper: MaskKeeper) -> None:
        self._keeper = keeper
        # A checkpoint that was loaded before `decorate` left its masks in the live state.
        live = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        self._loading = list(_read(optimizer, live))
        _strip(live)
        self._restore(optimizer)
        if hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
            optimizer.register_state_dict_post_hook(self._save)
            optimizer.register_load_state_dict_pre_hook(self._take_out)
            optimizer.register_load_state_dict_post_hook(self._restore)

    def _save(self, optimizer: Optimizer, saved: StateDict) -> None:
        masks = {id(weight): mask for weight, mask in self._keeper.bound(optimizer)}
        for group, position, key, weight in _slots(optimizer, saved):
            mask = masks.get(id(weight))
            if mask is None:
                continue
            mask.follow(weight)
            if saved["state"].get(key):
                saved["state"][key] = {**saved["state"][key], **_encode(mask)}  # not the live dict
            else:
                group.setdefault(_WAITING, {})[str(position)] = _encode(mask)

    def _take_out(self, optimizer: Optimizer, saved: StateDict) -> StateDict:
        """Before torch casts the masks to float. They take effect once its own checks pass."""
        self._loading = list(_read(optimizer, saved))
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
        current = {id(weight): mask for weight, mask in self._keeper.bound(optimizer)}
        if new := [(weight, mask) for weight, mask in self._loading if id(weight) not in current]:
            state.place_masks(new)
        for weight, loaded in self._loading:
            if (mask := current.get(id(weight))) is not None:
                mask.kept, mask.pattern = loaded.kept, loaded.pattern
                mask.input_dim, mask.agreed = loaded.input_dim, None
        self._loading = []


def _slots(
    optimizer: Optimizer, saved: StateDict
) -> Iterator[tuple[dict[str, Any], int, Any, Tensor]]:
    # Lengths that differ are left for torch to report.
    for group, live_group in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        for position, (key, weight) in enumerate(
            zip(group["params"], live_group["params"], strict=False)
        ):
            yield group, position, key, weight


def _read(optimizer: Optimizer, saved: StateDict) -> Iterator[tuple[Tensor, Mask]]:
    for number, (group, position, key, weight) in enumerate(_slots(optimizer, saved)):
        fields = group.get(_WAITING, {}).get(str(position)) or saved["state"].get(key, {})
        if any(map(_is_ours, fields)):
            yield weight, _decode(fields, weight, f"the optimizer's parameter {number}")


def _strip(saved: StateDict) -> None:
    for group in saved["param_groups"]:
        group.pop(_WAITING, None)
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
        "asp_mask": mask.kept,
        "asp_input_dim": mask.input_dim,
        "asp_n": pattern.n if isinstance(pattern, NM) else 0,
        "asp_m": pattern.m if isinstance(pattern, NM) else 0,
        "asp_algo": _ALGOS.index(pattern.algo) if isinstance(pattern, NM) else 0,
        "asp_sparsity": pattern.sparsity if isinstance(pattern, Unstructured) else 0.0,
    }


def _decode(fields: Fields, weight: Tensor, name: str) -> Mask:
    if fields.get("asp_version", VERSION) != VERSION:
        raise ValueError(
            f"the saved mask of {name} has format version {fields['asp_version']}, and this asp "
            f"reads version {VERSION}. Upgrade asp."
        )
    pattern: Pattern
    try:
        kept, input_dim = fields["asp_mask"], range(weight.dim())[fields["asp_input_dim"]]
        if fields["asp_m"]:
            pattern = parse_nm(fields["asp_n"], fields["asp_m"], _ALGOS[fields["asp_algo"]])
        else:
            pattern = Unstructured(float(fields["asp_sparsity"]))
        fits = kept.shape == weight.shape
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the saved mask of {name} cannot be restored ({type(error).__name__}: {error}). "
            "The checkpoint is damaged, or belongs to another model."
        ) from error
    if not fits:
        raise ValueError(
            f"the saved mask of {name} has shape {list(kept.shape)}, but the parameter has shape "
            f"{list(weight.shape)}. Build the optimizer with the parameters it was saved with."
        )
    return Mask(torch.empty_like(weight, dtype=torch.bool).copy_(kept), pattern, input_dim, name)
