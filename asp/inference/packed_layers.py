"""Layers that hold only their packed weight. docs/formats.md describes their `state_dict`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp._compat.modules import buffers_in, own_padding, parameters_in
from asp._compat.pickles import pinned
from asp.backends.cpu import CPU
from asp.backends.matmul import Epilogue, Geometry, as_images, split_padding
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import DTYPES
from asp.formats.table import DENSE_INT8, INT8, WITH_KERNELS
from asp.inference.packing import Packing
from asp.inference.read_only import REFUSAL, ReadOnly, read_only
from asp.layers.fused_path import map_nested
from asp.masks.checks import evident_pattern
from asp.ops.gradients import refuse_training, untrainable
from asp.state.mask import Mask
from asp.state.packed import Contents, Packed
from asp.state.runs import Run
from asp.state.weights import Weight, weights_of

_VALUES, _LAYOUT, _MASK = "weight_values", "weight_layout", "weight_mask"
# A format's first tensor is a parameter, and its others are buffers. Their names tell the format.
# In int8 that parameter is the ranges, so it has the model's dtype in every format.
_BUFFERS = {
    name: tuple(f"weight_{each}" for each in format.tensor_names[1:])
    for name, format in WITH_KERNELS.items()
}
_VERSIONS = {name: 2 if name in INT8 else 1 for name in WITH_KERNELS}  # of the packed layout
_BUFFER_KEYS = tuple(dict.fromkeys(key for keys in _BUFFERS.values() for key in keys))
PACKED_KEYS = (_LAYOUT, _MASK, *_BUFFER_KEYS)  # in a `state_dict`, beside "weight"


class PackedLayer(Packed):
    """Mixed into a layer's own class, which keeps its attributes, hooks and other methods."""

    packing: Packing
    original: type[nn.Module]
    weight_format: str

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values()) if kwargs else args  # each class has its own name for it
        if x.is_nested:
            return map_nested(self.forward, x)
        tensors, shape = self._tensors(), self.packing.shape
        bias: Any = self._parameters.get("bias")
        bias = self.bias if bias is None else bias  # `nn.Module.__getattr__` is slow
        if (
            len(shape) == 2
            and not torch.is_autocast_enabled("cpu")
            and not (torch.is_grad_enabled() and torch.compiler.is_compiling())
        ):
            # The usual case. For a small layer, a few more Python calls cost as much as the kernel.
            y = WITH_KERNELS[self.weight_format].linear(x, *tensors, bias, *shape, "none")
            if y.requires_grad:  # torch gives an op without a gradient a node that only warns
                y.grad_fn.register_prehook(refuse_training)
            return y
        sources = [
            each for each in (x, tensors[0], bias) if each is not None and each.requires_grad
        ]
        with torch.no_grad():
            y = self._product(x, bias)
        return untrainable(y, sources) if sources and torch.is_grad_enabled() else y

    @property
    def weight(self) -> Tensor:
        """For parents that look at it, mostly for its dtype. Its values are unpacked on use."""
        if torch.compiler.is_compiling():
            return read_only(self.dense_weight())
        return ReadOnly(self.dense_weight, self.packing.weight_shape, self._tensors()[0])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(REFUSAL)
        super().__setattr__(name, value)

    @property
    def input_dim(self) -> int:
        return self.packing.input_dim

    def packed_weight(self) -> PackedWeight:
        return PackedWeight(self.weight_format, self._tensors(), self.packing.shape)

    @property
    def is_quantized(self) -> bool:
        return self.weight_format in INT8

    def dense_weight(self) -> Tensor:
        return self.packing.dense(self.readable_weight()).to(self._tensors()[0])

    def readable_weight(self) -> PackedWeight:
        """On the CPU and in a kernel's dtype, so that a converted model can still be unpacked."""
        values, *others = self._tensors()
        readable = values.detach().to(values.dtype if values.dtype in DTYPES else torch.float32)
        tensors = [each.cpu() for each in (readable, *others)]
        return PackedWeight(self.weight_format, tensors, self.packing.shape)

    def mask(self, name: str) -> Mask | None:
        return self.packing.mask(self.readable_weight(), name)

    def contents(self) -> Contents:
        kept, pattern = self.packing.kept(self.readable_weight()), self.packing.pattern
        reason = "quantized" if self.is_quantized else "packed"
        if self.weight_format == DENSE_INT8.name:
            pattern = pattern or evident_pattern(kept.half(), self.input_dim)
            if pattern is None:
                kept.fill_(True)  # its zeros come from rounding
            else:
                reason += f"; only 2:4, 4:8 and 8:16 have sparse int8 kernels, and it is {pattern}"
        dtype = torch.int8 if self.is_quantized else self._tensors()[0].dtype
        return Contents(kept, dtype, Run(CPU.kernel_name(self.weight_format), reason))

    def forget_mask(self) -> None:
        self.packing = replace(self.packing, pattern=None, kept_zeros=None)

    def hold(self, weight: PackedWeight) -> None:
        """Its values must be a Parameter."""
        for name in PACKED_KEYS:
            self._buffers.pop(name, None)
        self.weight_format, self._parameters[_VALUES] = weight.format, weight.tensors[0]  # type: ignore[assignment]
        self._buffers.update(zip(_BUFFERS[weight.format], weight.tensors[1:], strict=True))

    def _tensors(self) -> list[Any]:
        tensors = [self._parameters[_VALUES]]
        for name in _BUFFERS[self.weight_format]:
            tensors.append(self._buffers[name])  # type: ignore[arg-type]
        return tensors

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight, conv = self.packed_weight(), cast(Any, self)
        if len(weight.shape) == 2:
            return _run(x, weight, Geometry(), bias)
        padding, rank = conv.padding, len(self.packing.weight_shape) - 2
        if conv.padding_mode != "zeros":
            x, padding = F.pad(x, own_padding(conv), conv.padding_mode), "valid"
        stride, dilation = ((1, *conv.stride)[-2:], (1, *conv.dilation)[-2:])
        padding, extra = split_padding(
            padding if isinstance(padding, str) else (0, *padding)[-2:], dilation, weight.shape
        )
        channels_last = x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()
        geometry = Geometry(stride, padding, dilation, channels_last)
        return as_images(
            x, rank == 1, x.dim() > rank + 1, extra, lambda x: _run(x, weight, geometry, bias)
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Under the weight's own key, a model that is not packed fails on the shape. Under another,
        # a lenient loader would keep its random weights.
        destination[prefix + "weight"] = destination.pop(prefix + _VALUES)
        layout = [_VERSIONS[self.weight_format], *self.packing.shape]
        destination[prefix + _LAYOUT] = torch.tensor(layout, device="cpu")
        if self.packing.pattern is not None:
            destination[prefix + _MASK] = self.packing.stored_mask()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        missing_keys, _, errors = arguments[-3:]
        if any(prefix + name in state_dict for name in ("weight", *PACKED_KEYS)):
            try:
                stored = self._stored(state_dict, prefix)
                if (mask := state_dict.get(prefix + _MASK)) is not None:
                    packing = self.packing.with_stored_mask(mask)
                else:
                    packing = self.packing.carried_over(self.packed_weight(), stored)
            except ValueError as error:
                errors.append(f"{prefix}weight: {error}")
                return
            own, (values, *others) = self._tensors()[0], stored.tensors
            own.data = values.detach().to(own.dtype, copy=True)
            held = (self._buffers.get(name) for name in _BUFFERS[stored.format])
            self.hold(stored._replace(tensors=[own, *map(_room_for, others, held)]))
            self.packing = packing
            state_dict = {**state_dict, prefix + _VALUES: own}
            del state_dict[prefix + "weight"], state_dict[prefix + _LAYOUT]
            state_dict.pop(prefix + _MASK, None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if prefix + _VALUES in missing_keys:
            missing_keys[missing_keys.index(prefix + _VALUES)] = prefix + "weight"

    def _stored(self, state_dict: Any, prefix: str) -> PackedWeight:
        if prefix + "weight" not in state_dict:
            raise ValueError("the checkpoint holds its indices but not its values.")
        if prefix + _LAYOUT not in state_dict:
            raise ValueError("the model is packed and the checkpoint is not. Load it, then pack.")
        version, *shape = state_dict[prefix + _LAYOUT].tolist()
        if version not in _VERSIONS.values():
            raise ValueError(f"its packed layout has version {version}. Upgrade asp.")
        format = _format_with([name for name in _BUFFER_KEYS if prefix + name in state_dict])
        if version != _VERSIONS[format]:
            raise ValueError(
                f"its packed layout has version {version}, and other tensors than that."
            )
        if tuple(shape) != self.packing.shape:
            raise ValueError(f"it has shape {shape}, and the model {list(self.packing.shape)}.")
        if isinstance(self, nn.Embedding) and format not in INT8:
            raise ValueError("the model is quantized and the checkpoint is not.")
        tensors = [state_dict[prefix + name].contiguous() for name in ("weight", *_BUFFERS[format])]
        table.check(weight := PackedWeight(format, tensors, tuple(shape)))
        return weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        held = [name for name in PACKED_KEYS if state["_buffers"].get(name) is not None]
        super().__setstate__({"weight_format": _format_with(held), **state})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed_layer, (self.original,), self.__getstate__()


def _run(x: Tensor, weight: PackedWeight, geometry: Geometry, bias: Tensor | None) -> Tensor:
    if not torch.is_autocast_enabled("cpu"):
        return CPU.run(x, weight, geometry, Epilogue(bias=bias))
    y = CPU.run(x.to(weight.tensors[0].dtype), weight, geometry, Epilogue(bias=bias))
    return y.to(torch.get_autocast_dtype("cpu"))


def _room_for(loaded: Tensor, held: Tensor | None) -> Tensor:
    """Sizes may depend on the zeros. Where they agree, copying keeps tied layers tied."""
    if held is None or held.is_meta or held.is_inference():
        return loaded.clone()
    return held if (held.shape, held.dtype) == (loaded.shape, loaded.dtype) else loaded.clone()


def _format_with(buffers: Sequence[str]) -> str:
    return table.named_by([each.removeprefix("weight_") for each in buffers])


class _LookUp(nn.Embedding):
    """Stands below a subclass of `nn.Embedding`, so that one which scales its rows still does."""

    def forward(self: Any, input: Tensor) -> Tensor:
        weight = self.packed_weight()
        rows, ranges = INT8[weight.format].rows(weight, input), weight.tensors[0]
        is_trained = ranges.requires_grad and torch.is_grad_enabled()
        return untrainable(rows, [ranges]) if is_trained else rows


@functools.cache
def _packed_class(original: Any) -> Any:
    bases, members = (PackedLayer, original), {"original": original}
    if issubclass(original, nn.Embedding):
        bases = (PackedLayer, *[original] * (original is not nn.Embedding), _LookUp)  # type: ignore[assignment]
        is_plain = original.forward is nn.Embedding.forward
        members["forward"] = (_LookUp if is_plain else original).forward
    return type(f"Packed{original.__name__}", bases, members)


@pinned
def _new_packed_layer(original: Any) -> PackedLayer:
    return object.__new__(_packed_class(original))


def packed_weights(model: nn.Module) -> list[Weight]:
    """Each packed weight's parameter, and the layers that share it."""
    return [
        weight
        for weight in weights_of(model)
        if isinstance(weight.places[0].module, PackedLayer)
        and weight.places[0].attribute == _VALUES
    ]


def make_packed(layer: nn.Module, packing: Packing, weight: PackedWeight) -> None:
    if not isinstance(layer, PackedLayer):
        original: Any = type(layer)
        layer.__class__ = _packed_class(original)
        del parameters_in(layer)["weight"]
    assert isinstance(layer, PackedLayer)
    layer.packing = packing
    layer.hold(weight)


def make_plain(layer: PackedLayer, weight: nn.Parameter) -> None:
    del parameters_in(layer)[_VALUES], layer.packing, layer.weight_format
    for name in PACKED_KEYS:
        buffers_in(layer).pop(name, None)
    others = dict(parameters_in(layer))
    parameters_in(layer).clear()
    parameters_in(layer).update(weight=weight, **others)  # first again: optimizers go by position
    layer.__class__ = layer.original  # type: ignore[assignment]
