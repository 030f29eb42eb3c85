"""Support for saving and resuming an optimizer with `torch.distributed.checkpoint` (DCP).

Before it saves or loads an optimizer that has no state yet, DCP creates that state by a dummy step,
with a zero learning rate and zero gradients. It then loads only the keys that the optimizer's
`state_dict` already has. asp saves masks in that `state_dict`, under keys that exist only for
masked parameters. So DCP cannot load masks into a model that has none. A model gets masks when it
is pruned, or when it is *prepared* with `asp.prepare` to be pruned during training.
"""

from __future__ import annotations

import warnings

from torch import Tensor
from torch.optim import Optimizer

from asp._compat.optimizers import is_called_by_distributed_checkpoint
from asp.layers.exclusions import excluded_parameters
from asp.layers.registry import spec_for
from asp.optim.policies.policy import Policy
from asp.state import model_state
from asp.state.mask import Mask


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Return whether the coming step is DCP's dummy step, which asp must not count or mask."""
    # Look at the call stack, since a real step may also have a zero learning rate and gradients.
    return not optimizer.state and is_called_by_distributed_checkpoint()


def recover_masks(parameters: list[Tensor], policy: Policy | None) -> None:
    """Derive masks from the weights' zeros, after DCP has resumed into a model without masks.

    Raises if there is a `policy` (such as RigL) that changes masks during training, because its
    state cannot be recovered from the weights. With sharded parameters, every rank must call this.
    """
    if policy is not None:
        raise RuntimeError(
            f"{policy._name} cannot resume, because torch.distributed.checkpoint loads neither "
            "masks nor a policy's state into a model that has no masks. Prune or prepare the "
            "model as before, and then load."
        )
    # Consider only the weights of layer types that asp knows (`spec_for`), and that the user has
    # not excluded from pruning. A weight's input dimension is the one that its matmul sums over.
    input_dims, excluded = {}, excluded_parameters()
    for module, attribute, parameter in model_state.find_owners(parameters):
        if (spec := spec_for(module)) and attribute in spec.weights and parameter.dim() > 1:
            input_dims[id(parameter)] = spec.weights[attribute] % parameter.dim()
    masks: list[tuple[Tensor, Mask]] = []
    model_state.forget_masks(parameters)
    for number, parameter in enumerate(parameters):
        if id(parameter) in input_dims and id(parameter) not in excluded:
            name = f"the optimizer's parameter {number}"
            # The result is None unless at least 10% of the weight is zero, but not all of it.
            if mask := Mask.inferred(parameter, input_dims[id(parameter)], name):
                masks.append((parameter, mask))
    if masks:
        warnings.warn(
            "torch.distributed.checkpoint loads no masks into a model that has none, so asp takes "
            f"the zeros of {len(masks)} sparse weights as their masks. "
            "To resume exactly, prune or prepare the model as before, and then load.",
            stacklevel=2,
        )
        model_state.attach_masks(masks)
