"""Linear layers that choose a 2:4 mask on every forward pass.

`semi_structured_sparsify` keeps two entries in each row and each column of every 4×4 tile. The
layers call one custom op, `ops.sparsifying_linear`, which does both that masking and the matmul.
"""

from __future__ import annotations

import copy
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from asp._compat.modules import drop_compiled_call
from asp.backends.matmul import LINEAR
from asp.layers import fused_path
from asp.state import model_state
from asp.training import ops

Layer = TypeVar("Layer", bound=nn.Linear)
# "auto" lets the op choose between sparse and dense kernels. In a graph, `asp.compile` replaces
# this value by that of its own `kernels` option, which can also force "sparse" or "dense".
_KERNELS = "auto"


class SparsifyingLinear(nn.Linear):
    """The base class of linears that mask one operand to 2:4: the weight, or else the input."""

    _sparsifies_weight: ClassVar[bool]

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            # `nn.TransformerEncoder` may pass a nested tensor. Run each sequence separately.
            return fused_path.map_nested(self.forward, x)
        weight, device, dtype = self.weight, x.device.type, x.dtype
        # Autocast does not apply to asp's op, so the dtype that it would choose is passed in.
        if device != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        elif dtype != weight.dtype:
            raise ValueError(f"the input is {dtype}, but the weight is {weight.dtype}.")
        LINEAR.output_shape(x, weight.shape)  # This raises if the input does not fit the weight.
        # The False is `is_masked`: the operand is still dense, so the op must choose its mask.
        options = (dtype, self._sparsifies_weight, False, _KERNELS)
        return ops.sparsifying_linear(x, weight, self.bias, *options)

    @classmethod
    def from_dense(cls: type[Layer], linear: nn.Module) -> Layer:
        """Return a layer of this class with the Parameters, hooks and training mode of `linear`."""
        return _copy_as(linear, cls)

    @classmethod
    def to_dense(cls, semi_sparse_linear: nn.Linear) -> nn.Linear:
        """Return an `nn.Linear` with the layer's Parameters, hooks and mode. It applies no mask."""
        linear = _copy_as(semi_sparse_linear, nn.Linear)
        # The fused fast path of `nn.TransformerEncoderLayer` never calls its linears' `forward`, so
        # asp turns it off when it puts a sparsifying linear there. An `nn.Linear` can use it again.
        fused_path.enable_fast_path(linear)
        return linear


class SemiSparseLinear(SparsifyingLinear):
    """Computes `F.linear(x, semi_structured_sparsify(weight), bias)`.

    The mask is chosen while the weight is converted to the kernel's format. The output and the
    input's gradient use sparse kernels. The weight stays dense, and all its entries receive a
    gradient, as if no mask had been applied.
    """

    _sparsifies_weight = True


class SemiSparseActivationLinear(SparsifyingLinear):
    """Computes `F.linear(semi_structured_sparsify(x), weight, bias)`.

    The output and the weight's gradient use sparse kernels. The mask is chosen in tiles of four
    tokens by four features, so each token's result depends on its neighbours in the batch.
    """

    _sparsifies_weight = False


def unsupported_reason(layer: nn.Module) -> str | None:
    """Return why `layer` cannot become a sparsifying linear, or None if it can."""
    if not isinstance(layer, nn.Linear):
        return f"it is a {type(layer).__name__}, not an nn.Linear"
    if type(layer).forward is not nn.Linear.forward and not isinstance(layer, SparsifyingLinear):
        return f"{type(layer).__name__} has its own forward"
    if "forward" in vars(layer):
        return "its forward was replaced"
    if nn.utils.parametrize.is_parametrized(layer):
        return "it has a parametrization"
    if nn.parameter.is_lazy(layer.weight):
        return "it is a lazy module. Run one forward pass first"
    return None


def _copy_as(layer: nn.Module, cls: type[Layer]) -> Layer:
    """Return a shallow copy of `layer` that is an instance of `cls`."""
    if (reason := unsupported_reason(layer)) is not None:
        raise TypeError(f"cannot convert the layer to {cls.__name__}: {reason}.")
    converted = cls.__new__(cls)  # Calling `__init__` would advance the random generator.
    for name, value in vars(layer).items():
        vars(converted)[name] = copy.copy(value) if isinstance(value, (dict, set)) else value
    # After `layer.compile()`, the copy would otherwise still run the original layer.
    drop_compiled_call(converted)
    # Carry over asp's own state: the layer's masks, and whether it is excluded from pruning.
    model_state.copy_helper(layer, converted)
    return converted
