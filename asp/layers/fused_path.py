"""torch's own attention and encoder layers, which read their linears' weights directly."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from asp._compat.modules import forward_pre_hooks


def read_by_attention(model: nn.Module) -> set[nn.Module]:
    attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    return {part for attention in attentions for part in attention.modules()}


def close(module: nn.Module) -> None:
    """With a hook on it or below it, an encoder layer calls its linears."""
    reopen(module)
    module.register_forward_pre_hook(_do_nothing)


def reopen(module: nn.Module) -> None:
    for key, hook in list(forward_pre_hooks(module).items()):
        if hook is _do_nothing:
            del forward_pre_hooks(module)[key]


def map_nested(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """An encoder turns a padded batch into a nested tensor."""
    return torch.nested.as_nested_tensor(list(map(forward, x.unbind())), layout=x.layout)


def _do_nothing(module: nn.Module, inputs: object) -> None:
    """Its presence is what counts."""
