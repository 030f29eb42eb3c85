"""Builds the sparse and dense calls that the autotuner times: real weights on random inputs.

The autotuner picks the faster of a matmul's sparse and dense kernels. Its decision is a `Run`: the
kernel's name and the reason. A `Match` is a matmul node of the graph together with its weight.
*Tokens* are the matmul's input rows, or a convolution's output pixels. The sparse kernel reads a
*packed* (compact) copy of the weight. A `CopySpec` gives that copy's dtype and its `view`, the
shape and strides with which the matmul reads the parameter. The copy's *traits* are its format,
dtype and density. A *backend* offers one device's sparse kernels.
"""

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
from asp.backends.matmul import NO_EPILOGUE
from asp.compiler.fuse import has_epilogue
from asp.compiler.match import Match
from asp.compiler.packed_copies import CopySpec, copy_of, pack_cached
from asp.compiler.packed_inputs import Requirement
from asp.ops.gradients import weight_gradient
from asp.state.runs import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Run, bucket_of
from asp.state.versions import is_unwatchable

_SATURATING_MULTIPLICATIONS = 1 << 29  # In a matmul this large, fixed costs no longer matter.
# A timing with up to this many tokens cycles through several weights, of up to this total size.
_MAX_CYCLED_TOKENS, _MAX_CYCLED_BYTES = 32, 96 << 20
_MAX_IMAGE_WIDTH = 32
_RANDOM_VALUES = 4099  # A prime, so that the repeated values do not line up with the rows.

Similar = Sequence[tuple[Tensor, CopySpec]]  # A model's weights that share a shape and a format.


def max_expected_tokens(match: Match) -> int:
    """Return the matmul's token count or, if that is dynamic, the largest count worth timing."""
    # Beyond `saturating` tokens, the speed-up no longer changes. `size_hint` gives the value of a
    # dynamic size in the call that is being compiled, or None if it depends on tensor values.
    tokens, saturating = match.tokens, backend_for(match.weight.parameter).saturating_tokens
    return max(tokens, 1) if isinstance(tokens, int) else max(size_hint(tokens) or 0, saturating)


class MatmulTuner:
    """Times sparse against dense for one matmul of a layer.

    `role` says which matmul: that of the forward pass (OUTPUT), of the input's gradient or of the
    weight's gradient. `spec` describes the packed copy of the weight. `similar` lists the model's
    weights of the same shape and format.
    """

    def __init__(self, match: Match, role: str, spec: CopySpec, similar: Similar = ()) -> None:
        self._match, self._role, self.spec, self._similar = match, role, spec, similar
        self._parameter, self._backend = match.weight.parameter, backend_for(match.weight.parameter)
        self.traits: Any = pack_cached(self._parameter, spec).traits
        # Packing is part of each call's cost if the weight may change between any two calls. That
        # is so in training, and if asp cannot detect writes to the weight's memory.
        self._repacks = match.is_trained or is_unwatchable(self._parameter)
        # A geometry holds a convolution's stride, padding and dilation, or marks a linear.
        # `backwards` is the geometry of the transposed convolution.
        geometry = match.geometry.backwards if role == INPUT_GRADIENT else match.geometry
        # A sparse convolution absorbs its epilogue: a batch norm, a residual or an activation that
        # follows it.
        self._is_fused = role == OUTPUT and not geometry.is_linear and has_epilogue(match.node)
        # Fused convolutions pass their results to each other in channels_last.
        self._geometry = geometry._replace(channels_last=True) if self._is_fused else geometry

    def tune(self, kernels: str) -> list[Run]:
        """Return the kernel for each bucket of token counts, or just one if the count is fixed.

        Bucket `b` holds the counts above `2**(b - 1)` and up to `2**b`. `kernels` is "auto",
        "sparse" or "dense", as in `asp.compile`.
        """
        parameter, shape, tokens = self._parameter, self.spec.view.shape, self._match.tokens
        # Matmuls share a decision only if they agree in these properties too.
        kind = (self._role == WEIGHT_GRADIENT, self._geometry, self._is_fused, parameter.dtype)

        def tune_for(count: int) -> Run:
            problem = TuningProblem(kind, shape, self.traits, count, self._repacks)
            with torch.autocast(parameter.device.type, enabled=False):
                return autotune(self._backend, problem, kernels, lambda: self.candidates(count))

        # More tokens than `enough` would give the same answer, and only take longer to time.
        enough = self._backend.saturating_tokens * (4 if self._repacks else 1)
        enough = max(enough, _SATURATING_MULTIPLICATIONS // math.prod(shape))
        largest = min(max_expected_tokens(self._match), enough)
        if isinstance(tokens, int) or size_hint(tokens) is None:
            return [tune_for(largest)]
        runs = [tune_for(3 * 2 ** bucket_of(largest) // 4)]  # Each bucket is timed at its middle.
        for bucket in reversed(range(bucket_of(largest))):
            # Dynamo compiles a separate graph for a size of 1, so bucket 0 never occurs.
            can_occur = bucket > 0 and not statically_known_true(tokens > 2**bucket)
            run = tune_for(max(2, 3 * 2**bucket // 4)) if can_occur else TOO_SMALL
            # TOO_SMALL is the autotuner's answer for a matmul so small that it is not timed. For
            # such a bucket, or one that never occurs, the choice does not matter, so copy the next
            # larger bucket's. That helps all buckets to agree, and then the graph can call the
            # kernel directly instead of choosing at run time.
            runs.insert(0, runs[0] if run is TOO_SMALL else run)
        return runs

    def candidates(self, tokens: int) -> Candidates:
        """Return the functions to time for this many tokens: the sparse one, then dense ones."""
        parameter, geometry, x = self._parameter, self._geometry, self._random_input(tokens)
        if self._role == WEIGHT_GRADIENT:
            grad = self._random(geometry.output_shape(x, self.spec.view.shape))
            # A `Requirement` with None stands for the weight's boolean mask, which is False at
            # pruned entries. This fetches it in the shape of the view.
            (mask,) = Requirement(self.spec, None).fetch_mask(parameter) or ()
            gradient = functools.partial(weight_gradient, grad, x, mask, *geometry)
            # The op's last argument picks the sparse or the dense kernel.
            return [functools.partial(gradient, [is_sparse]) for is_sparse in (True, False)]
        # With few tokens, speed depends on reading the weight from memory. In a real model, the
        # layers evict each other from the CPU's cache, while one weight that is timed over and over
        # would stay cached. So several similar weights take turns.
        weights = [(parameter, self.spec)]
        if tokens <= _MAX_CYCLED_TOKENS and not self._repacks:
            weights += [(other, spec) for other, spec in self._similar if other is not parameter]
        weights = weights[: max(1, _MAX_CYCLED_BYTES // parameter.nbytes)]
        packed_weights: list[Any] = [pack_cached(weight, spec).packed for weight, spec in weights]
        dense_weights = [spec.view.of(weight) for weight, spec in weights]
        copy = copy_of(parameter, self.spec)

        def sparse() -> Tensor:
            if self._repacks:
                packed_weights[0] = copy.repack(parameter).packed
            for weight in packed_weights:
                y = self._backend.run(x, weight, geometry, NO_EPILOGUE)
            return y

        def dense(x: Tensor) -> Tensor:
            for weight in dense_weights:
                y = geometry.dense(x, weight, NO_EPILOGUE)
                # The ReLU stands for the elementwise pass that the fused sparse kernel saves.
                y = y.relu_() if self._is_fused else y
            return y

        # Inductor converts dense convolutions to channels_last, so that layout is timed as well.
        others = [] if geometry.channels_last else [x.contiguous(memory_format=torch.channels_last)]
        return [sparse, *(functools.partial(dense, variant) for variant in (x, *others))]

    def _random_input(self, tokens: int) -> Tensor:
        """Return `tokens` rows for a linear, or images that give about as many output pixels."""
        shape, geometry = self.spec.view.shape, self._geometry
        if geometry.is_linear:
            return self._random((tokens, shape[1]))
        is_1d = shape[2] == 1 and shape[3] > 1
        width = tokens if is_1d else min(_MAX_IMAGE_WIDTH, round(tokens**0.5))
        height = min(width, math.ceil(tokens / width))
        # `reach` is the input size that gives one output pixel along the axis.
        input_sizes = (
            max(1, (size - 1) * geometry.stride[axis] + geometry.reach(shape, axis))
            for axis, size in enumerate((height, width))
        )
        return self._random((max(1, tokens // (height * width)), shape[1], *input_sizes))

    def _random(self, shape: Sequence[int]) -> Tensor:
        """Fill a tensor by repeating a few random values. Drawing every value would be slow."""
        count, generator = math.prod(shape), torch.Generator().manual_seed(0)
        values = torch.randn(_RANDOM_VALUES, generator=generator, device="cpu")
        values = values.to(self.spec.device, self.spec.dtype).repeat(count // _RANDOM_VALUES + 1)
        return values[:count].view(shape).contiguous(memory_format=self._geometry.memory_format)
