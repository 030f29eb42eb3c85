"""Converts one parameter's mask and policy state to and from fields of an optimizer's `state_dict`.

Every field's name starts with "asp_". Its value is a number or a tensor, because torch's
`load_state_dict` mangles strings in a parameter's state. docs/formats.md lists the fields.

A "policy", such as RigL, changes the masks during training. A `MaskUpdater` runs it for one
optimizer, and its `Progress` holds the step count and the policy's tensors for each weight.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from asp.distributed.sharding import shard_like
from asp.masks.pattern import NM, STORED_ALGOS, Unstructured, parse_nm, pattern_numbers
from asp.optim.mask_updater import MaskUpdater, Progress
from asp.optim.policies.policy import BY_NUMBER
from asp.state.mask import Mask

Fields = dict[str, Any]
MASK_FIELD = "asp_mask"
_PREFIX, _VERSION = "asp_", 1


def is_asp_field(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_PREFIX)


def encode(weight: Tensor, mask: Mask, updater: MaskUpdater) -> Fields:
    """Return the fields for the weight's mask, and for the state that the policy has for it."""
    fields: Fields = {"version": _VERSION, "mask": mask.kept, "input_dim": mask.input_dim}
    # "algo" is an index into STORED_ALGOS, the algorithms that choose an n:m mask. A number that
    # does not apply to the pattern, such as the "sparsity" of an n:m pattern, is 0.
    fields.update(zip(("n", "m", "algo", "sparsity"), pattern_numbers(mask.pattern), strict=True))
    # `target` is the n:m pattern that `asp.prepare` set as the goal for a policy.
    if mask.target is not None:
        n, m, algo, _ = pattern_numbers(mask.target)
        fields |= {"target_n": n, "target_m": m, "target_algo": algo}
    fields |= _encode_progress(weight, mask, updater)
    return {_PREFIX + name: value for name, value in fields.items()}


def _encode_progress(weight: Tensor, mask: Mask, updater: MaskUpdater) -> Fields:
    """Return the policy's fields, without their prefix.

    They exist even before the first step, because `torch.distributed.checkpoint` loads only the
    keys that a new optimizer's `state_dict` already has.
    """
    progress, policy = updater.progress, updater.policy
    # `progress.policy` is the class name of the policy that made the progress, or None. Progress
    # that is missing, or belongs to a different policy, is saved as a fresh start.
    if policy is not None and progress.policy != policy._name:
        progress = Progress(policy._name)
    # `BY_NUMBER` maps the number that checkpoints store for a policy to its class.
    policy_class = next((cls for cls in BY_NUMBER.values() if cls._name == progress.policy), None)
    if policy_class is None:
        return {}
    state = dict(progress.states.get(weight, {}))
    # `_state_names` names the policy's tensors for each weight. They start as zeros.
    for name in policy_class._state_names if policy is not None else ():
        if name not in state:
            state[name] = torch.zeros_like(weight)
    # The fraction of the mask's entries that the policy's last update flipped, or -1 if unknown.
    changed = -1.0 if mask.changed is None else float(mask.changed)
    return {"policy": policy_class._number, "step": progress.step, "changed": changed, **state}


def decode(fields: Fields, weight: Tensor, name: str, progress: Progress) -> Mask:
    """Return the mask that `fields` holds, and add the weight's policy state to `progress`.

    `name` describes the weight in messages. Raises a ValueError if the fields do not fit the
    weight.
    """
    if fields.get("asp_version", _VERSION) != _VERSION:
        raise ValueError(
            f"the saved mask of {name} has format version {fields['asp_version']}, and this asp "
            f"reads version {_VERSION}. Upgrade asp."
        )
    kept = fields.get(MASK_FIELD)
    if isinstance(kept, Tensor) and kept.shape != weight.shape:
        raise ValueError(
            f"the saved mask of {name} has shape {list(kept.shape)}, but the parameter has shape "
            f"{list(weight.shape)}. Build the optimizer with the parameters it was saved with."
        )
    try:
        kept = _copy_like(weight, fields[MASK_FIELD], torch.bool)
        input_dim = range(weight.dim())[fields["asp_input_dim"]]  # This checks the range.
        sparsity = float(fields["asp_sparsity"])
        # An unstructured pattern is stored with m = 0.
        pattern = _decode_nm(fields, "asp_") if fields["asp_m"] else Unstructured(sparsity)
        target = _decode_nm(fields, "asp_target_") if "asp_target_m" in fields else None
        if "asp_policy" in fields:
            policy_class = BY_NUMBER[int(fields["asp_policy"])]
            progress.policy, progress.step = policy_class._name, int(fields["asp_step"])
            progress.states[weight] = {
                key: _copy_like(weight, fields[_PREFIX + key], weight.dtype)
                for key in policy_class._state_names
                if _PREFIX + key in fields
            }
        changed = float(fields.get("asp_changed", -1))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the saved mask of {name} cannot be restored ({type(error).__name__}: {error}). "
            "The checkpoint is damaged, or belongs to another model."
        ) from error
    # The first None says that the mask has not yet been checked against the weight's values.
    return Mask(kept, pattern, input_dim, name, None, target, None if changed < 0 else changed)


def _decode_nm(fields: Fields, prefix: str) -> NM:
    n, m, algo = (fields[prefix + name] for name in ("n", "m", "algo"))
    return parse_nm(n, m, STORED_ALGOS[algo])


def _copy_like(weight: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of `values` with the weight's device, memory format and sharding."""
    if values.shape != weight.shape:
        raise ValueError(f"it has shape {list(values.shape)}")
    return torch.empty_like(weight, dtype=dtype).copy_(shard_like(values, weight))
