"""What the rest of asp knows of a packed layer. inference/packed_layers.py has the real one."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from asp.state.runs import Run
from asp.state.weights import Place


class Contents(NamedTuple):
    kept: Tensor  # boolean, in the weight's shape
    dtype: str  # Such as "float32", or the number format of a quantized weight.
    run: Run


class Packed(nn.Module):
    """A layer that holds its weight only in a format of the kernels."""

    @property
    def weight(self) -> Tensor:
        raise NotImplementedError

    @property
    def input_dim(self) -> int:
        raise NotImplementedError

    def place(self, module_name: str) -> Place:
        """Under the name that the weight had before."""
        return Place(self, module_name, "weight")

    def contents(self) -> Contents:
        raise NotImplementedError

    def forget_mask(self) -> None:
        raise NotImplementedError


def refuse_packed(model: nn.Module, action: str) -> None:
    if any(isinstance(module, Packed) for module in model.modules()):
        raise ValueError(f"a packed model cannot be {action}. Call asp.unpack(model) first.")
