"""Recognizes the stacked weights of transformers' mixture-of-experts (MoE) layers.

A stacked weight, or "stack", is one parameter that holds a matrix for every expert. Most have the
shape [experts, outputs, inputs], and transposed ones have [experts, inputs, outputs]. A stack's
"input dimension" is the index of `inputs` in that shape.
"""

from __future__ import annotations

from torch import Tensor, nn

from asp._compat.modules import parameters_in

_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# Some classes have no `is_transposed` attribute, and shapes that do not reveal their layout. This
# maps the end of such a class's name to the input dimension of each of its stacks.
_STACKS_BY_CLASS = {
    "ParallelExperts": {"weight": 2},
    "GroupedExpertsGemm": {"weight": 1},
    "InklingSharedExperts": dict.fromkeys(_PROJECTIONS[1:], 2),
    "DbrxExpertGLU": {"w1": 1, "v1": 1, "w2": 0},  # 2-D, with the experts' rows concatenated.
}


def stacks_of(module: nn.Module) -> dict[str, int]:
    """Return the input dimension of each of the module's stacks, keyed by parameter name."""
    parameters = parameters_in(module)
    for cls in type(module).__mro__:
        for ending, stacks in _STACKS_BY_CLASS.items():
            if cls.__name__.endswith(ending) and set(stacks) <= set(parameters):
                return stacks
    if not type(module).__name__.endswith("Experts"):
        return {}
    is_transposed = vars(module).get("is_transposed")
    if not isinstance(is_transposed, bool):
        is_transposed = _infer_transposed(module)
    if is_transposed is None:
        return {}
    return {name: 1 if is_transposed else 2 for name in _PROJECTIONS if name in parameters}


def count_experts(module: nn.Module, stack: Tensor) -> int:
    """Return the number of experts in one of the module's stacks, or 0 if it is unknown."""
    return len(stack) if stack.dim() == 3 else int(vars(module).get("moe_num_experts", 0))


def _infer_transposed(module: nn.Module) -> bool | None:
    """Tell from their shapes whether the stacks are [experts, inputs, outputs]. None if unclear.

    `gate_up_proj` joins two projections, so it has twice as many outputs as `down_proj` has inputs.
    """
    shapes = [getattr(getattr(module, f"{n}_proj", None), "shape", ()) for n in ("gate_up", "down")]
    match shapes:
        case [_, *up], [_, rows, columns]:
            if up == [columns, 2 * rows]:
                return True
            if up == [2 * columns, rows]:
                return False
    return None
