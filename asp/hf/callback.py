"""A callback that preserves masks under transformers' `Trainer`, which builds its own optimizer.

A mask marks the entries of a weight that pruning kept. A *policy* changes the masks during
training.
"""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from asp.optim.decorate import decorate, require_policy
from asp.optim.mask_applier import parameters_of
from asp.optim.policies.policy import Policy
from asp.state.adapter_guards import find_unmergeable_layer
from asp.state.model_state import masked_weights
from asp.state.weights import unwrap


class SparsityCallback(TrainerCallback):
    """Calls `asp.decorate` on the `Trainer`'s optimizer, so that pruned entries stay zero.

    The masks and the policy's state are saved in the `Trainer`'s checkpoints, and resume with them.

    Args:
        policy: `asp.RigL`, `SET`, `GMP` or `SRSTE`, to change the masks during training. A policy
            counts optimizer steps, as the `Trainer`'s `global_step` does.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        require_policy(policy)  # Raises for anything but a policy or None.
        self._policy = policy

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if args.deepspeed:
            raise ValueError(
                "DeepSpeed trains flattened copies of the weights, which asp cannot mask. Use DDP "
                "or FSDP2."
            )
        # In a resumed run, the masks arrive with the optimizer's saved state, and `decorate` puts
        # them back on the weights. So it must come before the check for masks below.
        decorate(objects["optimizer"], self._policy)
        model = unwrap(objects["model"])  # Strips wrappers such as DDP's.
        optimized = parameters_of(objects["optimizer"])
        if any(type(parameter).__name__ == "FlatParameter" for parameter in optimized):
            raise ValueError("FSDP1 flattens the weights, so asp cannot mask them. Use FSDP2.")
        # `asp.prepare` adds masks that prune nothing yet, for a policy to change later.
        if not masked_weights(model):
            raise ValueError(
                "SparsityCallback has no masks to keep. Call asp.prune_model or asp.prepare before "
                'train(). For weights that were pruned elsewhere, pass method="from_zeros".'
            )
        # This finds a pruned layer with a PEFT adapter, such as LoRA, whose update is not masked.
        if (name := find_unmergeable_layer(model)) is not None:
            raise ValueError(
                f"the adapter of {name!r} is dense, so it could not be merged without filling the "
                "zeros. Call asp.hf.mask_lora(model) before training. To train a dense adapter "
                "that stays unmerged, leave out SparsityCallback."
            )
