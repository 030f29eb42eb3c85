"""Measures each input channel of some layers: its largest magnitude, its mean and its variance.

Quantization uses the magnitudes to find outlier channels, which would coarsen the rounding of all
other channels. It uses the means to round the weights without a bias.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asp._compat.rescaled_weights import rescaled_linears
from asp.calibration.batches import Batch, Padding, eval_mode, read_batches
from asp.calibration.fast_matmuls import FastMatmuls
from asp.calibration.random_inputs import random_inputs
from asp.calibration.rebatching import group_by_length
from asp.graph.capture import preserving_rng
from asp.graph.shallow_clone import shallow_clone

_RANDOM_TOKENS = 128  # The length of the random text that stands in for calibration data.
_SAMPLED_TOKENS = 64


class InputStatistics(NamedTuple):
    """What one layer's inputs were like. A *token* is one row of the input."""

    largest: Tensor  # Each channel's largest magnitude.
    tokens: int  # How many were seen.
    sums: Tensor  # [2, channels], in float64: the sums of the values and of their squares.
    sample: Tensor  # Up to _SAMPLED_TOKENS of the tokens themselves, one in each row.
    # The sample holds the tokens of highest priority. A priority is random, but grows with the
    # token's magnitude, because a language model depends heavily on a few tokens with huge values.
    priorities: Tensor

    @classmethod
    def of(cls, rows: Tensor, generator: torch.Generator) -> InputStatistics:
        """Measure the tokens `rows`."""
        magnitudes = rows.abs()
        draws = torch.rand(len(rows), generator=generator, device="cpu")
        priorities = magnitudes.amax(dim=1) / draws.sqrt()
        priorities, kept = priorities.topk(min(_SAMPLED_TOKENS, len(rows)))
        floats = rows.float()
        sums = torch.stack([floats.sum(dim=0), floats.square().sum(dim=0)]).double()
        return cls(magnitudes.amax(dim=0).float(), len(rows), sums, rows[kept], priorities)

    def merged(self, other: InputStatistics) -> InputStatistics:
        priorities = torch.cat([self.priorities, other.priorities])
        priorities, kept = priorities.topk(min(_SAMPLED_TOKENS, len(priorities)))
        sample = torch.cat([self.sample, other.sample])[kept]
        largest, tokens = self.largest.maximum(other.largest), self.tokens + other.tokens
        return InputStatistics(largest, tokens, self.sums + other.sums, sample, priorities)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return each channel's mean and variance."""
        means, mean_squares = self.sums / self.tokens
        return means, (mean_squares - means.square()).clamp(min=0)


def input_statistics(
    model: nn.Module, layers: Iterable[nn.Module], batches: Sequence[Batch]
) -> dict[nn.Module, InputStatistics]:
    """Return the statistics of each of these linears and convolutions that a batch reaches."""
    found: dict[nn.Module, InputStatistics] = {}
    generator = torch.Generator().manual_seed(0)

    def record(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        (x,) = (*args, *kwargs.values())
        for part in x.unbind() if x.is_nested else [x]:
            if isinstance(layer, (nn.Conv1d, nn.Conv2d)):
                part = part.movedim(-1 - len(layer.kernel_size), -1)
            if len(rows := padding.rows(part)):  # [tokens, channels], without padding tokens.
                seen = InputStatistics.of(rows, generator)
                found[layer] = seen.merged(found[layer]) if layer in found else seen

    batches = group_by_length(model, batches)
    with contextlib.ExitStack() as stack, eval_mode(model), torch.no_grad(), FastMatmuls():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        for batch in batches:
            padding = Padding(model, batch)  # `record` reads this variable.
            batch.run(model)
            if not all(seen.largest.isfinite().all() for seen in found.values()):
                raise ValueError(f"calibration {batch.name} gives a layer NaN or inf.")
    return found


def input_statistics_without_data(
    model: nn.Module, layers: Collection[nn.Module]
) -> dict[nn.Module, InputStatistics]:
    """Estimate `input_statistics` from one forward pass on random tokens, pixels or audio.

    The channels that hold outliers are a property of the weights, so random inputs reveal them
    about as well as real ones do. If the whole model takes no such input, the transformers models
    inside it are run. Layers that no pass reaches are left out of the result.
    """
    # Some models, such as RWKV, divide their weights in place on the first inference pass. Running
    # such a model here would change it. `rescaled_linears` lists those layers.
    if rescaled_linears(model):
        return {}
    clone = shallow_clone(model)  # It shares the weights, and protects the model's other state.
    clones = dict(zip(model.modules(), clone.modules(), strict=True))
    wanted = {clones[layer] for layer in layers}
    found: dict[nn.Module, InputStatistics] = {}
    for part in clone.modules():
        # Only transformers models have `main_input_name`, which says what input they take.
        if part is not clone and not hasattr(part, "main_input_name"):
            continue
        inside = wanted.intersection(part.modules())
        if inside and inside.isdisjoint(found):
            # A model may lack the usual config fields, or reject the random inputs.
            with contextlib.suppress(ValueError, AttributeError):
                batch = random_inputs(part, batch=1, tokens=_RANDOM_TOKENS)
                # `FastMatmuls` replaces torch's slow CPU matmuls by faster equivalents.
                with preserving_rng(part), FastMatmuls():
                    found |= input_statistics(part, inside, read_batches(part, [batch]))
    return {layer: found[clones[layer]] for layer in layers if clones[layer] in found}
