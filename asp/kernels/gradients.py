"""The gradients of a lowered product.

A linear's operands are matrices, and its `steps` are empty. A convolution's `steps` are its stride,
padding and dilation, each down and across.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from asp import _native
from asp.kernels import choice, records
from asp.kernels.contest import Contest, settle
from asp.kernels.cuda import cusparselt
from asp.kernels.cuda import linear as cuda_linear
from asp.kernels.image import POINTWISE, Convolution, as_image, convolve, multiply_strided
from asp.kernels.library import ANY_DEVICE, define_kernel
from asp.kernels.packing import DTYPES, GENERAL, TWO_FOUR, Layout, matrix_of, weight_of
from asp.kernels.records import DENSE, Run
from asp.masks.pattern import NM

_NO_MASK = Run(DENSE, "asp holds no mask for it")
_NO_GPU_KERNEL = Run(DENSE, "no sparse kernel on a GPU: it is masked afterwards")


def _geometry(grad: Tensor, weight: Tensor, steps: Sequence[int]) -> Convolution:
    if not grad.dim() == weight.dim() == (4 if steps else 2) or (grad.shape[1], grad.device) != (
        weight.shape[0],
        weight.device,
    ):
        raise ValueError(
            f"a gradient of shape {list(grad.shape)} on {grad.device} does not fit the weight "
            f"{list(weight.shape)} on {weight.device}."
        )
    if not steps:
        return POINTWISE
    return Convolution.of(steps[:2], steps[2:4], steps[4:], grad.stride(1) == 1)


def _empty_input_gradient(grad: Tensor, weight: Tensor, steps: Sequence[int], *_: object) -> Tensor:
    geometry = _geometry(grad, weight, steps)
    if not steps:
        return grad.new_empty(grad.shape[0], weight.shape[1])
    return geometry.backwards.empty_output(grad, weight.transpose(0, 1).shape)


def _input_gradient(
    grad: Tensor, weight: Tensor, steps: Sequence[int], how: str, owner: Tensor | None
) -> Tensor:
    geometry, transposed = _geometry(grad, weight, steps), weight.transpose(0, 1)
    owner, dtype = weight if owner is None else owner, grad.dtype
    if cusparselt.serves(weight):
        result, run = cuda_linear.multiply_transposed(grad, weight, how, owner)
        records.record_of(weight).gradient_runs["input"] = run
        return result
    if geometry.stride != (1, 1):
        raise ValueError(f"expected a stride of 1, got {geometry.stride}.")
    record, masked = records.record_of(transposed), records.record_of(weight).masked_owner(weight)

    def sparse() -> Tensor | None:
        if how == choice.TRAINING:  # it changes on every step, so a race pays for packing too
            record.drop_packed()
        packed = record.packed(transposed, dtype, owner)
        if packed is None:
            return None
        return (
            convolve(grad, packed, geometry.backwards) if steps else multiply_strided(grad, packed)
        )

    def dense() -> Tensor:
        if not steps:
            return grad @ weight.to(dtype)
        result = torch.conv_transpose2d(
            grad, weight.to(dtype), padding=geometry.padding, dilation=geometry.dilation
        )
        expected = _empty_input_gradient(grad, weight, steps)
        return result if result.stride() == expected.stride() else expected.copy_(result)

    if record.layout is None and weight.numel() and _native.extension is not None:
        record.packed(transposed, dtype, owner)
    layout = (record.layout or Layout(GENERAL, dtype, 1.0))._replace(dtype=dtype)
    name = ("input", geometry, masked and masked[1].pattern)
    tokens = grad.numel() // max(1, len(weight))
    result, run = settle(Contest(name, transposed.shape, layout, tokens, sparse, dense), grad, how)
    if run.kernel == DENSE or how == choice.TRAINING:
        record.drop_packed()
    records.record_of(weight).gradient_runs["input"] = run
    return result


input_gradient = define_kernel(
    "input_gradient(Tensor grad, Tensor weight, int[] steps, str how, Tensor? owner) -> Tensor",
    _input_gradient,
    _empty_input_gradient,
    ANY_DEVICE,
)


def kept_entries(grad: Tensor, x: Tensor, kept: Tensor, geometry: Convolution) -> Tensor:
    """The kernel itself, on images: the weight's gradient in float32, and zero where not kept."""
    if not (
        x.dtype is grad.dtype
        and x.dtype in DTYPES
        and kept.dtype is torch.bool
        and all(each.is_cpu and each.numel() for each in (grad, x, kept))
        and grad.shape == geometry.output_shape(x, kept.shape)
    ):
        raise ValueError(
            f"a {grad.dtype} gradient {list(grad.shape)} does not fit the {x.dtype} input "
            f"{list(x.shape)} and the mask {list(kept.shape)}."
        )
    is_pointwise = kept.shape[2:] == (1, 1)
    matrix = (kept.flatten(1) if is_pointwise else matrix_of(kept)).contiguous()
    result = torch.empty_like(matrix, dtype=torch.float32)
    _native.extension.kept_gradient(
        DTYPES[x.dtype],
        *(each.data_ptr() for each in (x, grad, matrix, result)),
        *matrix.shape,
        grad.numel() // len(kept),
        torch.get_num_threads(),
        *geometry.words(x, kept.shape),
        *POINTWISE.words(grad, (1, len(kept), 1, 1)),
    )
    return result.view(kept.shape) if is_pointwise else weight_of(result, kept.shape)


def _kept_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, steps: Sequence[int], how: str
) -> Tensor:
    geometry, record = _geometry(grad, weight, steps), records.record_of(weight)
    masked = record.masked_owner(weight)

    def whole() -> Tensor:
        if not steps:
            return (grad.T @ x).to(weight.dtype)
        result = conv2d_weight(x, weight.shape, grad, *geometry[:3])
        return _empty_weight_gradient(grad, x, weight).copy_(result)

    if masked is None:
        record.gradient_runs["weight"] = _NO_MASK
        return whole()
    parameter, mask = masked
    mask.follow(parameter)
    kept = records.kept_in(weight, parameter, mask)

    def dense() -> Tensor:
        return whole().masked_fill_(~kept, 0)

    def sparse() -> Tensor:
        images = (grad, x, kept) if steps else (as_image(grad), as_image(x), kept[..., None, None])
        return kept_entries(*images, geometry).view(weight.shape).to(weight.dtype)

    if cusparselt.serves(weight):
        record.gradient_runs["weight"] = _NO_GPU_KERNEL
        return dense()
    pattern = mask.pattern
    density = pattern.n / pattern.m if isinstance(pattern, NM) else 1 - pattern.sparsity
    layout = Layout(TWO_FOUR if str(pattern) == TWO_FOUR else GENERAL, x.dtype, round(density, 1))
    tokens = grad.numel() // max(1, len(weight))
    contest = Contest(("weight", geometry), weight.shape, layout, tokens, sparse, dense)
    result, record.gradient_runs["weight"] = settle(contest, grad, how)
    return result


def _empty_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return weight.new_empty(weight.shape)


kept_gradient = define_kernel(
    "kept_gradient(Tensor grad, Tensor x, Tensor weight, int[] steps, str how) -> Tensor",
    _kept_gradient,
    _empty_weight_gradient,
    ANY_DEVICE,
    (torch.Tag.cudagraph_unsafe,),  # a replay would read a mask that has since been replaced
)
