"""The loss that distillation minimises, which depends on what the model returns.

The *teacher* is the dense model that the pruned model is trained to match. A *block* is an element
of a `ModuleList` or `Sequential` that has submodules, such as a transformer layer.

A language model's logits say enough by themselves, so its loss is their KL divergence. Other
models' few outputs carry too little information to repair millions of weights from a few thousand
samples. Their loss therefore also includes the errors of the hidden states after each pruned block.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp.calibration.batches import Batch, Padding
from asp.calibration.outputs import embeddings_of, float_tensors_of, logits_of
from asp.evaluation.comparison import output_of
from asp.evaluation.divergence import divergence, relative_squared_error
from asp.state import model_state
from asp.state.weights import named_modules, unwrapped_key

LossFn = Callable[[Any, Any], Tensor]
# Beside the blocks' loss, a classifier's loss is this factor times the relative squared error of
# its logits. Their KL divergence is not used, because it is noisy when the classifier is confident.
_LOGIT_WEIGHT = 0.1
# An embedder's loss also has this factor times the relative squared error of its similarities to
# other samples, which decide its nearest neighbours.
_SIMILARITY_WEIGHT = 0.5
_MIN_CORRELATION = 0.5  # Hidden states that are less alike than this are left out of the loss.


class Loss(NamedTuple):
    total: Tensor
    blocks: float  # The part of the total that comes from the blocks' hidden states.


class Objective(contextlib.ExitStack):
    """A context that records the outputs of the model's pruned blocks, and of the teacher's.

    If the teacher is an embedder, `examples` are the batches that similarities are measured to.
    """

    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        examples: Sequence[Batch],
        loss_fn: LossFn | None,
    ) -> None:
        super().__init__()
        self._model, self._loss_fn = model, loss_fn
        self._anchors = None if loss_fn else _centred_embeddings(teacher, examples)
        teachers = dict(named_modules(teacher))
        # `unwrapped_key` drops name levels that wrappers such as `torch.compile` add.
        blocks = [(unwrapped_key(name), block) for name, block in _pruned_blocks(model)]
        self._pairs = [(block, teachers[name]) for name, block in blocks if name in teachers]
        self._hidden: dict[nn.Module, Tensor] = {}
        for block in (block for pair in self._pairs for block in pair if loss_fn is None):
            self.enter_context(block.register_forward_hook(self._record))

    def loss(self, output: object, target: object, batch: Batch) -> Loss:
        """Return the loss, given the outputs of the latest passes of the model and the teacher."""
        if self._loss_fn is not None:
            return Loss(self._loss_fn(output, target), 0.0)
        padding, logits = Padding(self._model, batch), logits_of(output)
        # The teacher's hidden states stay, as one pass of it may serve several of the model.
        pairs = [(self._hidden.pop(a, None), self._hidden.get(b)) for a, b in self._pairs]
        hidden = [(a, b) for a, b in pairs if a is not None and b is not None and _line_up(a, b)]
        if not hidden or (logits is not None and logits.numel() >= hidden[-1][0].numel()):
            return Loss(divergence(output, target, padding) + self._similarity(output, target), 0.0)
        blocks = relative_squared_error([a for a, _ in hidden], [b for _, b in hidden], padding)
        scale = 1 if logits is None else _LOGIT_WEIGHT
        outputs = scale * relative_squared_error(output, target, padding)
        return Loss(blocks + outputs + self._similarity(output, target), blocks.item())

    def _similarity(self, output: object, target: object) -> Tensor | float:
        ours, theirs = embeddings_of(output), embeddings_of(target)
        if self._anchors is None or ours is None or theirs is None:
            return 0.0
        ours, theirs = (F.normalize(x.float().to(ours.device), dim=1) for x in (ours, theirs))
        anchors = self._anchors.to(ours.device)
        errors = ((ours - theirs) @ anchors.T).square().sum()
        signal = (theirs @ anchors.T).square().sum()
        return _SIMILARITY_WEIGHT * errors / signal.clamp(min=1e-12)

    def _record(self, block: nn.Module, inputs: object, output: object) -> None:
        if tensors := float_tensors_of(output):
            self._hidden[block] = tensors[0]


def _line_up(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether two hidden states have their channels in the same order.

    They do not if pruning permuted the channels. The states are then uncorrelated, once the offset
    that all their channels share is removed.
    """
    if ours.shape != theirs.shape:
        return False
    a, b = (x.detach().flatten().float().to(ours.device) for x in (ours, theirs))
    return bool(F.cosine_similarity(a - a.mean(), b - b.mean(), dim=0) > _MIN_CORRELATION)


def _centred_embeddings(teacher: nn.Module, examples: Sequence[Batch]) -> Tensor | None:
    """Return the teacher's unit-length embeddings minus their mean, or None if it gives none.

    The mean is removed because it adds the same amount to a sample's similarity to every other.
    """
    rows = []
    for batch in examples:
        if (embeddings := embeddings_of(output_of(teacher, batch))) is None:
            return None
        rows.append(F.normalize(embeddings.float(), dim=1))
    anchors = torch.cat(rows)
    return anchors - anchors.mean(dim=0) if len(anchors) > 1 else None


def _pruned_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and module of each outermost block that contains a masked weight."""
    for name, child in module.named_children():
        is_block = isinstance(module, (nn.ModuleList, nn.Sequential)) and any(child.children())
        if is_block and not isinstance(child, nn.ModuleList) and model_state.masked_weights(child):
            yield prefix + name, child
        else:
            yield from _pruned_blocks(child, f"{prefix}{name}.")
