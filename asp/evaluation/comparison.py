"""`compare`, which measures how far a model's outputs are from those of a reference model.

*Agreement* says how often an application would get the reference's answer; see agreement.py. The
*divergence* is the KL divergence if the output has `logits`, and otherwise the squared error
relative to the reference's squared norm. A *row* of logits holds the scores of one token or sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp._compat.language_models import is_causal
from asp._compat.pickles import keep_pickle_path
from asp._progress import progress
from asp._text import table
from asp.calibration.algebra import full_precision
from asp.calibration.batches import Batch, Calibration, Padding, eval_mode, iter_batches
from asp.calibration.fast_matmuls import FastMatmuls
from asp.calibration.outputs import embeddings_of, field_of, float_tensors_of, logits_of
from asp.evaluation.agreement import Agreement, Measure, measure_for
from asp.evaluation.divergence import divergence_ratios, mean_ratio
from asp.state.weights import Weight, substituted_weights, unwrap


@keep_pickle_path  # Pickles name this class, so it must stay loadable under its name.
@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Print it, or read its fields. Those that do not apply are None."""

    divergence: float  # The KL divergence per row of logits, or else the relative squared error.
    top1_agreement: float | None = None  # The fraction of rows of logits with the same argmax.
    cosine: float | None = None  # The mean cosine similarity of the embeddings or the first output.
    perplexity: float | None = None  # For a causal language model, on the tokens of the inputs.
    reference_perplexity: float | None = None
    agreement: float | None = None  # How often an application would get the reference's answer.
    agreement_standard_error: float | None = None
    _description: str | None = None  # A sentence that says what `agreement` measures.

    def to_dict(self) -> dict[str, float]:
        """Return the figures that are not None."""
        return {name: value for name, value in vars(self).items() if isinstance(value, float | int)}

    def __repr__(self) -> str:
        measure = "relative squared error" if self.top1_agreement is None else "KL"
        rows = [
            (f"divergence ({measure})", self.divergence, ".4g"),
            # Beside `agreement`, this would either repeat it or hide the damage that it shows.
            ("top-1 agreement", None if self._description else self.top1_agreement, ".2%"),
            ("cosine", self.cosine, ".4f"),
            ("perplexity", self.perplexity, ".2f"),
            ("perplexity of the reference", self.reference_perplexity, ".2f"),
        ]
        cells = [[label, format(value, spec)] for label, value, spec in rows if value is not None]
        headline = [f"Agreement: {self._description}"] if self._description else []
        return "\n".join([*headline, *table(cells)])


def compare(model: nn.Module, reference: nn.Module, inputs: Calibration) -> Comparison:
    """Measure how far a model's outputs are from a reference model's.

    It needs no labels, and changes neither model.

    Args:
        model: A pruned model, or one that asp has compressed or quantized for inference.
        reference: The model to compare with, usually a copy from before pruning.
        inputs: Batches like the `calibration` of `prune_model`, but ones that pruning has not seen.
            They are read once, and padding tokens are ignored.

    >>> layer = nn.Linear(8, 4)
    >>> compare(layer, layer, [torch.randn(16, 8)])
    divergence (relative squared error)  0
    cosine                               1.0000
    """
    model, reference = unwrap(model), unwrap(reference)
    metrics = Metrics(reference)
    with eval_mode(model, reference):
        for batch in progress(iter_batches(model, inputs, "inputs"), "Comparing", "batch"):
            metrics.add(batch, output_of(model, batch), output_of(reference, batch))
    return metrics.comparison()


def perplexity(model: nn.Module, inputs: Calibration) -> float | None:
    """Return the perplexity that `compare` reports, without running a reference model."""
    metrics = Metrics(model)
    with eval_mode(model):
        for batch in progress(iter_batches(model, inputs, "inputs"), "Evaluating", "batch"):
            metrics.add(batch, output := output_of(model, batch), output)
    return metrics.comparison().perplexity


def output_of(model: nn.Module, batch: Batch, swaps: Sequence[tuple[Weight, Tensor]] = ()) -> Any:
    """Run the model on a batch, without gradients.

    The model uses each tensor in `swaps` instead of the weight that it is paired with.
    `FastMatmuls` sends dense CPU matmuls to faster kernels than torch's defaults.
    """
    with substituted_weights(swaps), torch.no_grad(), FastMatmuls():
        return batch.run(model)


class Metrics:
    """Accumulates the fields of a `Comparison` over batches."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # For each batch, the divergence's numerator and denominator for each output: [outputs, 2].
        self._ratios: list[Tensor] = []
        self._sums: dict[str, Tensor] = {}  # For each other field, a sum and a count of values.
        self.measure: Measure | None = None  # Of agreement. The first batch's output selects it.

    def add(self, batch: Batch, output: object, target: object) -> None:
        """Add one batch, given the outputs of the model and of the reference."""
        padding = Padding(self._model, batch)  # Its methods drop the rows of padding tokens.
        ratios = [list(map(float, ratio)) for ratio in divergence_ratios(output, target, padding)]
        self._ratios.append(torch.tensor(ratios, dtype=torch.float64, device="cpu"))
        if not self._ratios[-1].isfinite().all():
            raise ValueError(
                f"the outputs for {batch.name} hold NaN or inf. Check the batch, and the "
                "models' dtypes."
            )
        measure = measure_for(self._model, target)
        if len(self._ratios) == 1:
            self.measure = measure
        # A batch's output may have another form, as when a model squeezes a batch of one sample.
        if self.measure is not None and type(measure) is type(self.measure):
            self.measure.add(output, target, batch, padding)
        if (logits := logits_of(output)) is None:
            a, b = (padding.output_rows(_embeddings(out)).float().cpu() for out in (output, target))
            if a.shape[1] > 1:
                cosines = F.cosine_similarity(a, b, eps=1e-30)
                # Equal rows count as 1, even if they are all zeros.
                self._add_values("cosine", cosines.masked_fill((a == b).all(dim=1), 1))
            return
        both_logits = logits, field_of(target, "logits")
        top1 = (padding.logit_rows(x.argmax(dim=-1, keepdim=True)).cpu() for x in both_logits)
        self._add_values("top1_agreement", torch.eq(*top1))
        inputs = dict(batch.named_tensors(self._model))
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if is_causal(self._model) and ids is not None and ids.shape == logits.shape[:2]:
            is_real = mask != 0 if mask is not None and mask.shape == ids.shape else ids >= 0
            for name, x in zip(("perplexity", "reference_perplexity"), both_logits, strict=True):
                self._add_values(name, _next_token_losses(x, ids, is_real))

    def divergence(self) -> float:
        """Return the divergence over all the batches that were added."""
        if len({ratios.shape for ratios in self._ratios}) > 1:
            raise ValueError("the model's number of outputs differs between batches.")
        return max(0.0, float(mean_ratio(torch.stack(self._ratios).sum(dim=0))))

    def standard_error(self) -> float:
        """Estimate the divergence's standard error from its spread between batches."""
        by_batch = torch.stack(list(map(mean_ratio, self._ratios)))
        return float(by_batch.std()) / math.sqrt(len(by_batch)) if len(by_batch) > 1 else 0.0

    def agreement(self) -> Agreement | None:
        """Return the agreement so far, or None if it cannot be measured."""
        with full_precision(torch.device("cpu")):
            return self.measure.result() if self.measure else None

    def comparison(self) -> Comparison:
        """Return the result so far. A perplexity is the exponential of the mean token loss."""
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        fields = {name: float(x.exp() if "perplexity" in name else x) for name, x in means.items()}
        if (found := self.agreement()) is not None:
            fields |= {"agreement": found.value, "agreement_standard_error": found.standard_error}
        return Comparison(self.divergence(), **fields, _description=found and str(found))

    def _add_values(self, name: str, values: Tensor) -> None:
        """Add `values` to the running mean for the `Comparison` field `name`."""
        total = values.double().sum()
        self._sums[name] = total.new_tensor([total, values.numel()]) + self._sums.get(name, 0)


def _next_token_losses(logits: Tensor, ids: Tensor, is_real: Tensor) -> Tensor:
    """Return the cross-entropy of each real (not padding) token that follows another real one."""
    losses = torch.empty(is_real[:, 1:].shape, dtype=torch.float32, device="cpu")
    # Go one sequence at a time, as converting all logits to float32 would take too much memory.
    for i, tokens in enumerate(ids.to(logits.device)):
        losses[i] = F.cross_entropy(logits[i, :-1].float(), tokens[1:].long(), reduction="none")
    return losses[(is_real[:, 1:] & is_real[:, :-1]).cpu()]


def _embeddings(output: object) -> Tensor:
    """Return the output's embeddings, or else its first tensor. An image becomes one vector."""
    if (tensor := embeddings_of(output)) is None:
        tensor = float_tensors_of(output)[0]
    return tensor.flatten(1) if tensor.dim() > 3 else torch.atleast_1d(tensor)
