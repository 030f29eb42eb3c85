"""What the rest of asp knows of a packed layer. inference/packed_layers.py has the real one."""

from __future__ import annotations

from torch import Tensor, nn


class Packed(nn.Module):
    """A layer that holds its weight only in a sparse format."""

    @property
    def weight(self) -> Tensor:
        raise NotImplementedError

    @property
    def input_dim(self) -> int:
        raise NotImplementedError

    def dense_weight(self) -> Tensor:
        raise NotImplementedError

    def kernel_name(self) -> str:
        raise NotImplementedError

    def forget_mask(self) -> None:
        raise NotImplementedError


def refuse_packed(model: nn.Module, action: str) -> None:
    if any(isinstance(module, Packed) for module in model.modules()):
        raise ValueError(f"a packed model cannot be {action}. Call asp.unpack(model) first.")
