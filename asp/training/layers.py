"""Linear layers that choose a 2:4 mask on every forward pass."""

from __future__ import annotations

import copy
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from asp._compat.modules import drop_compiled_call
from asp.layers import fused_path
from asp.state import model_state
from asp.training import ops

Layer = TypeVar("Layer", bound=nn.Linear)
_KERNELS = "auto"  # `asp.compile` puts its own option in the graph


class SparsifyingLinear(nn.Linear):
    _sparsifies_weight: ClassVar[bool]

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            return fused_path.map_nested(self.forward, x)
        weight, device = self.weight, x.device.type
        dtype = x.dtype
        if device != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        elif dtype != weight.dtype:
            raise ValueError(f"the input is {dtype}, but the weight is {weight.dtype}.")
        if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"an input of shape {list(x.shape)} does not fit the weight {list(weight.shape)}."
            )
        options = (dtype, self._sparsifies_weight, False, _KERNELS)
        return ops.sparsifying_linear(x, weight, self.bias, *options)

    @classmethod
    def from_dense(cls: type[Layer], linear: nn.Module) -> Layer:
        """A layer of this class with the same Parameters, hooks and mode as `linear`."""
        return _recast(linear, cls)

    @classmethod
    def to_dense(cls, semi_sparse_linear: nn.Linear) -> nn.Linear:
        """An `nn.Linear` with the same Parameters, hooks and mode. Its weight is not masked."""
        linear = _recast(semi_sparse_linear, nn.Linear)
        fused_path.reopen(linear)
        return linear


class SemiSparseLinear(SparsifyingLinear):
    """`F.linear(x, semi_structured_sparsify(weight), bias)`, without ever forming that weight.

    The output and the input's gradient use sparse kernels. The weight stays dense, and its
    gradient passes straight through.
    """

    _sparsifies_weight = True


class SemiSparseActivationLinear(SparsifyingLinear):
    """`F.linear(semi_structured_sparsify(x), weight, bias)`.

    The output and the weight's gradient use sparse kernels. A tile spans four tokens, so each
    token's result depends on its neighbours in the batch.
    """

    _sparsifies_weight = False


def unsupported_reason(layer: nn.Module) -> str | None:
    """Why changing the class of `layer` would change more than its sparsity."""
    if not isinstance(layer, nn.Linear):
        return f"it is a {type(layer).__name__}, not an nn.Linear"
    if type(layer).forward is not nn.Linear.forward and not isinstance(layer, SparsifyingLinear):
        return f"{type(layer).__name__} has its own forward"
    if "forward" in vars(layer):
        return "its forward was replaced"
    if nn.utils.parametrize.is_parametrized(layer):
        return "it has a parametrization"
    if nn.parameter.is_lazy(layer.weight):
        return "it is lazy; run one forward pass first"
    return None


def _recast(layer: nn.Module, cls: type[Layer]) -> Layer:
    if (reason := unsupported_reason(layer)) is not None:
        raise TypeError(f"cannot convert the layer to {cls.__name__}: {reason}.")
    recast = cls.__new__(cls)  # __init__ would draw random weights
    for name, value in vars(layer).items():
        vars(recast)[name] = copy.copy(value) if isinstance(value, (dict, set)) else value
    drop_compiled_call(recast)
    model_state.copy_helper(layer, recast)
    return recast
