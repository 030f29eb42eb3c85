"""The layouts in which transformers stacks the experts of a mixture into one parameter."""

from __future__ import annotations

from torch import Tensor, nn

from asp._compat.modules import parameters_in

_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# By the end of a class's name, for those that neither say their layout nor show it in their shapes.
_BY_CLASS = {
    "ParallelExperts": {"weight": 2},
    "GroupedExpertsGemm": {"weight": 1},
    "InklingSharedExperts": dict.fromkeys(_PROJECTIONS[1:], 2),
    "DbrxExpertGLU": {"w1": 1, "v1": 1, "w2": 0},  # its experts lie one below the other
}


def stacks_of(module: nn.Module) -> dict[str, int]:
    """Each stack's input dimension, by its name."""
    own = parameters_in(module)
    for cls in type(module).__mro__:
        for ending, stacks in _BY_CLASS.items():
            if cls.__name__.endswith(ending) and set(stacks) <= set(own):
                return stacks
    if not type(module).__name__.endswith("Experts"):
        return {}
    is_transposed = vars(module).get("is_transposed")
    if not isinstance(is_transposed, bool) and (is_transposed := _is_transposed(module)) is None:
        return {}
    return {name: 1 if is_transposed else 2 for name in _PROJECTIONS if name in own}


def count_experts(module: nn.Module, stack: Tensor) -> int:
    return len(stack) if stack.dim() == 3 else int(vars(module).get("moe_num_experts", 0))


def _is_transposed(module: nn.Module) -> bool | None:
    """The gate and the up projection together have twice the outputs that the down one takes in."""
    shapes = [getattr(getattr(module, f"{n}_proj", None), "shape", ()) for n in ("gate_up", "down")]
    match shapes:
        case [_, *up], [_, rows, columns]:
            if up == [columns, 2 * rows]:
                return True
            if up == [2 * columns, rows]:
                return False
    return None
