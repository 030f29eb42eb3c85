"""What the autotuner times for a match: its real weight, on made-up inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from asp._compat.dynamo import size_hint
from asp.backends.autotune import TOO_SMALL, Candidates, autotune
from asp.backends.backend import TuningProblem
from asp.backends.devices import backend_for
from asp.backends.matmul import NO_EPILOGUE, Geometry
from asp.compiler.fuse import has_epilogue
from asp.compiler.match import Match
from asp.compiler.packed_copies import Recipe, copy_of
from asp.compiler.packed_inputs import Need
from asp.ops.gradients import weight_gradient
from asp.state.runs import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Run, bucket_of
from asp.state.versions import is_unwatchable

_SATURATING_MULTIPLIES = 1 << 29
_ROTATED_TOKENS, _ROTATED_BYTES = 32, 96 << 20
_IMAGE_WIDTH, _RANDOM_VALUES = 32, 4099


def most_expected_tokens(match: Match) -> int:
    tokens, many = match.tokens, backend_for(match.weight.parameter).saturating_tokens
    return max(tokens, 1) if isinstance(tokens, int) else max(size_hint(tokens) or 0, many)


class Trial:
    def __init__(
        self, match: Match, role: str, recipe: Recipe, similar: Sequence[tuple[Tensor, Recipe]] = ()
    ) -> None:
        self._match, self._role, self.recipe, self._similar = match, role, recipe, similar
        self._parameter, self._backend = match.weight.parameter, backend_for(match.weight.parameter)
        self.layout: Any = copy_of(self._parameter, recipe).current(self._parameter).layout
        self._repacks = match.is_trained or is_unwatchable(self._parameter)
        geometry = match.geometry.backwards if role == INPUT_GRADIENT else match.geometry
        self._is_fused = role == OUTPUT and not geometry.is_linear and has_epilogue(match.node)
        # Fused convolutions hand their results to each other in channels_last.
        self._geometry = geometry._replace(channels_last=True) if self._is_fused else geometry

    def tune(self, kernels: str) -> list[Run]:
        """With dynamic shapes, a decision for every bucket of tokens that the graph may meet."""
        shape, tokens = self.recipe.view.shape, self._match.tokens
        kind = (
            self._role == WEIGHT_GRADIENT,
            self._geometry,
            self._is_fused,
            self._parameter.dtype,
        )

        def at(count: int) -> Run:
            problem = TuningProblem(kind, shape, self.layout, count, self._repacks)
            with torch.autocast(self._parameter.device.type, enabled=False):
                return autotune(self._backend, problem, kernels, lambda: self.candidates(count))

        # More would give the same answer, so a timing need not be as large as the real call.
        enough = self._backend.saturating_tokens * (4 if self._repacks else 1)
        enough = max(enough, _SATURATING_MULTIPLIES // math.prod(shape))
        most = min(most_expected_tokens(self._match), enough)
        if isinstance(tokens, int) or size_hint(tokens) is None:
            return [at(most)]
        runs = [at(3 << bucket_of(most) >> 2)]  # the middle of each bucket
        for bucket in reversed(range(bucket_of(most))):
            is_met = bucket and not statically_known_true(tokens > 1 << bucket)
            run = at(max(2, 3 << bucket >> 2)) if is_met else TOO_SMALL
            # Where it makes no odds, agreeing with the next saves choosing at run time.
            runs.insert(0, runs[0] if run is TOO_SMALL else run)
        return runs

    def candidates(self, tokens: int) -> Candidates:
        parameter, geometry, x = self._parameter, self._geometry, self._input(tokens)
        if self._role == WEIGHT_GRADIENT:
            grad = self._random(geometry.output_shape(x, self.recipe.view.shape), geometry)
            operands = (
                grad,
                x,
                *(Need(self.recipe, None).fetcher(parameter)(parameter) or ()),
                *geometry,
            )
            return [functools.partial(weight_gradient, *operands, [on]) for on in (True, False)]
        # With few tokens, a model's layers push each other out of the cache. Timing one weight
        # over and over would hide that.
        weights = [(parameter, self.recipe)]
        if tokens <= _ROTATED_TOKENS and not self._repacks:
            weights += [each for each in self._similar if each[0] is not parameter]
        weights = weights[: max(1, _ROTATED_BYTES // parameter.nbytes)]
        packed: list[Any] = [copy_of(p, recipe).current(p).weight for p, recipe in weights]
        denses, own = [recipe.view.of(p) for p, recipe in weights], copy_of(parameter, self.recipe)

        def sparse() -> Tensor:
            if self._repacks:
                packed[0] = own.renewed(parameter).weight
            for weight in packed:
                y = self._backend.run(x, weight, geometry, NO_EPILOGUE)
            return y

        def dense(x: Tensor) -> Tensor:
            for weight in denses:
                y = geometry.dense(x, weight, NO_EPILOGUE)
                y = y.relu_() if self._is_fused else y  # the pass that fusing saves
            return y

        # Inductor moves dense convolutions to channels_last, so that format is timed too.
        others = [] if geometry.channels_last else [x.contiguous(memory_format=torch.channels_last)]
        return [sparse, *(functools.partial(dense, each) for each in (x, *others))]

    def _input(self, tokens: int) -> Tensor:
        shape, geometry = self.recipe.view.shape, self._geometry
        if geometry.is_linear:
            return self._random((tokens, shape[1]), geometry)
        width = tokens if shape[2] == 1 < shape[3] else min(_IMAGE_WIDTH, round(tokens**0.5))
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
        values = values.to(self.recipe.device, self.recipe.dtype).repeat(
            count // _RANDOM_VALUES + 1
        )
        return values[:count].view(shape).contiguous(memory_format=geometry.memory_format)
