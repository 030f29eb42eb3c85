"""The user's calibration batches, and which of their tokens are padding."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.tensors import tree_map_only
from asp.graph.capture import ExampleInputs, split_inputs

Calibration = Iterable[ExampleInputs]
_MARKS_TOKENS = ("attention_mask", "decoder_attention_mask")
_MARKS_PADDING = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")


@dataclass(frozen=True)
class Batch:
    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def fresh(self, model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies on the model's device, as a forward pass may write to its inputs."""
        device = next(model.parameters(), torch.empty(0)).device
        return tree_map_only(  # type: ignore[no-any-return]
            Tensor, lambda each: each.detach().to(device, copy=True), (self.args, self.kwargs)
        )


def read_batches(model: nn.Module, calibration: Calibration) -> list[Batch]:
    """All of them, so that a generator can be read more than once."""
    if isinstance(calibration, (Tensor, Mapping)):
        calibration = [calibration]
    is_iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if isinstance(calibration, (str, bytes)) or not is_iterable:
        raise TypeError(
            f"calibration must be an iterable of batches, got {type(calibration).__name__}."
        )
    caches = {"use_cache": False} if "use_cache" in _argument_names(model) else {}
    batches = []
    for number, inputs in enumerate(calibration):
        args, kwargs = split_inputs(inputs, f"calibration batch {number}")
        is_positional = "use_cache" in _argument_names(model)[: len(args)]
        batches.append(Batch(number, args, kwargs if is_positional else {**kwargs, **caches}))
    if not batches:
        raise ValueError(
            "calibration holds no batch. If it is a generator, it may have been used up already."
        )
    return batches


class Padding:
    """Drops a batch's padding from any tensor whose leading dimensions are its tokens."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = {**dict(zip(_argument_names(model), args, strict=False)), **kwargs}
        self._real = [
            mask != 0 if name in _MARKS_TOKENS else mask == 0
            for name in (*_MARKS_TOKENS, *_MARKS_PADDING)
            if isinstance(mask := named.get(name), Tensor) and mask.dim() == 2
        ]
        self._real = [real for real in self._real if not real.all()]
        self._is_batch_first = not self._real or is_batch_first(model)

    def rows(self, x: Tensor, is_batch_first: bool | None = None) -> Tensor:
        """[tokens, features]. Where two masks fit `x`, a token must be real in both."""
        is_batch_first = self._is_batch_first if is_batch_first is None else is_batch_first
        matrix, kept = x.reshape(-1, x.shape[-1]), None
        for real in self._real:
            layouts = (real, real.T) if is_batch_first else (real.T, real)
            fitting = [each for each in layouts if x.shape[:-1] in (each.shape, (each.numel(),))]
            if fitting:
                flat = fitting[0].flatten().to(x.device)
                kept = flat if kept is None else kept & flat
        return matrix if kept is None else matrix[kept]


def is_batch_first(model: nn.Module) -> bool:
    return all(getattr(each, "batch_first", True) for each in model.modules())


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """No dropout, no change to batch norm statistics, and no compiling of compiled blocks."""
    modes = {each: each.training for each in itertools.chain(*(m.modules() for m in models))}
    try:
        for module in modes:
            module.training = False
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def blamed(batch: Batch, model: nn.Module) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} fails on calibration batch {batch.number} "
            f"({type(error).__name__}: {error}). A batch holds the model's arguments alone, as a "
            "tensor, a tuple or a mapping: no labels beside them."
        ) from error


def _argument_names(model: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        return []
