"""Exclusions in an optimizer's `state_dict`. docs/formats.md describes the format."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from asp._compat.optimizers import is_called_by_distributed_checkpoint
from asp.layers import exclusions
from asp.state import model_state

KEY, _VERSION = "asp_exclusions", 1
Exclusions = list[tuple[Tensor, str]]  # each parameter, and why it is excluded


def write(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    # torch.distributed.checkpoint needs the same keys when it loads as when it saved, so a key
    # that comes and goes with the exclusions would make its checkpoints unloadable.
    if is_called_by_distributed_checkpoint():
        return
    excluded = exclusions.excluded_parameters()
    for group, live_group in zip(groups, optimizer.param_groups, strict=False):
        reasons = {
            str(position): excluded[id(parameter)]
            for position, parameter in enumerate(live_group["params"])
            if id(parameter) in excluded
        }
        if reasons:
            group[KEY] = {"version": _VERSION, "parameters": reasons}


def read(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Exclusions:
    found = []
    for group, live_group in zip(groups, optimizer.param_groups, strict=False):
        if (entry := group.get(KEY)) is None:
            continue
        if entry["version"] != _VERSION:
            raise ValueError(
                f"the optimizer's saved exclusions have format version {entry['version']}, and "
                f"this asp reads version {_VERSION}. Upgrade asp."
            )
        for position, parameter in enumerate(live_group["params"]):
            if reason := entry["parameters"].get(str(position)):
                found.append((parameter, reason))
    return found


def restore(loaded: Exclusions) -> None:
    excluded = exclusions.excluded_parameters() if loaded else {}
    reasons = {id(each): reason for each, reason in loaded if id(each) not in excluded}
    if reasons:
        for module, attribute, parameter in model_state.holders_of(each for each, _ in loaded):
            if id(parameter) in reasons:
                exclusions.restore(module, {attribute: reasons[id(parameter)]})
