"""The private attributes of `nn.Module`, of torch's layers, and of its wrappers."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

# The attributes under which `torch.compile` and `checkpoint_wrapper` keep the module they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


# These five are the module's own dicts, with shared and empty entries, which its getters leave out.
def parameters_in(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})  # type: ignore[no-any-return]  # none before __init__


def buffers_in(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_in(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def drop_compiled_call(twin: nn.Module) -> None:
    """For a shallow copy: after `module.compile()`, calling it would run the original."""
    vars(twin).pop("_compiled_call_impl", None)


def copy_versions(source: Any, target: Any) -> None:
    """The modules' versions, which a `state_dict` carries for `load_state_dict`."""
    target._metadata = getattr(source, "_metadata", None)


def is_transformers_model(module: nn.Module) -> bool:
    """It does not import transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def unsaved_keys(module: nn.Module) -> Collection[str]:
    """Those of its `state_dict` that a transformers model leaves out of its checkpoints."""
    return getattr(module, "_keys_to_ignore_on_save", None) or ()


def own_padding(convolution: Any) -> list[int]:
    """What a convolution passes to `F.pad` when its padding is not zeros."""
    return convolution._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def convolve_with(convolution: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return convolution._conv_forward(x, weight, bias)  # type: ignore[no-any-return]


def convolves_like(convolution: Any, plain: Any) -> bool:
    return type(convolution)._conv_forward is plain._conv_forward


def rename_legacy_keys(model: nn.Module, entries: dict[str, Any]) -> None:
    """diffusers renames old attention weights as it loads them."""
    getattr(model, "_fix_state_dict_keys_on_load", lambda _: None)(entries)
