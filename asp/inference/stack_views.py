"""The objects that a model's code receives when it reads a packed stack of experts.

A *stack* is one parameter with the weights of all experts of a mixture-of-experts layer. Once it is
*packed*, it exists only in the compact form that asp's kernels read.

A stack is 3D, or *flat*: 2D, with the experts' matrices concatenated. Each architecture indexes,
transposes and multiplies its stacks differently. The views here record the indexing and the
transposes, and send matmuls to the kernels. For any other operation, they unpack the stack into a
temporary dense tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asp._compat.tensors import tree_map_only, without_subclass_functions
from asp.graph.matmuls import matmul_operands
from asp.inference.packed_layers import PackedLayer
from asp.inference.read_only import ReadOnly
from asp.ops.gradients import untrainable
from asp.ops.matmul import experts_matmul

# The tensor methods that `ExpertMatrices` can often answer without unpacking.
_VIEWS = ("__getitem__", "transpose", "view", "float")
_MATMULS = ("linear", "matmul", "__matmul__", "mm", "bmm")
_GROUPED = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")  # The last is transformers' own.


class ExpertMatrices:
    """A view of some experts of a packed stack. It is not a tensor, so that Dynamo can trace it.

    `stack` is the module that holds the packed tensors, and `shape` is the view's shape. `chosen`
    holds the selected experts' indices, or None for all. `inputs_last` says whether the input
    features run along the last dimension of `shape`. `stack.packing` records the original weight's
    shape and its number of experts. `stack.packing.shape[1]` is the number of input features.
    """

    def __init__(
        self, stack: PackedLayer, shape: Sequence[int], chosen: Tensor | None, inputs_last: bool
    ) -> None:
        self._stack, self._chosen, self._inputs_last = stack, chosen, inputs_last
        # The first packed tensor is a parameter, with the original weight's dtype and device.
        self.shape, self._parameter = torch.Size(shape), stack.packed_weight().tensors[0]
        self.dtype, self.device = self._parameter.dtype, self._parameter.device

    @classmethod
    def of(cls, stack: PackedLayer) -> ExpertMatrices:
        """Return the view of the whole stack, in the shape of the original parameter."""
        shape = stack.packing.weight_shape
        return cls(stack, shape, None, stack.input_dim == len(shape) - 1)

    def dense(self) -> Tensor:
        """Unpack the stack, and return the part of it that this view shows."""
        packing = self._stack.packing
        whole = packing.by_expert(self._stack.dense_weight())
        part = whole if self._chosen is None else whole[self._chosen]
        return (part if self._inputs_last else part.mT).reshape(self.shape)

    def __getitem__(self, index: Any) -> Any:
        is_ids = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        if not self._is_whole() or not (type(index) is int or (is_ids and index.dim() < 2)):
            return self.dense()[index]
        if type(index) is int:
            index = torch.tensor(range(self.shape[0])[index], device=self.device)
        shape = (*index.shape, *self.shape[1:])
        return ExpertMatrices(self._stack, shape, index.reshape(-1), self._inputs_last)

    def transpose(self, dim0: int, dim1: int) -> Any:
        rank, (*leading, rows, columns) = len(self.shape), self.shape
        if self._is_flat() or {dim0 % rank, dim1 % rank} != {rank - 2, rank - 1}:
            return self.dense().transpose(dim0, dim1)
        shape = (*leading, columns, rows)
        return ExpertMatrices(self._stack, shape, self._chosen, not self._inputs_last)

    @property
    def T(self) -> Any:
        return self.transpose(0, 1) if len(self.shape) == 2 else self.dense().T

    def view(self, *sizes: Any) -> Any:
        """Like `Tensor.view`. Splitting a 2D stack into its experts needs no unpacking."""
        count, columns = self._stack.packing.experts, self.shape[-1]
        shape = (count, math.prod(self.shape) // (count * columns), columns)
        asked = tuple(sizes[0]) if isinstance(sizes[0], (tuple, list)) else sizes
        if self._is_flat() and asked in (shape, (-1, *shape[1:])):
            return ExpertMatrices(self._stack, shape, None, self._inputs_last)
        return self.dense().view(*sizes)

    def float(self) -> Any:
        return self if self.dtype is torch.float32 else self.dense().float()

    def dim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (y := kernel_matmul(function.__name__, args, kwargs or {})) is not None:
            return y
        args, kwargs = tree_map_only(ExpertMatrices, ExpertMatrices.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    def multiply(self, x: Tensor, inputs_last: bool, ends: Tensor | None = None) -> Tensor | None:
        """Multiply the rows of `x` by the experts, or return None if the kernels cannot.

        `inputs_last` says whether the caller's matmul sums over this view's last dimension. `ends`
        gives the row at which each expert's share of `x` ends, as in a grouped matmul.
        """
        packing, weight = self._stack.packing, self._stack.packed_weight()
        is_batch = len(self.shape) == 3 and ends is None
        if (
            self._is_flat()
            or inputs_last != self._inputs_last
            or x.shape[-1] != packing.shape[1]
            or (is_batch and (x.dim() != 3 or x.shape[0] != self.shape[0]))
        ):
            return None
        # This is [experts, outputs, inputs].
        shape = [packing.experts, packing.outputs, packing.shape[1]]
        with torch.no_grad():
            rows = x.reshape(-1, shape[2]).to(self.dtype)
            y = experts_matmul(rows, list(weight.tensors), weight.format, shape, self._chosen, ends)
        is_cast = torch.is_autocast_enabled("cpu") and ends is None  # Autocast skips `grouped_mm`.
        dtype = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
        # A packed weight has no gradient, so `untrainable` makes a backward pass raise.
        return untrainable(y.view(*x.shape[:-1], shape[1]).to(dtype), x, self._parameter)

    def _is_whole(self) -> bool:
        """Whether this is the whole stack, with one matrix for each expert."""
        return self._chosen is None and len(self.shape) == 3

    def _is_flat(self) -> bool:
        """Whether this is the whole stack, with all experts concatenated into one matrix."""
        return self._chosen is None and len(self.shape) == 2


def kernel_matmul(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Run the torch function `name` on the kernels, or return None if they do not support it."""
    # When Dynamo traces this, a function's `__name__` supports only comparisons. So `name` is
    # replaced by the equal string constant, or by "" if it is not a matmul.
    name = "grouped_mm" if name in _GROUPED else next((n for n in _MATMULS if n == name), "")
    if not name:
        return None
    left, right, bias, options = matmul_operands(name, args, kwargs)
    ends = options.pop("offs", None)  # The offsets at which the groups of a `grouped_mm` end.
    if any(value is not None for value in (bias, *options.values())):
        return None
    if name == "bmm" and isinstance(left, ExpertMatrices) and isinstance(right, Tensor):
        y = left.multiply(right.mT, inputs_last=True)
        return None if y is None else y.mT
    if not isinstance(left, Tensor) or not isinstance(right, ExpertMatrices):
        return None
    if name == "linear" and right.dim() != 2:
        return None
    if name == "grouped_mm" and (ends is None or (left.dim(), right.dim()) != (2, 3)):
        return None
    return right.multiply(left, inputs_last=name == "linear", ends=ends)


class StackView(ReadOnly):
    """Wraps `ExpertMatrices` in a read-only tensor without storage, for eager code."""

    matrices: ExpertMatrices

    @staticmethod
    def of(matrices: ExpertMatrices) -> StackView:
        view = StackView(matrices.dense, matrices.shape, matrices._parameter)
        view.matrices = matrices
        return view

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        operands = [getattr(arg, "matrices", arg) if type(arg) is cls else arg for arg in args]
        if operands and isinstance(operands[0], ExpertMatrices):
            if function == Tensor.T.__get__:  # type: ignore[attr-defined]
                result = operands[0].T
                return cls.of(result) if isinstance(result, ExpertMatrices) else result
            if name in _VIEWS and not kwargs:
                result = getattr(operands[0], name)(*args[1:])
                if isinstance(result, ExpertMatrices):
                    return cls.of(result)
        if (y := kernel_matmul(name, operands, kwargs)) is not None:
            return y
        # Fall back on the base class, whose `__torch_dispatch__` unpacks the stack if the function
        # reads its values.
        with without_subclass_functions():
            return function(*args, **kwargs)
