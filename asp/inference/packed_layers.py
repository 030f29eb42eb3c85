"""Linears, convolutions and embeddings that hold a packed weight in place of a dense one.

A *packed* weight is a few compact tensors, in one of the formats of formats/table.py, which asp's
CPU kernels read directly. The layer's `Packing` holds what else is needed to restore the dense
weight and its *mask*, the record of which entries are pruned. In a `state_dict`, the LAYOUT entry
gives the format and the shape, and the MASK entry gives the mask's pattern.

A *sparse* format stores only the kept entries, and a *dense* one stores all of them. A kernel call
takes a `Geometry`, which is `LINEAR` or a convolution's parameters, and an `Epilogue`: the bias.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp._compat.modules import buffers_in, explicit_padding, parameters_in
from asp._compat.pickles import keep_pickle_path
from asp.backends.backend import Backend
from asp.backends.cpu import CPU
from asp.backends.matmul import LINEAR, Epilogue, Geometry, as_images, convolution_geometry
from asp.formats import table, unnamed
from asp.formats.format import PackedWeight
from asp.formats.panels import DTYPES
from asp.inference.packed_state import (
    BUFFER_NAMES,
    LAYOUT,
    MASK,
    PACKED_KEYS,
    layout_tensor,
    read_weight,
)
from asp.inference.packing import Packing
from asp.inference.read_only import READ_ONLY_MESSAGE, ReadOnly, read_only
from asp.layers.fused_path import map_nested
from asp.masks.checks import infer_clear_pattern
from asp.ops.gradients import refuse_training, untrainable
from asp.state.mask import Mask
from asp.state.packed import PackedLayerBase, PackedLayerInfo
from asp.state.runs import Run
from asp.state.weights import Weight, weights_of

_PARAMETER = "weight_values"  # The format's first tensor. In a `state_dict` its key is "weight".
_BACKEND: Backend = CPU  # Only the CPU runs the stored formats directly.


class PackedLayer(PackedLayerBase):
    """A mixin for a layer's original class. The layer keeps its attributes, hooks and methods."""

    packing: Packing
    original: type[nn.Module]  # The layer's class before packing.
    weight_format: str  # The format's name.

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # Layer classes name their one argument differently, so any keyword is accepted.
        (x,) = (*args, *kwargs.values()) if kwargs else args
        if x.is_nested:
            return map_nested(self.forward, x)
        weight = self.packed_weight()
        bias: Any = self._parameters.get("bias")  # This avoids the slow `nn.Module.__getattr__`.
        bias = self.bias if bias is None else bias
        is_linear = len(weight.shape) == 2
        is_traced_with_grad = torch.is_grad_enabled() and torch.compiler.is_compiling()
        if is_linear and not is_traced_with_grad and not torch.is_autocast_enabled("cpu"):
            # The usual case is kept short, because a small layer's kernel takes microseconds.
            y = _BACKEND.run_linear(x, weight, bias)
            # The op has no gradient, about which torch's backward would only warn. Make it raise.
            if y.requires_grad:
                y.grad_fn.register_prehook(refuse_training)  # type: ignore[union-attr]
            return y
        with torch.no_grad():
            y = _run(x, weight, LINEAR, bias) if is_linear else self._convolve(x, weight, bias)
        return untrainable(y, x, weight.tensors[0], bias)  # A backward pass through y raises.

    @property
    def weight(self) -> Tensor:
        """A read-only view, unpacked when its values are used. Most callers only want its dtype."""
        if torch.compiler.is_compiling():
            # This op is a clone that `asp.compile` finds in the graph, to refuse writes to it.
            return read_only(self.dense_weight())
        return ReadOnly(self.dense_weight, self.packing.weight_shape, self._values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY_MESSAGE)
        super().__setattr__(name, value)

    @property
    def input_dim(self) -> int:
        """The dimension of the dense weight that the matmul sums over."""
        return self.packing.input_dim

    @property
    def is_quantized(self) -> bool:
        return table.format_named(self.weight_format).is_quantized

    @property
    def _values(self) -> Tensor:
        return self._parameters[_PARAMETER]  # type: ignore[return-value]

    def packed_weight(self) -> PackedWeight:
        tensors: list[Any] = [self._parameters[_PARAMETER]]
        for name in BUFFER_NAMES[self.weight_format]:
            tensors.append(self._buffers[name])
        return PackedWeight(self.weight_format, tensors, self.packing.shape)

    def dense_weight(self) -> Tensor:
        """Unpack the weight into a new tensor with the original shape."""
        return self.packing.dense(self.readable_weight()).to(self._values)

    def readable_weight(self) -> PackedWeight:
        """The packed weight on the CPU and in a supported dtype, even after `model.to(...)`."""
        values, *others = self.packed_weight().tensors
        values = values.detach().to(values.dtype if values.dtype in DTYPES else torch.float32)
        tensors = [tensor.cpu() for tensor in (values, *others)]
        return PackedWeight(self.weight_format, tensors, self.packing.shape)

    def mask(self, name: str) -> Mask | None:
        """Rebuild the weight's mask, or return None if it had none. `name` is for messages."""
        return self.packing.mask(self.readable_weight(), name)

    def contents(self) -> PackedLayerInfo:
        """Return what `asp.summary` shows: the kept entries, the dtype, the kernel and why."""
        format = table.format_named(self.weight_format)
        kept, pattern = self.packing.kept(self.readable_weight()), self.packing.pattern
        reason = "quantized" if format.is_quantized else "packed"
        if self.packing.note:
            reason += f" to {format.number_format}, because {self.packing.note}"
        # `number_format` names a quantized format's integer type, and is unset for a float format.
        if format.number_format and not format.is_sparse:
            # If no mask was recorded, look for a pattern in the zeros. The weight counts as pruned
            # only if at least 10% of it is zero.
            pattern = pattern or infer_clear_pattern(self.dense_weight(), self.input_dim)
            if pattern is None:
                kept.fill_(True)  # The weight is dense, and its zeros come from rounding.
            else:
                densest = table.densest_sparse_pattern(format.number_format)
                reason += (
                    f"; the sparse {format.number_format} kernels keep at most {densest.n} of "
                    f"every {densest.m} entries, and it is {pattern}"
                )
        dtype = format.number_format or str(self._values.dtype).removeprefix("torch.")
        return PackedLayerInfo(kept, dtype, Run(_BACKEND.kernel_name(format.name), reason))

    def forget_mask(self) -> None:
        """Drop the record of the mask, so that unpacking gives a weight without one."""
        # `kept_zeros` lists the kept entries that are zero, and so look pruned in the packed form.
        self.packing = replace(self.packing, pattern=None, kept_zeros=None)

    def set_packed_weight(self, weight: PackedWeight) -> None:
        """Store the weight's first tensor as the layer's parameter, and the others as buffers."""
        for name in PACKED_KEYS:
            self._buffers.pop(name, None)
        self.weight_format = weight.format
        self._parameters[_PARAMETER] = weight.tensors[0]  # type: ignore[assignment]
        self._buffers.update(zip(BUFFER_NAMES[weight.format], weight.tensors[1:], strict=True))

    def _convolve(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        conv = cast(Any, self)
        padding, rank = conv.padding, len(self.packing.weight_shape) - 2
        if conv.padding_mode != "zeros":
            x, padding = F.pad(x, explicit_padding(conv), conv.padding_mode), "valid"
        channels_last = x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()
        options = (conv.stride, padding, conv.dilation)
        geometry, extra_padding = convolution_geometry(weight.shape, *options, channels_last)
        convolve = functools.partial(_run, weight=weight, geometry=geometry, bias=bias)
        # The kernel takes a batch of 2D images. The flags say whether x is 1D, and is batched.
        return as_images(x, rank == 1, x.dim() > rank + 1, extra_padding, convolve)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The values are saved under the key "weight" on purpose: loading them into a model that is
        # not packed then fails on the shape. Under any other key, a non-strict load would silently
        # keep that model's random weights.
        destination[prefix + "weight"] = destination.pop(prefix + _PARAMETER)
        destination[prefix + LAYOUT] = layout_tensor(self.packed_weight())
        if self.packing.pattern is not None:
            destination[prefix + MASK] = self.packing.stored_mask()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        missing_keys, _, errors = arguments[-3:]
        if any(prefix + name in state_dict for name in ("weight", *PACKED_KEYS)):
            try:
                stored = read_weight(state_dict, prefix, self.packing.shape)
                if isinstance(self, nn.Embedding) and stored.format not in table.QUANTIZED:
                    raise ValueError("the model is quantized and the checkpoint is not")
                if (mask := state_dict.get(prefix + MASK)) is not None:
                    packing = self.packing.with_stored_mask(mask)
                else:
                    # Derive the mask from the loaded tensors. For a dense format, keep the current
                    # mask if the loaded values are zero wherever it prunes.
                    packing = self.packing.without_stored_mask(self.packed_weight(), stored)
            except ValueError as error:
                errors.append(f"{prefix}weight: {str(error).rstrip('.')}.")
                return
            parameter, (values, *others) = self._values, stored.tensors
            parameter.data = values.detach().to(parameter.dtype, copy=True)
            # Give the layer buffers of the right sizes. `super()` then copies the values in.
            current = (self._buffers.get(name) for name in BUFFER_NAMES[stored.format])
            buffers = map(_buffer_for, others, current)
            self.set_packed_weight(stored._replace(tensors=[parameter, *buffers]))
            self.packing = replace(packing, note="")
            state_dict = {**state_dict, prefix + _PARAMETER: parameter}
            for name in ("weight", LAYOUT, MASK):
                state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if prefix + _PARAMETER in missing_keys:
            missing_keys[missing_keys.index(prefix + _PARAMETER)] = prefix + "weight"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Early pickles lack the format's name, so it is inferred from the buffers that they hold.
        name = state.get("weight_format") or unnamed.format_name(
            lambda tensor: state["_buffers"].get(f"weight_{tensor}") is not None
        )
        super().__setstate__({**state, "weight_format": table.kernel_format(name).name})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed_layer, (self.original,), self.__getstate__()


def _run(x: Tensor, weight: PackedWeight, geometry: Geometry, bias: Tensor | None) -> Tensor:
    """Run the kernel in the weight's dtype. Under autocast, return the result in autocast's."""
    if not torch.is_autocast_enabled("cpu"):
        return _BACKEND.run(x, weight, geometry, Epilogue(bias=bias))
    y = _BACKEND.run(x.to(weight.tensors[0].dtype), weight, geometry, Epilogue(bias=bias))
    return y.to(torch.get_autocast_dtype("cpu"))


def _buffer_for(loaded: Tensor, current: Tensor | None) -> Tensor:
    """Return the buffer that `loaded` will be copied into.

    The current buffer is reused if it has the right size, which keeps tied layers tied. Its size
    can be wrong because a packed tensor's size depends on the format and on where the zeros are.
    """
    if current is None or current.is_meta or current.is_inference():
        return loaded.clone()
    fits = (current.shape, current.dtype) == (loaded.shape, loaded.dtype)
    return current if fits else loaded.clone()


class _QuantizedLookup(nn.Embedding):
    """Replaces `nn.Embedding.forward` by a look-up that dequantizes only the requested rows.

    It is a base class, so it also serves a subclass that calls `super().forward` and scales the
    result.
    """

    def forward(self: Any, input: Tensor) -> Tensor:
        weight = self.packed_weight()
        return untrainable(table.QUANTIZED[weight.format].rows(weight, input), weight.tensors[0])


@functools.cache
def _packed_class(original: Any) -> Any:
    """Return the subclass of a layer's class that holds a packed weight, such as `PackedLinear`."""
    bases: tuple[type, ...] = (PackedLayer, original)
    members = {"original": original}
    if issubclass(original, nn.Embedding):
        bases = (*(bases[:1] if original is nn.Embedding else bases), _QuantizedLookup)
        is_overridden = original.forward is not nn.Embedding.forward
        members["forward"] = (original if is_overridden else _QuantizedLookup).forward
    return type(f"Packed{original.__name__}", bases, members)


@keep_pickle_path  # Pickles keep naming it by the module path of asp's first release.
def _new_packed_layer(original: Any) -> PackedLayer:
    """Pickles call this function, because the packed classes are created at run time."""
    return object.__new__(_packed_class(original))


def packed_weights(model: nn.Module) -> list[Weight]:
    """Return each packed weight's parameter, with the (module, attribute) `slots` that hold it."""
    return [
        weight
        for weight in weights_of(model)
        if isinstance(weight.slots[0].module, PackedLayer)
        and weight.slots[0].attribute == _PARAMETER
    ]


def make_packed(layer: nn.Module, packing: Packing, weight: PackedWeight) -> None:
    """Turn a layer into a `PackedLayer` in place, or give a packed layer a new weight."""
    if not isinstance(layer, PackedLayer):
        original: Any = type(layer)
        layer.__class__ = _packed_class(original)
        del parameters_in(layer)["weight"]
    assert isinstance(layer, PackedLayer)
    layer.packing = packing
    layer.set_packed_weight(weight)


def make_plain(layer: PackedLayer, weight: nn.Parameter) -> None:
    """Undo `make_packed`: restore the layer's original class, with this dense weight."""
    del parameters_in(layer)[_PARAMETER], layer.packing, layer.weight_format
    for name in PACKED_KEYS:
        buffers_in(layer).pop(name, None)
    others = dict(parameters_in(layer))
    parameters_in(layer).clear()
    # The weight comes first again, because an optimizer's state identifies parameters by position.
    parameters_in(layer).update(weight=weight, **others)
    layer.__class__ = layer.original  # type: ignore[assignment]
