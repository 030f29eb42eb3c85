"""Deals with torch's own transformer layers, which can bypass the linear layers inside them.

`nn.MultiheadAttention` always reads its projections' weights directly. In inference,
`nn.TransformerEncoderLayer` has a fused fast path that does the same with its feed-forward linears.
asp replaces some linear layers by subclasses with a sparse `forward`, which either of those
shortcuts would ignore.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from asp._compat.modules import forward_pre_hooks


def read_by_attention(model: nn.Module) -> set[nn.Module]:
    """Return every `nn.MultiheadAttention` in the model, and the modules inside them."""
    attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    return {part for attention in attentions for part in attention.modules()}


def disable_fast_path(module: nn.Module) -> None:
    """Turn off the fast path of the encoder layer that is, or contains, `module`."""
    enable_fast_path(module)
    module.register_forward_pre_hook(_do_nothing)  # torch skips the fast path if there is a hook.


def enable_fast_path(module: nn.Module) -> None:
    """Undo `disable_fast_path`."""
    for key, hook in list(forward_pre_hooks(module).items()):
        if hook is _do_nothing:
            del forward_pre_hooks(module)[key]


def map_nested(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `forward` to each sequence of a nested tensor, as `nn.TransformerEncoder` makes."""
    return torch.nested.as_nested_tensor(list(map(forward, x.unbind())), layout=x.layout)


def _do_nothing(module: nn.Module, inputs: object) -> None:
    """The forward pre-hook that `disable_fast_path` registers.

    Pickled models name this function, so it must stay here.
    """
