"""Have Inductor's code call the CPU linear kernel directly, into a buffer that Inductor reuses.

Through the dispatcher, with a new output and Inductor's checks of it, a call takes as long as a
small layer's product. This uses Inductor's internals, so it is only for versions that were tested.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from asp.kernels.linear import fused_linear, multiply_into

_NEWEST_TESTED = (2, 16)
# Inductor's disk cache holds this name: change it with the function's signature.
_NAME = "asp_linear_into"


@functools.cache
def register() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_TESTED:
        return
    from torch._inductor import ir, lowering
    from torch._inductor.select_algorithm import extern_kernels
    from torch._inductor.virtualized import V

    through_dispatcher = lowering.fallback_handler(fused_linear, add_to_fallback_set=False)

    def lower(x: Any, weight: Any, bias: Any, activation: str, how: str, owner: Any = None) -> Any:
        is_python = not (V.graph.cpp_wrapper or getattr(V.graph, "fx_wrapper", False))
        if not is_python or x.get_device().type != "cpu":
            return through_dispatcher(x, weight, bias, activation, how, owner)
        operands = [x, weight, weight if owner is None else owner, bias]
        size = [*x.get_size()[:-1], weight.get_size()[0]]
        call = ir.ExternKernelOut(
            ir.FixedLayout(x.get_device(), x.get_dtype(), size),
            [ir.ExternKernel.realize_input(each) for each in operands if each is not None],
            kwargs={"activation": activation, "how": how},
            python_kernel_name=f"extern_kernels.{_NAME}",
        )
        return ir.TensorBox.create(call)

    setattr(extern_kernels, _NAME, multiply_into)
    lowering.add_needs_realized_inputs(fused_linear)
    lowering.add_layout_constraint(fused_linear, lowering.constrain_to_fx_strides)
    lowering.register_lowering(fused_linear, type_promotion_kind=None)(lower)
