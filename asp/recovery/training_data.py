"""Streams the batches that distillation trains on, and divides them among the ranks of a job.

The data is read one *window* of batches at a time, so it may be endless or larger than memory. Each
window is shuffled. A few batches of the first window are held out, to check the training on.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import torch
import xxhash
from torch import Tensor, nn

from asp.calibration.batches import Batch, Calibration, iter_batches, read_batches
from asp.calibration.rebatching import group_by_length, split_batches
from asp.calibration.spool import Spool
from asp.distributed import fsdp
from asp.distributed.processes import from_every_process, from_first_process, rank_and_count
from asp.evaluation import holdout
from asp.graph.nested import copy_nested, tensors_in

_WINDOW = 1024  # In batches.
_EPOCHS, _MIN_STEPS = 2, 128  # For the default number of steps.
# With fewer batches, each is split up. For the same work, more and smaller steps learn more.
_MIN_BATCHES = 60
_TOKENS_PER_BATCH = 512  # Padded texts are regrouped into batches of this size.
_EXAMPLES = 32  # In batches.


class TrainingData:
    """One rank's view of the data. The constructor is collective.

    Attributes:
        held_out: Batches to check on. They are the same on every rank.
        has_held_out: False if the data is a single batch, which must then also serve as `held_out`.
        examples: Some of the batches to train on, also the same on every rank.
        default_steps: The number of steps for two passes over the data.
        stride: The number of batches of this rank's data that all ranks together take in one step.
    """

    def __init__(self, model: nn.Module, data: Calibration, steps: int | None, seed: int) -> None:
        self._model, self._data, self._seed = model, data, seed
        rank, count = rank_and_count()
        # Data of unknown length is read no further than the steps need.
        needed = (
            _WINDOW if operator.length_hint(data) else holdout.batches_needed((steps or 1) * count)
        )
        self._window = min(_WINDOW, needed)
        self._later_windows: Iterator[Sequence[Batch]] = iter(())
        if steps is None or isinstance(data, (list, tuple)):
            first, is_all = read_batches(model, data), True
        else:
            self._later_windows = self._read_windows()
            first = next(self._later_windows)
            is_all = len(first) < self._window
        # If the ranks' data differ, the user has already divided it, as with a DistributedSampler.
        is_shared = len(set(from_every_process(digest(tensors_in(first[0]))))) == 1
        self._offset, self.stride = (rank, count) if is_shared else (0, 1)
        # Split the batches until there are about `MIN_BATCHES_TO_SPARE`, so that holding one out
        # costs little data.
        first = held_out = split_batches(
            model, first, holdout.MIN_BATCHES_TO_SPARE if is_all else 1
        )
        if has_held_out := len(first) > 1:
            first, held_out = holdout.hold_out(first)
        self._first = split_batches(model, self._regrouped(first), _MIN_BATCHES if is_all else 1)
        examples = [self._first[index] for index in range(min(len(self._first), _EXAMPLES))]
        steps = max(math.ceil(_EPOCHS * len(self._first) / self.stride), _MIN_STEPS)
        batches = copy_nested((list(self._regrouped(held_out)), examples), torch.device("cpu"))
        shared = from_first_process((*batches, has_held_out, steps))
        self.held_out, self.examples, self.has_held_out, self.default_steps = shared

    def batches(self, skip: int) -> Iterator[Batch]:
        """Yield this rank's batches, after skipping `skip` that were trained on before a restart.

        The batches repeat without end, unless the data is a generator of more than one window.
        """
        generator = torch.Generator().manual_seed(self._seed)
        order = (
            (window, index)
            for window in self._windows()
            for index in torch.randperm(len(window), generator=generator, device="cpu").tolist()
        )
        for window, index in itertools.islice(order, skip + self._offset, None, self.stride):
            yield window[index]

    def _windows(self) -> Iterator[Sequence[Batch]]:
        while True:
            yield self._first
            has_more = False
            for window in self._later_windows:
                has_more = True
                yield self._regrouped(window)
            if has_more and isinstance(self._data, Iterator):
                return
            if has_more:  # The first window is skipped, because it includes the held-out batches.
                self._later_windows = itertools.islice(self._read_windows(), 1, None)

    def _read_windows(self) -> Iterator[Sequence[Batch]]:
        batches = iter_batches(self._model, self._data)
        # A `Spool` keeps its first items in memory, and the rest in a temporary file.
        while window := Spool(itertools.islice(batches, self._window)):
            yield window

    def _regrouped(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        # Regrouping tries one batch on the model. Under FSDP, no rank can run the model alone.
        if fsdp.any_shard(self._model) is not None:
            return batches
        return group_by_length(self._model, batches, _TOKENS_PER_BATCH)


def digest(tensors: Sequence[Tensor] | Iterator[Tensor]) -> str:
    """Return a hash of the tensors' values. Those on the meta device, or sparse, are left out."""
    state = xxhash.xxh3_64()
    for tensor in tensors:
        if not tensor.is_meta and tensor.layout is torch.strided:
            state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
