"""Swap a model's linear layers for sparsifying ones, and back."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

from torch import nn

from asp._compat.modules import children_in
from asp.layers import fused_path
from asp.layers.exclusions import excluded_parameters, load_from_configs
from asp.layers.skips import DefaultSkips, impossible
from asp.masks.pattern import NM
from asp.state.transaction import Transaction
from asp.state.weights import named_modules, unwrap, weights_of
from asp.training.layers import SemiSparseLinear, SparsifyingLinear, unsupported_reason

_READ_BY_ATTENTION = "MultiheadAttention reads its weight and never calls it"


def swap_linear_with_semi_sparse_linear(
    model: nn.Module, config: Mapping[str, type[nn.Linear]] | None = None, current: str = ""
) -> None:
    """Replace linear layers in place. They keep their Parameters, so an optimizer carries on.

    A call that raises changes nothing.

    Args:
        model: The module that holds the layers.
        config: Maps a layer's name to `SemiSparseLinear` or `SemiSparseActivationLinear`. Without
            it, every plain `nn.Linear` that `prune_model` would prune becomes the former.
        current: The name of `model` within the names of `config`, if it is part of a larger one.

    >>> model = nn.Sequential(nn.Linear(8, 4))
    >>> swap_linear_with_semi_sparse_linear(model, {"0": SemiSparseLinear})
    >>> model[0]
    SemiSparseLinear(in_features=8, out_features=4, bias=True)
    """
    model = unwrap(model)
    _require_parent(model, nn.Linear, "SemiSparseLinear.from_dense(layer)")
    chosen = _eligible(model) if config is None else _named(model, config, current)
    with Transaction(model):
        _replace(model, {layer: cls.from_dense(layer) for layer, cls in chosen.items()})


def swap_semi_sparse_linear_with_linear(model: nn.Module, current: str = "") -> None:
    """Undo the swap, in place and with the same Parameters. `current` has no effect."""
    model = unwrap(model)
    _require_parent(model, SparsifyingLinear, "SemiSparseLinear.to_dense(layer)")
    layers = (each for each in model.modules() if isinstance(each, SparsifyingLinear))
    with Transaction(model):
        _replace(model, {layer: layer.to_dense(layer) for layer in layers})


def _require_parent(model: nn.Module, cls: type[nn.Module], remedy: str) -> None:
    if isinstance(model, cls):
        raise ValueError(f"the model is itself the layer, so it cannot be swapped. Use {remedy}.")


def _eligible(model: nn.Module) -> dict[nn.Module, type[SparsifyingLinear]]:
    load_from_configs(model)
    excluded, defaults, pattern = excluded_parameters(), DefaultSkips(model), NM(2, 4)
    hidden = fused_path.read_by_attention(model)
    chosen: dict[nn.Module, type[SparsifyingLinear]] = {
        place.module: SemiSparseLinear
        for weight in weights_of(model)
        for place in weight.places
        if place.attribute == "weight"
        and not (isinstance(place.module, SparsifyingLinear) or place.module in hidden)
        and not (unsupported_reason(place.module) or id(weight.tensor) in excluded)
        and not (impossible(weight, 1, pattern) or defaults.reason(weight, 1, pattern))
    }
    if not chosen and not any(isinstance(each, SparsifyingLinear) for each in model.modules()):
        raise ValueError(
            f"nothing to swap in {type(model).__name__}: it has no plain nn.Linear that "
            "asp.prune_model would prune. Name the layers in `config`."
        )
    return chosen


def _named(
    model: nn.Module, config: Mapping[str, type[nn.Linear]], current: str
) -> dict[nn.Module, type[SparsifyingLinear]]:
    if not isinstance(config, Mapping):
        raise TypeError(f"config must map names to layer classes, got {type(config).__name__}.")
    modules = dict(named_modules(model, current))
    hidden, chosen = fused_path.read_by_attention(model), {}
    for name, cls in config.items():
        if not (isinstance(cls, type) and issubclass(cls, SparsifyingLinear)):
            raise TypeError(
                f"config[{name!r}] must be SemiSparseLinear or SemiSparseActivationLinear, "
                f"got {cls!r}."
            )
        if name not in modules:
            if current and not str(name).startswith(f"{current}."):
                continue  # it belongs to another part of the larger model
            linears = [each for each, layer in modules.items() if isinstance(layer, nn.Linear)]
            nearest = difflib.get_close_matches(str(name), linears, cutoff=0.3)
            hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
            raise ValueError(f"{name!r} matches no layer of {type(model).__name__}.{hint}")
        layer = modules[name]
        if reason := unsupported_reason(layer) or (layer in hidden and _READ_BY_ATTENTION):
            raise ValueError(f"{name!r} cannot be swapped: {reason}.")
        chosen[layer] = cls
    return chosen


def _replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in list(children_in(parent).items()):
            if child is not None and child in replacements:
                new = children_in(parent)[name] = replacements[child]
                if isinstance(parent, nn.TransformerEncoderLayer) and type(new) is not nn.Linear:
                    fused_path.close(new)
