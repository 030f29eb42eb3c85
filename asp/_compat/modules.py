"""The private attributes of `nn.Module`, torch's layers and wrappers, and Hugging Face models."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

# The attributes in which `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


# The next five functions return the module's live dicts, so writing to one changes the module.
# Unlike `named_parameters()` and its relatives, the dicts include duplicates and None entries.
def parameters_in(module: nn.Module) -> dict[str, Any]:
    # The dict does not exist until `nn.Module.__init__` has run.
    return vars(module).get("_parameters", {})  # type: ignore[no-any-return]


def buffers_in(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_in(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def registries_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the module's dicts of parameters, buffers, children, forward hooks and pre-hooks."""
    getters = (parameters_in, buffers_in, children_in, forward_hooks, forward_pre_hooks)
    return [getter(module) for getter in getters]


def drop_compiled_call(clone: nn.Module) -> None:
    """Undo `module.compile()` on a shallow copy, which would otherwise run the original module."""
    vars(clone).pop("_compiled_call_impl", None)


def copy_versions(source: Any, target: Any) -> None:
    """Copy the module versions that `load_state_dict` reads from one `state_dict` to another."""
    target._metadata = getattr(source, "_metadata", None)


def is_transformers_model(module: nn.Module) -> bool:
    """Return whether `module` is a `PreTrainedModel`, without importing transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def unsaved_keys(module: nn.Module) -> Collection[str]:
    """Return the `state_dict` keys that a transformers model leaves out of its checkpoints."""
    return getattr(module, "_keys_to_ignore_on_save", None) or ()


def explicit_padding(convolution: Any) -> list[int]:
    """Return the padding that a convolution passes to `F.pad` if its mode is not "zeros"."""
    return convolution._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def convolve_with(convolution: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run the convolution layer on `x` with the given weight and bias instead of its own."""
    return convolution._conv_forward(x, weight, bias)  # type: ignore[no-any-return]


def inherits_conv_forward(convolution: Any, plain: Any) -> bool:
    """Return whether the layer has the `_conv_forward` of `plain`, a class such as `nn.Conv2d`."""
    return type(convolution)._conv_forward is plain._conv_forward


def rename_legacy_keys(model: nn.Module, entries: dict[str, Any]) -> None:
    """Rename outdated attention keys in the `state_dict` `entries`, in place, as diffusers does.

    This does nothing unless `model` is a diffusers model.
    """
    getattr(model, "_fix_state_dict_keys_on_load", lambda _: None)(entries)
