"""Agreement: how often an application would get the reference model's answer. It needs no labels.

What counts as an answer depends on the model's task, so each task has its own `Measure`. In this
file, `output` is what the model returns and `target` is what the reference model returns. A
*sample* is one input of a batch, such as a sentence. `padding.logit_rows(x)` flattens a tensor to
one row for each token, and drops the batch's padding tokens.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp.calibration.batches import Batch, Padding
from asp.calibration.outputs import all_embeddings_of, embeddings_of, field_of, logits_of

_NEIGHBOURS = 10
# Measures that compare samples with each other use a random choice of at most this many.
_MAX_KEPT_SAMPLES = 8192
_ROWS_PER_CHUNK = 512  # So many samples at a time are compared with all the others.
_MAX_ANSWER_TOKENS = 30  # The usual limit for SQuAD.


class Agreement(NamedTuple):
    """The result of a `Measure`."""

    value: float  # From 0 to 1.
    standard_error: float
    size: int  # The number of units that it was measured on.
    unit: str  # Such as "samples" or "entities".
    task: str  # Such as "classifier".
    meaning: str  # The words that follow the percentage in a report.

    def __str__(self) -> str:
        return (
            f"{self.value:.1%} {self.meaning} (standard error {self.standard_error:.1%}, "
            f"on {self.size:,} {self.unit})."
        )


class Measure:
    """Accumulates agreement over batches, in bounded memory. There is a subclass for each task."""

    task: str
    meaning: str
    unit = "samples"

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        raise NotImplementedError

    def result(self) -> Agreement | None:
        """Return the agreement so far, or None if the batches held nothing to agree on."""
        raise NotImplementedError


def measure_for(model: nn.Module, output: object) -> Measure | None:
    """Return the measure for a model that gave this output, or None if its task is unknown."""
    if field_of(output, "start_logits") is not None and field_of(output, "end_logits") is not None:
        return _AnswerSpans(model)
    if embeddings := all_embeddings_of(output):
        # With two kinds, such as of texts and of images, one would hide any damage to the other.
        return _Neighbours() if len(embeddings) == 1 else None
    if _scores_of(output) is not None:
        return _PairOrder()
    if (logits := logits_of(output)) is None:
        return None
    # The transformers model may be inside a wrapper.
    inner = next((module for module in model.modules() if hasattr(module, "config")), model)
    config, class_name = getattr(inner, "config", None), type(inner).__name__
    if logits.dim() == 2:
        is_multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
        return _LabelSets() if is_multi_label else _TopClass()
    # In object detection and in CTC speech recognition, most rows say "nothing", so their top class
    # would hide any damage.
    if field_of(output, "pred_boxes") is not None or class_name.endswith("ForCTC"):
        return None
    names = getattr(config, "id2label", None) or {}
    labels = [str(names.get(index, index)) for index in range(len(names))]
    is_tagger = "TokenClassification" in class_name or "O" in labels
    return _Entities(labels) if is_tagger and len(labels) == logits.shape[-1] else _TopToken()


class _Share(Measure):
    """A measure that is the sum of the samples' *hits* over the sum of their *totals*."""

    def __init__(self) -> None:
        # With a row (hits, total, 1) for each sample in X, this is XᵀX. It holds all the sums and
        # the sums of products that the ratio and its variance need.
        self._moments = torch.zeros(3, 3, dtype=torch.float64, device="cpu")

    def _add_samples(self, hits: Tensor, totals: Tensor) -> None:
        rows = torch.stack([x.cpu().double() for x in (hits, totals, torch.ones_like(totals))], 1)
        self._moments += rows.T @ rows

    def result(self) -> Agreement | None:
        (hits_hits, hits_totals, hits), (_, totals_totals, total), _ = self._moments.tolist()
        if not total:
            return None
        share = hits / total
        # The tokens of one sample tend to fail together, so the variance comes from whole samples.
        between_samples = (
            hits_hits - 2 * share * hits_totals + share**2 * totals_totals
        ) / total**2
        # The variance is at least that of one more miss, as a few samples may show none by luck.
        error = math.sqrt(max(between_samples, 1 / (total + 1) ** 2))
        return Agreement(share, error, round(total), self.unit, self.task, self.meaning)


class _TopClass(_Share):
    task, meaning = "classifier", "of the samples get the same class as from the reference model"

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        ours, theirs = (logits_of(x).argmax(dim=1).cpu() for x in (output, target))  # type: ignore[union-attr]
        self._add_samples(ours == theirs, torch.ones_like(ours))


class _LabelSets(_Share):
    """The F1 score of a multi-label classifier, which gives each label with a positive logit."""

    task, unit = "classifier", "labels"
    meaning = "of the reference model's labels are found, as an F1 score"

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        ours, theirs = (field_of(x, "logits").cpu() > 0 for x in (output, target))
        self._add_samples((ours & theirs).sum(dim=1), (ours.sum(dim=1) + theirs.sum(dim=1)) / 2)


class _TopToken(_Share):
    task, unit = "language model", "tokens"
    meaning = "of the tokens get the same top prediction as from the reference model"

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        ours, theirs = (_top_classes(x, padding) for x in (output, target))
        hits = [int((a == b).sum()) for a, b in zip(ours, theirs, strict=True)]
        self._add_samples(torch.tensor(hits), torch.tensor([len(tokens) for tokens in ours]))


class _Entities(_Share):
    """The F1 score of a tagger's entities. Both the type and the span of an entity must match."""

    task, unit = "tagger", "entities"
    meaning = "of the reference model's entities are found, as an F1 score"

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__()
        # Each label as (prefix, type): ("B", "PER") for "B-PER", and ("I", "PER") for "PER".
        matches = (re.fullmatch(r"(?:([BIESLU])[-_])?(.*)", label, re.DOTALL) for label in labels)
        self._labels = [(match[1] or "I", match[2]) for match in matches if match]
        # The label of tokens that are in no entity. It is -1 if there is none, and None if unknown.
        self._outside = labels.index("O") if "O" in labels else None

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        ours, theirs = (_top_classes(x, padding) for x in (output, target))
        if self._outside is None:
            # The labels may have no names. A label that most tokens get then stands for "O".
            counts = torch.cat(theirs).bincount(minlength=1)
            self._outside = int(counts.argmax()) if 2 * counts.max() > counts.sum() else -1
        pairs = [
            (set(self._spans(a)), set(self._spans(b))) for a, b in zip(ours, theirs, strict=True)
        ]
        hits, totals = zip(*((len(a & b), (len(a) + len(b)) / 2) for a, b in pairs), strict=True)
        self._add_samples(torch.tensor(hits), torch.tensor(totals))

    def _spans(self, classes: Tensor) -> Iterator[tuple[str, int, int]]:
        """Yield the type, start and end of each entity in one sample, in any BIO-like scheme."""
        start, previous_prefix, previous_type = 0, "", None
        labels = [self._labels[i] if i != self._outside else ("", None) for i in classes.tolist()]
        for position, (prefix, entity_type) in enumerate([*labels, ("", None)]):
            begins = prefix in ("B", "S", "U") or previous_prefix in ("E", "L", "S", "U")
            if begins or entity_type != previous_type:
                if previous_type is not None:
                    yield previous_type, start, position
                start = position
            previous_prefix, previous_type = prefix, entity_type


class _AnswerSpans(_Share):
    """The overlap of the best answer spans, as the F1 score of their tokens."""

    task = "question answering model"
    meaning = "of an answer overlaps with the reference model's answer, on average"

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        is_allowed = torch.ones_like(
            field_of(output, "start_logits"), dtype=torch.bool, device="cpu"
        )
        for name, mask in batch.named_tensors(self._model):
            # The passage has the token type 1, if the model has token types.
            if name in ("attention_mask", "token_type_ids") and mask.shape == is_allowed.shape:
                is_allowed &= (mask.cpu() != 0) | ~mask.cpu().any(dim=1, keepdim=True)
        is_allowed[:, 0] = True  # The first token stands for "no answer".
        (start, end), (other_start, other_end) = (
            _best_span(x, is_allowed) for x in (output, target)
        )
        shared = (end.minimum(other_end) - start.maximum(other_start)).clamp(min=0)
        overlaps = 2 * shared / (end - start + other_end - other_start)
        self._add_samples(overlaps, torch.ones_like(overlaps))


def _best_span(output: object, is_allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and the exclusive end of each sample's highest-scoring span."""
    starts, ends = (
        field_of(output, name).float().cpu().masked_fill(~is_allowed, -math.inf)
        for name in ("start_logits", "end_logits")
    )
    # [sample, start, length - 1]
    ends = F.pad(ends, (0, _MAX_ANSWER_TOKENS - 1), value=-math.inf).unfold(
        1, _MAX_ANSWER_TOKENS, 1
    )
    best = (starts[..., None] + ends).flatten(1).argmax(dim=1)
    start = best // _MAX_ANSWER_TOKENS
    return start, start + best % _MAX_ANSWER_TOKENS + 1


def _top_classes(output: object, padding: Padding) -> tuple[Tensor, ...]:
    """Return each sample's top classes, for its tokens that are not padding."""
    top = field_of(output, "logits").argmax(dim=-1, keepdim=True)
    samples = torch.arange(len(top), device=top.device)[:, None, None].expand_as(top)
    classes, owners = (padding.logit_rows(x).flatten().cpu() for x in (top, samples))
    return classes.split(owners.bincount(minlength=len(top)).tolist())


class _BetweenSamples(Measure):
    """A measure that compares each sample with all the others, and so must keep their outputs."""

    # Each comparison counts for two samples, so their scores are not independent. This factor
    # corrects the standard error for that.
    error_factor: float

    def __init__(self) -> None:
        # Each chunk has random keys, the model's outputs and the reference's. Keeping the samples
        # with the lowest keys gives a uniform choice from a stream of any length.
        self._chunks: list[Sequence[Tensor]] = []
        self._rows, self._generator = 0, torch.Generator().manual_seed(0)

    def _keep(self, ours: Tensor, theirs: Tensor) -> None:
        keys = torch.rand(len(ours), generator=self._generator, device="cpu")
        self._chunks.append(
            [keys, *(x.to("cpu", torch.float32, copy=True) for x in (ours, theirs))]
        )
        self._rows += len(keys)
        if self._rows > 2 * _MAX_KEPT_SAMPLES:
            self._shrink()

    def _shrink(self) -> Sequence[Tensor]:
        columns = [torch.cat(column) for column in zip(*self._chunks, strict=True)]
        chosen = columns[0].argsort()[:_MAX_KEPT_SAMPLES].sort().values
        self._chunks, self._rows = [[column[chosen] for column in columns]], len(chosen)
        return self._chunks[0]

    def result(self) -> Agreement | None:
        if self._rows < 3:
            return None
        _, ours, theirs = self._shrink()
        shares = _Share()
        shares.task, shares.meaning = self.task, self.meaning.format(k=_neighbours(len(ours)))
        for rows in torch.arange(len(ours), device="cpu").split(_ROWS_PER_CHUNK):
            shares._add_samples(*self._compare(rows, ours, theirs))
        if (found := shares.result()) is None:
            return None
        return found._replace(
            standard_error=self.error_factor * found.standard_error, size=len(ours)
        )

    def _compare(self, rows: Tensor, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hits and the totals of the samples with the indices `rows`."""
        raise NotImplementedError


class _Neighbours(_BetweenSamples):
    """The share of each sample's nearest neighbours, by cosine similarity, that stay."""

    task, error_factor = "embedder", math.sqrt(2)
    meaning = "of each sample's {k} nearest neighbours are the same as with the reference model"

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        ours, theirs = (F.normalize(embeddings_of(x).float(), dim=1) for x in (output, target))  # type: ignore[union-attr]
        self._keep(ours, theirs)

    def _compare(self, rows: Tensor, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        # A sample is not its own neighbour.
        ours, theirs = (
            (x[rows] @ x.T).scatter_(1, rows[:, None], -math.inf) for x in (ours, theirs)
        )
        k = _neighbours(ours.shape[1])
        # Going by the last neighbour's similarity lets duplicate samples stand in for each other.
        limit = theirs.topk(k).values[:, -1:]
        return (theirs.gather(1, ours.topk(k).indices) >= limit).sum(dim=1), torch.full_like(
            rows, k
        )


class _PairOrder(_BetweenSamples):
    """The share of pairs of samples that keep their order. The reference's ties do not count."""

    task, error_factor = "reranker", 2
    meaning = "of the pairs of samples are ranked in the same order as by the reference model"

    def add(self, output: Any, target: Any, batch: Batch, padding: Padding) -> None:
        self._keep(_scores_of(output), _scores_of(target))  # type: ignore[arg-type]

    def _compare(self, rows: Tensor, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        ours, theirs = ((x[rows, None] - x).sign() for x in (ours, theirs))
        return (ours * theirs > 0).sum(dim=1), theirs.count_nonzero(dim=1)


def _neighbours(samples: int) -> int:
    """Return how many neighbours to compare. Among few samples, ten would match by chance."""
    return min(_NEIGHBOURS, (samples - 1) // 2)


def _scores_of(output: object) -> Tensor | None:
    """Return the output as a vector if it is one number for each sample, and otherwise None."""
    for scores in (field_of(output, "logits"), field_of(output, "scores"), output):
        if isinstance(scores, Tensor):
            return scores.flatten() if scores.dim() and scores.shape[1:] in ((), (1,)) else None
    return None
