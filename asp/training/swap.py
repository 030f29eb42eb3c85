"""Swaps a model's linear layers for those that choose a 2:4 mask on every call, and back.

`SemiSparseLinear` masks its weight, and `SemiSparseActivationLinear` masks its input.
`SparsifyingLinear` is the base class of both.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from asp._compat.modules import children_in
from asp._text import did_you_mean
from asp.layers import fused_path
from asp.layers.exclusions import excluded_parameters, load_from_configs
from asp.layers.skips import DefaultSkips, impossible_reason
from asp.masks.pattern import NM
from asp.state.transaction import Transaction
from asp.state.weights import named_modules, unwrap, weights_of
from asp.training.layers import SemiSparseLinear, SparsifyingLinear, unsupported_reason

_Swaps = dict[nn.Module, type[SparsifyingLinear]]  # The new class for each layer.
_READ_BY_ATTENTION = "MultiheadAttention reads its weight and never calls it"


def swap_linear_with_semi_sparse_linear(
    model: nn.Module, config: Mapping[str, type[nn.Linear]] | None = None, current: str = ""
) -> None:
    """Replace linear layers in place. They keep their Parameters, so optimizers stay valid.

    If the call raises an error, the model is unchanged.

    Args:
        model: The module that holds the layers.
        config: Maps a layer's name to `SemiSparseLinear` or `SemiSparseActivationLinear`. Without
            it, every `nn.Linear` that `prune_model` would prune becomes a `SemiSparseLinear`,
            unless it is lazy, is parametrized or has its own `forward`.
        current: If `model` is a submodule, and the names in `config` are relative to a larger
            model, the name of `model` in that larger model.

    >>> model = nn.Sequential(nn.Linear(8, 4))
    >>> swap_linear_with_semi_sparse_linear(model, {"0": SemiSparseLinear})
    >>> model[0]
    SemiSparseLinear(in_features=8, out_features=4, bias=True)
    """
    model = unwrap(model)
    _refuse_bare_layer(model, nn.Linear, "SemiSparseLinear.from_dense(layer)")
    chosen = _default_layers(model) if config is None else _named_layers(model, config, current)
    with Transaction(model):  # This restores the model if the block raises.
        _replace(model, {layer: cls.from_dense(layer) for layer, cls in chosen.items()})


def swap_semi_sparse_linear_with_linear(model: nn.Module, current: str = "") -> None:
    """Turn each swapped layer back into an `nn.Linear`, in place and with the same Parameters.

    `current` is accepted for compatibility with torchao, and has no effect.
    """
    model = unwrap(model)
    _refuse_bare_layer(model, SparsifyingLinear, "SemiSparseLinear.to_dense(layer)")
    layers = (layer for layer in model.modules() if isinstance(layer, SparsifyingLinear))
    with Transaction(model):
        _replace(model, {layer: layer.to_dense(layer) for layer in layers})


def _refuse_bare_layer(model: nn.Module, cls: type[nn.Module], alternative: str) -> None:
    """Raise if the model is itself a `cls` layer, which has no parent to be replaced in."""
    if isinstance(model, cls):
        raise ValueError(f"a single layer cannot be swapped in place. Use {alternative}.")


def _default_layers(model: nn.Module) -> _Swaps:
    """Choose each `nn.Linear` that can be swapped and that `prune_model` would prune to 2:4."""
    # Leave out the layers that the user excluded from pruning, also by way of a transformers
    # config, and those that asp skips by default, such as output heads.
    load_from_configs(model)
    excluded, defaults, pattern = excluded_parameters(), DefaultSkips(model), NM(2, 4)
    # `nn.MultiheadAttention` reads the weight of its `out_proj`, and never calls that layer.
    uncalled = fused_path.read_by_attention(model)
    # A slot is a module attribute that holds the weight. The 1 is a linear weight's input
    # dimension. Each `reason` function returns why to leave the layer alone, or None.
    chosen: _Swaps = {
        slot.module: SemiSparseLinear
        for weight in weights_of(model)
        for slot in weight.slots
        if slot.attribute == "weight"
        and not (isinstance(slot.module, SparsifyingLinear) or slot.module in uncalled)
        and not (unsupported_reason(slot.module) or id(weight.tensor) in excluded)
        and not (impossible_reason(weight, 1, pattern) or defaults.reason(weight, 1, pattern))
    }
    if not chosen and not any(isinstance(layer, SparsifyingLinear) for layer in model.modules()):
        raise ValueError(
            f"nothing to swap in {type(model).__name__}: it has no plain nn.Linear that "
            "asp.prune_model would prune. Name the layers in `config`."
        )
    return chosen


def _named_layers(model: nn.Module, config: Mapping[str, type[nn.Linear]], current: str) -> _Swaps:
    """Look up the layers that `config` names, and raise for any that cannot be swapped."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must map names to layer classes, got {type(config).__name__}.")
    modules = dict(named_modules(model, current))
    uncalled, chosen = fused_path.read_by_attention(model), {}
    for name, cls in config.items():
        if not (isinstance(cls, type) and issubclass(cls, SparsifyingLinear)):
            raise TypeError(
                f"config[{name!r}] must be SemiSparseLinear or SemiSparseActivationLinear, "
                f"got {cls!r}."
            )
        if name not in modules:
            if current and not str(name).startswith(f"{current}."):
                continue  # The layer is in another part of the larger model.
            linears = [known for known, layer in modules.items() if isinstance(layer, nn.Linear)]
            hint = did_you_mean(str(name), linears, cutoff=0.3)
            raise ValueError(f"{name!r} matches no layer of {type(model).__name__}.{hint}")
        layer = modules[name]
        if reason := unsupported_reason(layer) or (layer in uncalled and _READ_BY_ATTENTION):
            raise ValueError(f"{name!r} cannot be swapped: {reason}.")
        chosen[layer] = cls
    return chosen


def _replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Put each replacement wherever its original is a child of a module in `model`."""
    for parent in list(model.modules()):
        for name, child in list(children_in(parent).items()):
            if child is not None and child in replacements:
                new = children_in(parent)[name] = replacements[child]
                if isinstance(parent, nn.TransformerEncoderLayer) and type(new) is not nn.Linear:
                    # The encoder layer's fused fast path would bypass the new `forward`.
                    fused_path.disable_fast_path(new)
