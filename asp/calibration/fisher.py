"""How much the model's output depends on each layer's outputs, from one backward pass.

A random direction v is drawn so that (v · a small change of the output)² is on average that
change's divergence. Its gradient at a layer's outputs then says the same of changes there.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from asp._progress import progress
from asp.calibration.algebra import exact, times_transposed
from asp.calibration.batches import Batch, Padding, evaluating, is_out_of_memory, with_batch_context
from asp.calibration.fast_matmuls import is_checkpointed
from asp.calibration.interception import Interceptor, Multiply, WeightIndex
from asp.calibration.matmul_calls import Use
from asp.calibration.outputs import floats_of, logits_of
from asp.state.snapshot import snapshot_modules

# Meets a product with a weight as it runs, and gives what is to get its output's gradient.
Visit = Callable[[int, Use, Tensor, Multiply], Callable[[Tensor], None]]
_ENOUGH_ROWS, _MOST_ENTRIES, _LARGEST_BLOCK = 8192, 1 << 28, 2048
_TRUST = 0.75  # in the correlations: the next layers will change, and so may the data


@dataclass
class OutputFactor:
    """The Fisher matrix's Kronecker factor for one weight's outputs."""

    blocks: list[Tensor] = field(default_factory=list)  # down its diagonal; only a linear has them
    squares: float = 0.0  # of the gradient, summed
    entries: int = 0
    fourths: float = 0.0  # the squares of the squared norms of the rows in the blocks, summed

    @property
    def level(self) -> float:
        """The mean of its diagonal."""
        return self.squares / max(self.entries, 1)

    def harm(self, error: Tensor, moments: Tensor) -> float:
        """tr G E H Eᵀ, of a change E to the weight. Without a backward pass, G is taken to be 1."""
        bent = times_transposed(error, moments) if moments.dim() == 2 else error * moments
        if not (blocks := self.shrunk()):
            return (self.level if self.entries else 1) * float((bent * error).sum())
        sizes = [len(each) for each in blocks]
        parts = zip(blocks, bent.split(sizes), error.split(sizes), strict=True)
        return self.level * sum(
            float((g.to(e) * times_transposed(b, e)).sum()) for g, b, e in parts
        )

    def shrunk(self) -> list[Tensor]:
        """With a diagonal near 1, and without the correlations that are only sampling noise."""
        if not self.blocks or not 0 < self.fourths < math.inf:
            return []
        squares = torch.cat([block.diagonal() for block in self.blocks])
        noise, scale = self.fourths / float(squares.sum()) ** 2, 1 / float(squares.mean())
        floor, blocks = (1 - _TRUST) * scale * float(squares[squares > 0].median()), []
        for block in self.blocks:
            diagonal = block.diagonal() * scale
            off = (block * scale).fill_diagonal_(0)
            chance = noise * float(diagonal.sum() ** 2 - diagonal.square().sum())
            share = _TRUST * max(0, 1 - chance / max(float(off.square().sum()), 1e-30))
            blocks.append(off.mul_(share).add_(torch.diag(_TRUST * diagonal + floor)))
        return blocks


def output_factors(
    model: nn.Module, batches: Sequence[Batch], weights: Sequence[Tensor]
) -> list[OutputFactor]:
    """They are all empty for a model that has no backward pass."""
    factors, rows_seen = [OutputFactor() for _ in weights], [0] * len(weights)
    outputs = [max(weight.shape) for weight in weights if weight.dim() == 2]
    block = min(_LARGEST_BLOCK, _MOST_ENTRIES // max(1, sum(outputs) // 2))

    def visit(number: int, use: Use, y: Tensor, _: Multiply) -> Callable[[Tensor], None]:
        factor, width = factors[number], len(use.views[0])
        rows_of = use.rows_of if use.views[0].numel() == weights[number].numel() else None

        def add(gradient: Tensor) -> None:
            rows = (gradient if rows_of is None else rows_of(gradient)).float()
            factor.squares += float(rows.square().sum())
            factor.entries += rows.numel()
            rows_seen[number] += rows.numel() // width
            if rows_of is not None and len(rows) and block > 1:
                # A few tokens, such as the first, have gradients that would drown all the others.
                norms = rows.norm(dim=1, keepdim=True)
                rows = rows / norms.sqrt().clamp(min=1e-30)
                factor.fourths += float(norms.square().sum())
                parts = rows.T.contiguous().chunk(math.ceil(width / block))
                factor.blocks = factor.blocks or [
                    torch.zeros(len(p), len(p), device="cpu") for p in parts
                ]
                for total, part in zip(factor.blocks, parts, strict=True):
                    total += times_transposed(part, part).cpu()

        return add

    draws = torch.Generator().manual_seed(0)
    for batch in progress(batches, "Weighing outputs", "batch"):
        if not backward(model, batch, WeightIndex(weights), visit, draws, 1):
            return [OutputFactor() for _ in weights]
        if sorted(rows_seen)[len(weights) // 2] >= _ENOUGH_ROWS:
            break
    return factors


def backward(
    model: nn.Module,
    batch: Batch,
    index: WeightIndex,
    visit: Visit,
    draws: torch.Generator,
    directions: int,
    after_each: Callable[[], None] = lambda: None,
) -> bool:
    """Whether the model has such a backward pass. No parameter gets a gradient."""
    with contextlib.ExitStack() as stack:
        for context in (evaluating(model), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(exact(index.weights[0].device))
        stack.callback(snapshot_modules(model.modules()).restore)
        args, kwargs = batch.fresh(model)
        tap = _Tap(index, Padding(model, args, kwargs), visit)
        try:
            with with_batch_context(batch, model), tap:
                output = model(*args, **kwargs)
            for left in reversed(range(directions)):
                outputs, cotangents = _directions(output, tap.padding, draws)
                torch.autograd.grad(outputs, tap.anchor, cotangents, retain_graph=bool(left))
                after_each()
        except (ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return False
    return True


class _Tap(Interceptor):
    def __init__(self, index: WeightIndex, padding: Padding, visit: Visit) -> None:
        super().__init__(index, padding)
        self._visit = visit
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)  # every product needs it

    def __torch_function__(self, *call: Any, **named: Any) -> Any:
        # A checkpoint would run its block again without the anchor. So it gets nothing to drop.
        keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with keep if is_checkpointed() else contextlib.nullcontext():
            return super().__torch_function__(*call, **named)

    def product(self, found: list[tuple[int, Use]], multiply: Multiply) -> Any:
        result = multiply(_constant)
        if not found:
            return result
        y = (result[0] if isinstance(result, tuple) else result) + self.anchor
        for number, use in dict(found).items():
            y.register_hook(self._visit(number, use, y, multiply))
        return (y, *result[1:]) if isinstance(result, tuple) else y


def _constant(operand: Tensor) -> Tensor:
    if operand.is_inference():
        return operand.clone()
    return operand.detach() if isinstance(operand, nn.Parameter) else operand


def _directions(
    output: Any, padding: Padding, draws: torch.Generator
) -> tuple[list[Tensor], list[Tensor]]:
    """As `divergence` measures."""
    logits, outputs, cotangents = logits_of(output), [], []
    floats = floats_of(output) if logits is None else [logits]
    for each in (each for each in floats if each.requires_grad):
        rows = padding.output_rows(each) if logits is None else padding.logit_rows(each)
        noise, values = _signs(rows.shape, draws).to(rows.device), rows.detach().float()
        if logits is None:
            noise /= (len(floats) * values.square().sum()).sqrt().clamp(min=1e-6)
        else:  # its covariance is the softmax's Jacobian
            chances = values.softmax(dim=1)
            noise *= (chances / (2 * len(rows))).sqrt_()
            noise -= chances.mul_(noise.sum(dim=1, keepdim=True))
        outputs.append(rows)
        cotangents.append(noise.to(rows.dtype))
    return outputs, cotangents


def _signs(shape: torch.Size, draws: torch.Generator) -> Tensor:
    """Eight from each draw: a language model needs one for every token of its vocabulary."""
    with torch.device("cpu"):
        table = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float() * 2 - 1
        drawn = torch.randint(256, (math.ceil(shape.numel() / 8),), generator=draws)
    return table.index_select(0, drawn).flatten()[: shape.numel()].view(shape)
