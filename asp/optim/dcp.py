"""What `torch.distributed.checkpoint` does to an optimizer.

It takes a step with no rate and zero gradients, to make the optimizer create its state. It then
loads only the keys that the new optimizer's `state_dict` already has.
"""

from __future__ import annotations

import sys
import warnings

from torch import Tensor
from torch.optim import Optimizer

from asp._sharding import local, on_any_rank, whole
from asp.layers import state
from asp.layers.exclusions import excluded_parameters
from asp.layers.mask import Mask
from asp.layers.registry import support_for
from asp.masks.checks import evident_pattern


def is_imported() -> bool:
    return "torch.distributed.checkpoint.state_dict" in sys.modules


def is_rehearsal(optimizer: Optimizer) -> bool:
    """Whether the step about to be taken is that one, which must neither count nor mask."""
    groups = optimizer.param_groups
    if optimizer.state or not is_imported() or any(group.get("lr", 1) != 0 for group in groups):
        return False
    gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
    moving = [each.is_sparse or bool(local(each).any()) for each in gradients]
    return bool(gradients) and not any(on_any_rank(moving, gradients))


def adopt_zeros(parameters: list[Tensor]) -> None:
    """For a run that was resumed into a model with no masks, so that none could be loaded."""
    input_dims, excluded = {}, excluded_parameters()
    for module, attribute, parameter in state.holders_of(parameters):
        support = support_for(module)
        if support is not None and attribute in support.weights and parameter.dim() > 1:
            input_dims[id(parameter)] = support.weights[attribute] % parameter.dim()
    masks = []
    for number, parameter in enumerate(parameters):
        if id(parameter) in input_dims and id(parameter) not in excluded:
            input_dim, name = input_dims[id(parameter)], f"the optimizer's parameter {number}"
            values = whole(parameter).detach()
            if (pattern := evident_pattern(values, input_dim)) is not None:
                masks.append((parameter, Mask(values.bool(), pattern, input_dim, name)))
                masks[-1][1].kept_like(parameter)
    if masks:
        warnings.warn(
            "torch.distributed.checkpoint loads no masks into a model that has none, so asp takes "
            f"the zeros of {len(masks)} sparse weights as their masks, and a policy starts over. "
            "To resume exactly, prune or prepare the model as before, and then load.",
            stacklevel=2,
        )
        state.place_masks(masks)
