"""Estimates how much the model's output depends on each layer's outputs (the Fisher matrix).

The *divergence* measures a change of the model's outputs: it is the KL divergence for logits, and
otherwise the relative squared error. A random vector v is drawn in the space of the model's
outputs. It is scaled so that, for a small change d of those outputs, (v · d)² is on average the
divergence that d causes. Backpropagating v gives a gradient g at each layer's outputs. For a small
change d of that layer's outputs, (g · d)² is then also the divergence on average. The second moment
G of g is the output-side Kronecker factor of the Fisher matrix, as in K-FAC. Only square *blocks*
on the diagonal of G are stored. A *row* is the gradient g of one token.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from asp.calibration.algebra import fast_dtype, full_precision, mixed_precision, times_transposed
from asp.calibration.batches import Batch, Padding, eval_mode, is_out_of_memory
from asp.calibration.fast_matmuls import is_checkpointed
from asp.calibration.interception import Interceptor, RunMatmul, WeightLookup
from asp.calibration.matmul_calls import WeightUse
from asp.calibration.outputs import embeddings_of, float_tensors_of, logits_of
from asp.state.snapshot import snapshot_modules

GradientHook = Callable[[Tensor], None]
# Called for each matmul with a weight. Its arguments are the weight's index, a `WeightUse` (the
# view of the weight that is multiplied, and its inputs), the matmul's output, and a function that
# runs the matmul again. It returns the hook that receives the output's gradient.
MakeHook = Callable[[int, WeightUse, Tensor, RunMatmul], GradientHook]
_ENOUGH_ROWS = 8192  # No more batches are read once half the layers have this many gradient rows.
_MAX_TOTAL_ENTRIES, _MAX_BLOCK_SIZE = 1 << 28, 1536  # They bound the memory of all the factors.
# The share of the measured G in the G that is used. The rest is a multiple of the identity. The
# measured G is not fully trusted, because later layers are still to be pruned, and because real
# data may differ from the calibration data.
_TRUST = 0.75
# An embedder's users care about the similarities between samples. So this share of G weighs the
# errors that change those, and the rest weighs all directions of the embedding alike.
_SIMILARITY_SHARE = 0.5


@dataclass
class FisherFactor:
    """The factor G for one weight. Without blocks, it is a multiple of the identity."""

    # The diagonal blocks of G, up to scale. Only a linear that uses its whole weight has them.
    blocks: list[Tensor] = field(default_factory=list)
    sum_of_squares: float = 0.0  # Of all gradient entries.
    entries: int = 0  # The number of gradient entries.
    # The sum of ‖row‖⁴ over the rows in `blocks`, from which their sampling noise is estimated.
    sum_of_fourth_powers: float = 0.0

    @property
    def mean_square(self) -> float:
        """The mean of G's diagonal, or 1 if no gradient was measured."""
        return self.sum_of_squares / self.entries if self.entries else 1

    def loss_increase(self, error: Tensor, hessian: Tensor) -> float:
        """Return trace(G E H Eᵀ), the second-order loss increase from adding E to the weight.

        E is `error`. H is `hessian`: XᵀX for the layer's inputs X, or only its diagonal.
        """
        # `times_transposed(a, b)` is `a @ b.T`, here and below.
        error_h = times_transposed(error, hessian) if hessian.dim() == 2 else error * hessian
        if not (blocks := self.regularized_blocks()):
            return self.mean_square * float((error_h * error).sum())
        sizes = [len(block) for block in blocks]
        parts = zip(blocks, error_h.split(sizes), error.split(sizes), strict=True)
        traces = (float((g.to(e) * times_transposed(eh, e)).sum()) for g, eh, e in parts)
        return self.mean_square * sum(traces)

    def regularized_blocks(self) -> list[Tensor]:
        """Return the blocks with a mean diagonal near 1, and their sampling noise shrunk away."""
        if not self.blocks or not 0 < self.sum_of_fourth_powers < math.inf:
            return []
        squares = torch.cat([block.diagonal() for block in self.blocks])
        # This is 1 / (the effective number of rows). It is also the variance of a measured
        # correlation between two outputs that are in truth uncorrelated.
        variance = self.sum_of_fourth_powers / float(squares.sum()) ** 2
        scale, blocks = 1 / float(squares.mean()), []
        floor = (1 - _TRUST) * scale * float(squares[squares > 0].median())
        for block in self.blocks:
            diagonal, off_diagonal = block.diagonal() * scale, (block * scale).fill_diagonal_(0)
            noise = variance * float(diagonal.sum() ** 2 - diagonal.square().sum())
            signal = max(0, 1 - noise / max(float(off_diagonal.square().sum()), 1e-30))
            off_diagonal *= _TRUST * signal
            blocks.append(off_diagonal.add_(torch.diag(_TRUST * diagonal + floor)))
        return blocks


def fisher_factors(
    model: nn.Module,
    batches: Sequence[Batch],
    weights: Sequence[Tensor],
    use_bfloat16: bool = False,
    advance: Callable[[float], None] = lambda share: None,
    with_blocks: bool = True,
) -> list[FisherFactor]:
    """Return each weight's factor. All are empty if the model does not support a backward pass.

    After each batch, `advance` is called with the share of the work that the batch was. Unless
    `with_blocks`, only `mean_square` is measured, which needs no memory.
    """
    factors, row_counts = [FisherFactor() for _ in weights], [0] * len(weights)
    total_outputs = sum(max(weight.shape) for weight in weights if weight.dim() == 2)
    block_size = min(_MAX_BLOCK_SIZE, _MAX_TOTAL_ENTRIES // max(1, total_outputs // 2))

    def make_hook(index: int, use: WeightUse, output: Tensor, run: RunMatmul) -> GradientHook:
        # `use.views[0]` is the weight, or the slice of it that is multiplied, with outputs first.
        factor, width = factors[index], len(use.views[0])
        # `use.rows_of` flattens a linear's output to one row per token, without padding tokens. It
        # is None for other ops. Without it, only the mean square of the gradient is collected.
        rows_of = use.rows_of if use.views[0].numel() == weights[index].numel() else None

        def accumulate(gradient: Tensor) -> None:
            rows = (gradient if rows_of is None else rows_of(gradient)).float()
            factor.sum_of_squares += float(rows.square().sum())
            factor.entries += rows.numel()
            row_counts[index] += rows.numel() // width
            if with_blocks and rows_of is not None and len(rows) and block_size > 1:
                # A few tokens, such as the first, have gradients that would drown all the others.
                # So each row's norm is reduced to its square root.
                norms = rows.norm(dim=1, keepdim=True)
                rows = rows / norms.sqrt().clamp(min=1e-30)
                factor.sum_of_fourth_powers += float(norms.square().sum())
                rows = rows.to(fast_dtype(rows, rows.dtype))
                parts = rows.T.contiguous().chunk(math.ceil(width / block_size))
                if not factor.blocks:
                    factor.blocks = [torch.zeros(len(p), len(p), device="cpu") for p in parts]
                for block, part in zip(factor.blocks, parts, strict=True):
                    block += times_transposed(part, part).cpu()

        return accumulate

    generator, lookup = torch.Generator().manual_seed(0), WeightLookup(weights)
    done = 0.0
    for count, batch in enumerate(batches, 1):
        if not backpropagate(
            model,
            batch,
            lookup,
            make_hook,
            generator,
            use_bfloat16=use_bfloat16,
            similarity_share=_SIMILARITY_SHARE,
        ):
            return [FisherFactor() for _ in weights]
        rows = sorted(row_counts)[len(weights) // 2]
        before, done = done, min(1, max(count / len(batches), rows / _ENOUGH_ROWS))
        advance(done - before)
        if rows >= _ENOUGH_ROWS:
            break
    # A weight may get no gradient, for example if the output does not depend on it. It then counts
    # as a typical weight, so that its loss increase is in the same units as the others'.
    if means := sorted(f.sum_of_squares / f.entries for f in factors if f.entries):
        for factor in (factor for factor in factors if not factor.entries):
            factor.sum_of_squares, factor.entries = means[len(means) // 2], 1
    return factors


def backpropagate(
    model: nn.Module,
    batch: Batch,
    lookup: WeightLookup,
    make_hook: MakeHook,
    generator: torch.Generator,
    passes: int = 1,
    after_pass: Callable[[], None] = lambda: None,
    use_bfloat16: bool = False,
    similarity_share: float = 0.0,
) -> bool:
    """Run the batch forwards once, and then backpropagate `passes` random vectors v.

    `lookup` holds the weights whose matmuls get a hook from `make_hook`. The gradients go to those
    hooks, and no parameter gets a `.grad`. `after_pass` is called after each backward pass. The
    result is False if the model failed in either direction. `similarity_share` is as for
    `_random_vectors`.
    """
    with eval_mode(model), torch.inference_mode(False), torch.enable_grad():
        # The snapshot undoes what the pass writes to the modules' attributes and buffers.
        snapshot = snapshot_modules(model.modules())
        hooks = _HookInstaller(lookup, Padding(model, batch), make_hook)
        try:
            # `full_precision` turns off autocast, and TF32 or bfloat16 in float32 matmuls.
            with torch.random.fork_rng(devices=[]), full_precision(lookup.weights[0].device):
                with mixed_precision(lookup.weights[0].device, use_bfloat16), hooks:
                    output = batch.run(model)
                for remaining in reversed(range(passes)):
                    outputs, vectors = _random_vectors(
                        output, hooks.padding, generator, similarity_share
                    )
                    torch.autograd.grad(outputs, hooks.anchor, vectors, retain_graph=remaining > 0)
                    after_pass()
        except (ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return False
        finally:
            snapshot.restore()
    return True


class _HookInstaller(Interceptor):
    """Registers a gradient hook on the output of each matmul with one of the weights."""

    def __init__(self, lookup: WeightLookup, padding: Padding, make_hook: MakeHook) -> None:
        super().__init__(lookup, padding)
        self._make_hook = make_hook
        # This zero is added to each hooked output. Differentiating with respect to it reaches every
        # hook, even in a frozen model, and computes no gradient for any weight.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)

    def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing would rerun its block in the backward pass, without adding
        # `self.anchor`. These saved-tensors hooks override checkpointing's hooks, so the
        # activations are kept and nothing is rerun.
        keep_saved = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with keep_saved if is_checkpointed() else contextlib.nullcontext():
            return super().__torch_function__(*args, **kwargs)

    def on_matmul(self, uses: list[tuple[int, WeightUse]], run: RunMatmul) -> Any:
        """Run an intercepted matmul, and hook its output for each weight in `uses`.

        `Interceptor`, a `TorchFunctionMode`, calls this for every matmul and convolution. `uses` is
        empty if the op involves none of the weights. `run(f)` runs the matmul with `f` applied to
        each tensor operand.
        """
        result = run(_as_constant)
        if not uses:
            return result
        output = (result[0] if isinstance(result, tuple) else result) + self.anchor
        for index, use in dict(uses).items():
            output.register_hook(self._make_hook(index, use, output, run))
        return (output, *result[1:]) if isinstance(result, tuple) else output


def _as_constant(operand: Tensor) -> Tensor:
    """Detach a parameter, and clone an inference tensor because autograd cannot save one."""
    if operand.is_inference():
        return operand.clone()
    return operand.detach() if isinstance(operand, nn.Parameter) else operand


def _random_vectors(
    output: object, padding: Padding, generator: torch.Generator, similarity_share: float
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the model's output tensors as rows, and the part of the random vector v for each.

    v is scaled to match the divergence, as the module's docstring says. `padding` flattens each
    output to one row per token, and leaves out the batch's padding tokens. For embeddings,
    `similarity_share` of v's variance lies along the directions in which the samples differ.
    """
    logits, outputs, vectors = logits_of(output), [], []
    tensors = float_tensors_of(output) if logits is None else [logits]
    for tensor in (tensor for tensor in tensors if tensor.requires_grad):
        rows = padding.output_rows(tensor) if logits is None else padding.logit_rows(tensor)
        vector, values = _random_signs(rows.shape, generator).to(rows.device), rows.detach().float()
        if similarity_share and tensor is embeddings_of(output):
            mixing = _random_signs(torch.Size([len(rows)] * 2), generator).fill_diagonal_(0)
            others = mixing.to(rows.device) @ (values - values.mean(dim=0))
            if (size := others.square().mean().sqrt()) > 0:
                vector *= math.sqrt(1 - similarity_share)
                vector += math.sqrt(similarity_share) * others / size
        if logits is None:
            vector /= (len(tensors) * values.square().sum()).sqrt().clamp(min=1e-6)
        else:  # Give v a covariance proportional to diag(p) - p pᵀ, the KL divergence's Hessian.
            probabilities = values.softmax(dim=1)
            vector *= (probabilities / (2 * len(rows))).sqrt_()
            vector -= probabilities.mul_(vector.sum(dim=1, keepdim=True))
        outputs.append(rows)
        vectors.append(vector.to(rows.dtype))
    return outputs, vectors


def _random_signs(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return a tensor of random ±1.

    Each random byte gives eight signs. That saves time, as logits need tokens × vocabulary signs.
    """
    with torch.device("cpu"):
        signs_of_byte = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float() * 2 - 1
        drawn = torch.randint(256, (math.ceil(shape.numel() / 8),), generator=generator)
    return signs_of_byte.index_select(0, drawn).flatten()[: shape.numel()].view(shape)
