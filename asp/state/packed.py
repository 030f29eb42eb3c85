"""The base class of packed layers, for packages that cannot import asp.inference.

`asp.pack` and `asp.quantize` turn a layer into a packed layer, which holds a few compact tensors
instead of its dense weight. The subclasses are in asp.inference. This file lets the packages that
asp.inference depends on recognize such a layer without a circular import.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from asp.state.runs import Run
from asp.state.weights import WeightSlot


class PackedLayerInfo(NamedTuple):
    """What a packed layer reports about its weight."""

    kept: Tensor  # Boolean, in the weight's shape. False where an entry is pruned.
    dtype: str  # Such as "float32", or the number format of a quantized weight.
    run: Run  # The name of the kernel that runs the layer, and the reason why it was chosen.


class PackedLayerBase(nn.Module):
    """A layer that holds its weight only in a packed format."""

    @property
    def weight(self) -> Tensor:
        """Return a read-only tensor that looks like the dense weight."""
        raise NotImplementedError

    @property
    def input_dim(self) -> int:
        """Return the dimension of the weight that its matmul sums over."""
        raise NotImplementedError

    def slot(self, module_name: str) -> WeightSlot:
        """Return the module and attribute under which the weight was known before packing."""
        return WeightSlot(self, module_name, "weight")

    def contents(self) -> PackedLayerInfo:
        """Return the weight's mask and dtype, and the kernel that runs the layer."""
        raise NotImplementedError

    def forget_mask(self) -> None:
        """Forget the pruning mask, so that `asp.unpack` restores the dense weight without one."""
        raise NotImplementedError


def refuse_packed(model: nn.Module, action: str) -> None:
    """Raise if the model has a packed layer. `action` is a participle, such as "pruned"."""
    if any(isinstance(module, PackedLayerBase) for module in model.modules()):
        raise ValueError(f"a packed model cannot be {action}. Call asp.unpack(model) first.")
