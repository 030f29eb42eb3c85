"""`compare`."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp._compat.language_models import is_causal
from asp._progress import progress
from asp._table import table
from asp.calibration.batches import (
    Batch,
    Calibration,
    Padding,
    each_batch,
    evaluating,
    named_inputs,
    with_batch_context,
)
from asp.calibration.fast_matmuls import FastProducts
from asp.evaluation.divergence import divergence_terms, field_of, floats_of, logits_of, mean_ratio
from asp.state.weights import unwrap

# An embedding model's answer, beside which it may return its tokens' vectors.
_EMBEDDINGS = ("sentence_embedding", "text_embeds", "image_embeds")


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it, or read it with `to_dict()`, which has the fields that apply."""

    divergence: float  # KL per row of logits, or else the relative squared error
    top1_agreement: float | None  # the share of rows of logits with the same largest
    cosine: float | None  # the mean over the rows of the embeddings, or of the first output
    perplexity: float | None  # of a causal language model, on its own inputs
    reference_perplexity: float | None

    def to_dict(self) -> dict[str, float]:
        return {name: each for name, each in dataclasses.asdict(self).items() if each is not None}

    def __repr__(self) -> str:
        measure = "relative squared error" if self.top1_agreement is None else "KL"
        rows = {
            "divergence": (f"divergence ({measure})", ".4g"),
            "top1_agreement": ("top-1 agreement", ".2%"),
            "cosine": ("cosine", ".4f"),
            "perplexity": ("perplexity", ".2f"),
            "reference_perplexity": ("perplexity of the reference", ".2f"),
        }
        cells = [[rows[key][0], format(each, rows[key][1])] for key, each in self.to_dict().items()]
        return "\n".join(table(cells))


def compare(model: nn.Module, reference: nn.Module, inputs: Calibration) -> Comparison:
    """How far a model's outputs lie from a reference's. It needs no labels, and changes nothing.

    Args:
        model: Pruned, packed or quantized.
        reference: Usually a copy of it from before.
        inputs: Batches, as for `prune_model`, that neither was calibrated on. They are read once,
            and padding does not count.

    >>> layer = nn.Linear(8, 4)
    >>> compare(layer, layer, [torch.randn(16, 8)])
    divergence (relative squared error)  0
    cosine                               1.0000
    """
    model, reference = unwrap(model), unwrap(reference)
    totals = Totals(model)
    with evaluating(model, reference):
        for batch in progress(each_batch(model, inputs, "inputs"), "Comparing", "batch"):
            totals.add(batch, output_of(model, batch), output_of(reference, batch))
    return totals.comparison()


def perplexity(model: nn.Module, inputs: Calibration) -> float | None:
    """Return a causal language model's perplexity as `compare` does, with no reference model."""
    totals = Totals(model)
    with evaluating(model):
        for batch in progress(each_batch(model, inputs, "inputs"), "Evaluating", "batch"):
            output = output_of(model, batch)
            totals.add(batch, output, output)
    return totals.comparison().perplexity


def output_of(model: nn.Module, batch: Batch) -> Any:
    args, kwargs = batch.fresh(model)
    with torch.no_grad(), with_batch_context(batch, model), FastProducts():
        return model(*args, **kwargs)


class Totals:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._terms: list[Tensor] = []  # for each batch: [output, numerator and denominator]
        self._means: dict[str, Tensor] = {}  # by name: the sum, and the count

    def add(self, batch: Batch, output: Any, target: Any) -> None:
        padding = Padding(self._model, batch.args, batch.kwargs)
        terms = divergence_terms(output, target, padding)
        sums = torch.tensor(
            [list(map(float, each)) for each in terms], dtype=torch.float64, device="cpu"
        )
        if not sums.isfinite().all():
            raise ValueError(
                f"the outputs for batch {batch.number} hold NaN or inf. Check the batch, and the "
                "models' dtypes."
            )
        self._terms.append(sums)
        if (logits := logits_of(output)) is None:
            ours, theirs = (
                padding.output_rows(_embeddings(each)).float().cpu() for each in (output, target)
            )
            if ours.shape[1] > 1:
                cosines = F.cosine_similarity(ours, theirs, eps=1e-30)
                self._count("cosine", cosines.masked_fill((ours == theirs).all(dim=1), 1))
            return
        wanted = field_of(target, "logits")
        best = (
            padding.logit_rows(each.argmax(dim=-1, keepdim=True)).cpu() for each in (logits, wanted)
        )
        self._count("top1_agreement", torch.eq(*best))
        given = dict(named_inputs(self._model, batch.args, batch.kwargs))
        ids = given.get("input_ids")
        if is_causal(self._model) and ids is not None and ids.shape == logits.shape[:2]:
            mask = given.get("attention_mask", ids)
            is_real = mask != 0 if mask is not ids and mask.shape == ids.shape else ids >= 0
            counts = is_real[:, 1:] & is_real[:, :-1]
            for name, own in (("perplexity", logits), ("reference_perplexity", wanted)):
                for scores, tokens, kept in zip(own, ids.to(own.device), counts, strict=True):
                    losses = F.cross_entropy(
                        scores[:-1].float(), tokens[1:].long(), reduction="none"
                    )
                    self._count(name, losses.cpu()[kept.cpu()])

    def divergence(self) -> float:
        if len({each.shape for each in self._terms}) > 1:
            raise ValueError("the model returns another number of outputs for some batches.")
        total = torch.stack(self._terms).sum(dim=0)
        return max(0.0, float(mean_ratio([(above, below) for above, below in total])))

    def standard_error(self) -> float:
        """Of the divergence, from how the batches differ."""
        each = [mean_ratio([(above, below) for above, below in sums]) for sums in self._terms]
        return float(torch.stack(each).std()) / math.sqrt(len(each)) if len(each) > 1 else 0.0

    def comparison(self) -> Comparison:
        means = {name: above / count for name, (above, count) in self._means.items() if count}
        values: Any = {
            field.name: float(mean.exp() if "perplexity" in field.name else mean)
            if (mean := means.get(field.name)) is not None
            else None
            for field in dataclasses.fields(Comparison)
        }
        return Comparison(**values | {"divergence": self.divergence()})

    def _count(self, name: str, values: Tensor) -> None:
        own = torch.tensor(
            [values.double().sum(), values.numel()], dtype=torch.float64, device="cpu"
        )
        self._means[name] = own + self._means.get(name, 0)


def _embeddings(output: Any) -> Tensor:
    named = (field_of(output, name) for name in _EMBEDDINGS)
    first = next((each for each in named if isinstance(each, Tensor)), floats_of(output)[0])
    return first.flatten(1) if first.dim() > 3 else torch.atleast_1d(first)
