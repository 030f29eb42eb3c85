"""The registry of layer types whose weights asp can find without tracing the model.

For each type, it records which parameters are weights, and their "input dimension": the one that
the layer's matmul sums over, and along which n:m groups run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from asp.layers.experts import stacks_of

MaskFn = Callable[..., Tensor]


@dataclass(frozen=True)
class LayerSpec:
    """How to prune one type of layer. See `add_supported_layer` for the fields."""

    weights: Mapping[str, int]
    mask_fn: MaskFn | None = None


_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_registry: dict[type[nn.Module] | str, LayerSpec] = {
    **dict.fromkeys((nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d), LayerSpec({"weight": 1})),
    **dict.fromkeys(_TRANSPOSED_CONVOLUTIONS, LayerSpec({"weight": 0})),
    nn.MultiheadAttention: LayerSpec(dict.fromkeys(_ATTENTION_WEIGHTS, 1)),
    "transformers.pytorch_utils.Conv1D": LayerSpec({"weight": 0}),  # GPT-2's transposed linear.
}


def add_supported_layer(
    layer: type[nn.Module] | str,
    *,
    weights: Mapping[str, int] | None = None,
    mask_fn: MaskFn | None = None,
) -> None:
    """Register a type of layer for pruning, in every model of this process.

    Args:
        layer: A module type or its class name. Subclasses are included, and the most specific
            entry wins.
        weights: Maps parameter names to the dimension that the layer's matmul sums over.
            The default is `{"weight": 1}`.
        mask_fn: Replaces the n:m algorithm. `mask_fn(scores, *, n, m)` takes the importance of each
            entry, as an [out, in] matrix. It returns a mask of that shape, of booleans or zeros
            and ones, which asp validates.
    """
    if not (layer and isinstance(layer, str)) and not is_module_type(layer):
        raise TypeError(f"layer must be an nn.Module type or its class name, got {layer!r}.")
    weights = {"weight": 1} if weights is None else weights
    items = weights.items() if isinstance(weights, Mapping) else ()
    if not items or not all(isinstance(name, str) and type(dim) is int for name, dim in items):
        raise TypeError(
            "weights must map parameter names to their input dimension, "
            f"such as {{'weight': 1}}, got {weights!r}."
        )
    if mask_fn is not None and not callable(mask_fn):
        raise TypeError(f"mask_fn must be a function (scores, *, n, m), got {mask_fn!r}.")
    _registry[layer] = LayerSpec(dict(weights), mask_fn)


def remove_supported_layer(layer: type[nn.Module] | str) -> None:
    """Remove a type of layer from the registry. Tracing may still find such a layer's weights."""
    if layer not in _registry:
        known = ", ".join(getattr(key, "__name__", repr(key)) for key in _registry)
        raise ValueError(
            f"{layer!r} is not a registered layer. The registered layers are: {known}."
        )
    del _registry[layer]


def spec_for(module: nn.Module) -> LayerSpec | None:
    """Return the registry's most specific entry for the module, or None if asp does not know it.

    transformers' mixture-of-experts layers, which stack all experts in one parameter, need no
    entry. `stacks_of` gives the name and the input dimension of each such parameter.
    """
    for cls in type(module).__mro__:
        for key in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}", cls):
            if key in _registry:
                return _registry[key]
    return LayerSpec(stacks) if (stacks := stacks_of(module)) else None


def is_module_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)
