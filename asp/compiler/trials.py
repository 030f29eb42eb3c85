"""What the autotuner times for a graph: its real weights, on made-up inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asp.backends.autotune import Candidates, autotune
from asp.backends.backend import Layout, Problem
from asp.backends.devices import backend_for
from asp.backends.product import NO_EPILOGUE, Geometry
from asp.compiler import standing
from asp.compiler.packed_copies import PackedCopy
from asp.formats.weight import SparseWeight
from asp.model.runs import Run
from asp.ops.gradients import weight_gradient

Operand = tuple[Tensor, PackedCopy]  # a parameter, and its copy
_IMAGE_WIDTH = 32
_ROTATED_TOKENS, _ROTATED_BYTES = 32, 96 << 20
_RANDOM_VALUES = 4099


@dataclass
class Trial:
    operands: Sequence[Operand]  # the weight, then others like it
    layout: Layout
    geometry: Geometry
    repacks: bool = False
    is_fused: bool = False

    def tune(self, tokens: int, kernels: str) -> Run:
        parameter, copy = self.operands[0]
        kind = (type(self).__name__, self.geometry, self.is_fused, parameter.dtype)
        problem = Problem(kind, copy.view.shape, self.layout, tokens, self.repacks)
        with torch.autocast(parameter.device.type, enabled=False):
            return autotune(
                backend_for(parameter), problem, kernels, lambda: self.candidates(tokens)
            )

    def candidates(self, tokens: int) -> Candidates:
        raise NotImplementedError

    def _input(self, tokens: int, geometry: Geometry) -> Tensor:
        shape = self.operands[0][1].view.shape
        if geometry.is_linear:
            return self._random((tokens, shape[1]), geometry)
        is_1d = shape[2] == 1 and shape[3] > 1
        width = tokens if is_1d else min(_IMAGE_WIDTH, round(tokens**0.5))
        height = min(width, -(-tokens // width))
        sizes = (
            max(1, (size - 1) * geometry.stride[axis] + geometry.reach(shape, axis))
            for axis, size in enumerate((height, width))
        )
        return self._random((max(1, tokens // (height * width)), shape[1], *sizes), geometry)

    def _random(self, shape: Sequence[int], geometry: Geometry) -> Tensor:
        """A short run of values over and over, as drawing all could take longer than timing."""
        count, generator = math.prod(shape), torch.Generator().manual_seed(0)
        values = torch.randn(_RANDOM_VALUES, generator=generator, device="cpu")
        values = values.to(self.operands[0][0].device, self.layout.dtype)
        filled = values.repeat(count // _RANDOM_VALUES + 1)[:count].view(shape)
        return filled.contiguous(memory_format=geometry.memory_format)


class ProductTrial(Trial):
    def candidates(self, tokens: int) -> Candidates:
        # With few tokens, a model's layers push each other out of the cache. Timing one weight
        # over and over would hide that.
        first, rotates = self.operands[0][0], tokens <= _ROTATED_TOKENS and not self.repacks
        operands = self.operands[: max(1, _ROTATED_BYTES // first.nbytes if rotates else 1)]
        packed = [_packed(copy.current(parameter).weight) for parameter, copy in operands]
        denses = [copy.view.of(parameter) for parameter, copy in operands]
        # Fused convolutions hand their results to each other in channels_last.
        geometry = self.geometry._replace(channels_last=True) if self.is_fused else self.geometry
        x, backend = self._input(tokens, geometry), backend_for(first)

        def sparse() -> Tensor:
            for weight in (
                [_packed(operands[0][1].renewed(first).weight)] if self.repacks else packed
            ):
                y = backend.run(x, weight, geometry, NO_EPILOGUE)
            return y

        def dense(x: Tensor) -> Tensor:
            for weight in denses:
                y = geometry.dense(x, weight, NO_EPILOGUE)
                y = y.relu_() if self.is_fused else y  # the pass that fusing saves
            return y

        # Inductor moves dense convolutions to channels_last, so that format is timed too.
        others = [] if geometry.channels_last else [x.contiguous(memory_format=torch.channels_last)]
        return [sparse, *(functools.partial(dense, each) for each in (x, *others))]


class KeptGradientTrial(Trial):
    def candidates(self, tokens: int) -> Candidates:
        (parameter, copy), geometry = self.operands[0], self.geometry
        x, mask = self._input(tokens, geometry), standing.mask_of(parameter)
        assert mask is not None
        grad = self._random(geometry.output_shape(x, copy.view.shape), geometry)
        operands = (grad, x, copy.view.of(mask.kept_with_strides(parameter)), *geometry)
        return [functools.partial(weight_gradient, *operands, [each]) for each in (True, False)]


def _packed(weight: SparseWeight | None) -> SparseWeight:
    assert weight is not None
    return weight
