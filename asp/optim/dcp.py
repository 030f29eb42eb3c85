"""What `torch.distributed.checkpoint` does to an optimizer.

It takes a step with no rate and zero gradients, to make the optimizer create its state. It then
loads only the keys that the new optimizer's `state_dict` already has.
"""

from __future__ import annotations

import warnings

from torch import Tensor
from torch.optim import Optimizer

from asp._compat.optimizers import is_called_by_distributed_checkpoint
from asp.distributed.sharding import on_any_rank, whole
from asp.layers.exclusions import excluded_parameters
from asp.layers.registry import support_for
from asp.masks.checks import evident_pattern
from asp.optim.policies.policy import Policy
from asp.state import model_state
from asp.state.mask import Mask


def is_rehearsal(optimizer: Optimizer) -> bool:
    """Whether the step about to be taken is that one, which must neither count nor mask."""
    # By its caller: a real step may have no rate and zero gradients too.
    return not optimizer.state and is_called_by_distributed_checkpoint()


def lacks_masks(parameters: list[Tensor], bound: list[tuple[Tensor, Mask]]) -> bool:
    """On any rank: a broadcast leaves the keys that the others lack on the first rank alone."""
    return any(on_any_rank([not bound] * len(parameters), parameters))


def refuse_policy(policy: Policy | None) -> None:
    """For a run that was resumed into a model with no masks, which loads no policy state either."""
    if policy is not None:
        raise RuntimeError(
            f"{policy._name} cannot resume, because torch.distributed.checkpoint loads neither "
            "masks nor a policy's state into a model that has no masks. Prune or prepare the "
            "model as before, and then load."
        )


def adopt_zeros(parameters: list[Tensor]) -> None:
    """For a run that was resumed into a model with no masks, so that none could be loaded."""
    input_dims, excluded = {}, excluded_parameters()
    for module, attribute, parameter in model_state.holders_of(parameters):
        support = support_for(module)
        if support is not None and attribute in support.weights and parameter.dim() > 1:
            input_dims[id(parameter)] = support.weights[attribute] % parameter.dim()
    masks: list[tuple[Tensor, Mask]] = []
    model_state.forget_masks(parameters)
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
            f"the zeros of {len(masks)} sparse weights as their masks. "
            "To resume exactly, prune or prepare the model as before, and then load.",
            stacklevel=2,
        )
        model_state.place_masks(masks)
