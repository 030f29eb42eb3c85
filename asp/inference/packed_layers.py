"""Layers that hold only their packed weight. docs/inference.md describes their `state_dict`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp._compat.pickles import pinned
from asp.inference.read_only import ReadOnly
from asp.kernels.image import split_padding
from asp.kernels.packed_ops import packed_convolution, packed_linear, unpacked, untrainable
from asp.kernels.packing import DTYPES, Packed, checked
from asp.masks.checks import holds, infer_pattern
from asp.masks.pattern import Pattern
from asp.model.fused_path import map_nested
from asp.model.mask import Mask

VERSION = 1
_VALUES, _LAYOUT = "weight_values", "weight_layout"
_INDEX_NAMES = ("weight_indices", "weight_counts", "weight_starts")
PACKED_KEYS = (_LAYOUT, *_INDEX_NAMES)  # in a state_dict, beside "weight"


@pinned
@dataclass(frozen=True)
class Packing:
    """Pickled models name this class and its fields, so they must stay loadable."""

    shape: tuple[int, ...]  # as the kernels see it: [outputs, inputs] or [outputs, inputs, h, w]
    weight_shape: tuple[int, ...]
    input_dim: int
    pattern: Pattern | None  # of the mask that unpacking restores
    kept_zeros: Tensor | None  # flat places that the mask keeps although they hold zero

    def mask_of(self, weight: Tensor, name: str) -> Mask | None:
        """The mask of the unpacked weight, if it had one."""
        pattern = self.pattern
        if pattern is None:
            return None
        kept = weight.detach().bool()
        if self.kept_zeros is not None:
            kept.view(-1)[self.kept_zeros] = True
        if not holds(weight, pattern, self.input_dim):  # other weights have been loaded since
            pattern = infer_pattern(weight, self.input_dim) or pattern
        return Mask(kept, pattern, self.input_dim, name)


class PackedLayer(nn.Module):
    """Mixed into a layer's own class, which keeps its attributes, hooks and other methods."""

    packing: Packing
    original: type[nn.Module]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())  # the original classes name it differently
        if x.is_nested:
            return map_nested(self.forward, x)
        if torch.is_autocast_enabled("cpu"):
            return self._guarded(x.to(self._tensors()[0].dtype)).to(torch.get_autocast_dtype("cpu"))
        return self._guarded(x)

    def _guarded(self, x: Tensor) -> Tensor:
        tensors = self._tensors()
        bias: Any = self.bias
        if not torch.is_grad_enabled():
            return self._product(x, tensors, bias)
        with torch.no_grad():
            y = self._product(x, tensors, bias)
        sources = [
            each for each in (x, tensors[0], bias) if each is not None and each.requires_grad
        ]
        return untrainable(y, sources) if sources else y

    @property
    def weight(self) -> Tensor:
        """For parents that look at it, mostly for its dtype. Its values are unpacked on use."""
        if torch.compiler.is_compiling():
            return self.dense_weight()
        return ReadOnly(self.dense_weight, self.packing.weight_shape, self._tensors()[0])

    def dense_weight(self) -> Tensor:
        # By way of the CPU and a kernel's dtype, so that a converted model can still be unpacked.
        values, *indices = self._tensors()
        tensors = [
            values.detach().to(values.dtype if values.dtype in DTYPES else torch.float32),
            *indices,
        ]
        weight = unpacked([each.cpu() for each in tensors], self.packing.shape).to(values)
        if self.packing.input_dim == 0:
            return weight.T.contiguous()
        return weight.reshape(self.packing.weight_shape)

    def packed(self) -> Packed:
        return checked(self.packing.shape, self._tensors())

    def hold(self, values: nn.Parameter, indices: Sequence[Tensor]) -> None:
        self._parameters[_VALUES] = values
        for name, tensor in zip(_INDEX_NAMES, [*indices, None, None], strict=False):
            self._buffers[name] = tensor

    def _tensors(self) -> list[Any]:
        buffers = self._buffers
        if buffers["weight_starts"] is None:
            return [self._parameters[_VALUES], buffers["weight_indices"]]
        return [self._parameters[_VALUES], *[buffers[name] for name in _INDEX_NAMES]]

    def _product(self, x: Tensor, tensors: list[Tensor], bias: Tensor | None) -> Tensor:
        shape = self.packing.shape
        if len(shape) == 2:
            return packed_linear(x, tensors, shape, bias)
        conv: Any = self
        padding = conv.padding
        if conv.padding_mode != "zeros":
            x, padding = F.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode), "valid"
        rank = len(self.packing.weight_shape) - 2
        stride, dilation = ((1, *conv.stride)[-2:], (1, *conv.dilation)[-2:])
        padding, extra = split_padding(
            padding if isinstance(padding, str) else (0, *padding)[-2:], dilation, shape
        )
        added_dims = [-2] * (rank == 1) + [0] * (x.dim() == rank + 1)
        for dim in added_dims:
            x = x.unsqueeze(dim)
        channels_last = not added_dims and x.stride(1) == 1 and not x.is_contiguous()
        x = F.pad(x, extra) if any(extra) else x
        y = packed_convolution(x, tensors, shape, bias, stride, padding, dilation, channels_last)
        for dim in added_dims:
            y = y.squeeze(dim)
        return y

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Under the weight's own key, a model that is not packed fails on the shape. Under another,
        # a lenient loader would keep its random weights.
        destination[prefix + "weight"] = destination.pop(prefix + _VALUES)
        destination[prefix + _LAYOUT] = torch.tensor([VERSION, *self.packing.shape], device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        missing_keys, _, errors = arguments[-3:]
        if any(prefix + name in state_dict for name in ("weight", *PACKED_KEYS)):
            try:
                values, *indices = self._stored(state_dict, prefix).tensors
            except ValueError as error:
                errors.append(f"{prefix}weight: {error}")
                return
            # The sizes depend on the zeros, so the tensors are replaced and not copied into.
            own = self._tensors()[0]
            own.data = values.detach().to(own.dtype, copy=True)
            self.hold(own, [index.clone() for index in indices])
            self.packing = replace(self.packing, kept_zeros=None)
            state_dict = {**state_dict, prefix + _VALUES: own}
            del state_dict[prefix + "weight"], state_dict[prefix + _LAYOUT]
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if prefix + _VALUES in missing_keys:
            missing_keys[missing_keys.index(prefix + _VALUES)] = prefix + "weight"

    def _stored(self, state_dict: Any, prefix: str) -> Packed:
        if prefix + "weight" not in state_dict:
            raise ValueError("the checkpoint holds its indices but not its values.")
        if prefix + _LAYOUT not in state_dict:
            raise ValueError("the model is packed and the checkpoint is not. Load it, then pack.")
        version, *shape = state_dict[prefix + _LAYOUT].tolist()
        if version != VERSION:
            raise ValueError(f"its packed layout has version {version}. Upgrade asp.")
        if tuple(shape) != self.packing.shape:
            raise ValueError(f"it has shape {shape}, and the model {list(self.packing.shape)}.")
        keys = [prefix + name for name in ("weight", *_INDEX_NAMES)]
        return checked(shape, [state_dict[key].contiguous() for key in keys if key in state_dict])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed_layer, (self.original,), self.__getstate__()


@functools.cache
def _packed_class(original: Any) -> Any:
    return type(f"Packed{original.__name__}", (PackedLayer, original), {"original": original})


@pinned
def _new_packed_layer(original: Any) -> PackedLayer:
    return object.__new__(_packed_class(original))


def make_packed(
    layer: nn.Module, packing: Packing, values: nn.Parameter, indices: Sequence[Tensor]
) -> None:
    original: Any = type(layer)
    layer.__class__ = _packed_class(original)
    assert isinstance(layer, PackedLayer)
    del layer._parameters["weight"]
    layer.packing = packing
    layer.hold(values, indices)


def make_plain(layer: PackedLayer, weight: nn.Parameter) -> None:
    del layer._parameters[_VALUES], layer.packing
    for name in _INDEX_NAMES:
        del layer._buffers[name]
    others = dict(layer._parameters)
    layer._parameters.clear()
    layer._parameters.update(weight=weight, **others)  # first again, as optimizers go by position
    layer.__class__ = layer.original  # type: ignore[assignment]


def refuse_packed(model: nn.Module, action: str) -> None:
    if any(isinstance(module, PackedLayer) for module in model.modules()):
        raise ValueError(f"a packed model cannot be {action}. Call asp.unpack(model) first.")
