"""The user's calibration batches, and which of their tokens are padding."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asp._native import has_memory
from asp.calibration.spool import Spool
from asp.graph.capture import ExampleInputs, split_inputs
from asp.graph.nested import copy_nested, named_tensors, tensors_in

Calibration = Iterable[ExampleInputs]
_MARKS_TOKENS = ("attention_mask", "decoder_attention_mask")
_MARKS_PADDING = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_NO_LABELS = (
    "A batch holds the model's arguments alone, as a tensor, a tuple or a mapping: no labels "
    "beside them."
)


@dataclass(frozen=True)
class Batch:
    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def fresh(self, model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies on the model's device, as a forward pass may write to its inputs."""
        return copy_nested((self.args, self.kwargs), input_device(model))  # type: ignore[no-any-return]


def input_device(model: nn.Module) -> torch.device:
    loaded = (each.device for each in model.parameters() if not each.is_meta)
    return next(loaded, torch.device("cpu"))  # accelerate moves inputs on for the others


def named_inputs(model: nn.Module, args: Any, kwargs: Any) -> Iterator[tuple[Any, Tensor]]:
    """Yield each tensor of a batch, with the name of the argument or the key that holds it."""
    names = itertools.chain(_argument_names(model), itertools.repeat(None))
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        yield from named_tensors(value, name)


def each_batch(model: nn.Module, inputs: Calibration, role: str = "calibration") -> Iterator[Batch]:
    if isinstance(inputs, (Tensor, Mapping)):
        inputs = [inputs]
    is_iterable = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    if isinstance(inputs, (str, bytes)) or not is_iterable:
        raise TypeError(f"{role} must be an iterable of batches, got {type(inputs).__name__}.")
    names, number = _argument_names(model), -1
    for number, given in enumerate(inputs):
        args, kwargs = split_inputs(given, f"{role} batch {number}")
        if kwargs and _takes_one_mapping(model, kwargs):
            args, kwargs = (given,), {}
        if len(args) == 2 and names[1:2] == ["attention_mask"] and _are_labels(args[1]):
            raise ValueError(
                f"{role} batch {number} would give labels as the attention_mask. {_NO_LABELS}"
            )
        if "use_cache" in names[len(args) :]:
            kwargs["use_cache"] = False
        yield Batch(number, args, kwargs)
    if number < 0:
        raise ValueError(
            f"{role} holds no batch. If it is a generator, it may have been used up already."
        )


def _are_labels(value: Any) -> bool:
    """Longformer's masks go up to 2."""
    is_whole = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
    return is_whole and value.dim() <= 2 and bool(((value < 0) | (value > 2)).any())


def _takes_one_mapping(model: nn.Module, given: Mapping[str, Any]) -> bool:
    """As a SentenceTransformer does."""
    with contextlib.suppress(TypeError, ValueError, StopIteration):
        first = next(iter(inspect.signature(model.forward).parameters.values()))
        is_required = first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
        return is_required and not set(given) & set(_argument_names(model))
    return False


def read_batches(
    model: nn.Module, calibration: Calibration, most: int | None = None
) -> Sequence[Batch]:
    """So that a generator can be read more than once. Of one, it takes at most so many."""
    batches = each_batch(model, calibration)
    if isinstance(calibration, (list, tuple)):
        return list(batches)
    taken = itertools.islice(batches, None if operator.length_hint(calibration) else most)
    # A loader may fill the same tensors again.
    return Spool(
        (Batch(each.number, *copy_nested((each.args, each.kwargs))) for each in taken), _size
    )


def _size(batch: Batch) -> int:
    return sum(each.nbytes for each in tensors_in((batch.args, batch.kwargs)) if has_memory(each))


class Padding:
    """Drops a batch's padding from any tensor whose leading dimensions are its tokens."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = list(named_inputs(model, args, kwargs))
        masks = [
            (name, mask != 0 if name in _MARKS_TOKENS else mask == 0)
            for name, mask in named
            if name in (*_MARKS_TOKENS, *_MARKS_PADDING) and mask.dim() == 2
        ]
        masks = [(name, real) for name, real in masks if not real.all()]
        self._real = self._of_logits = [real for _, real in masks]
        if any(name == "decoder_input_ids" for name, _ in named):
            self._of_logits = [real for name, real in masks if name != "attention_mask"]
        self._is_batch_first = not masks or is_batch_first(model)

    def logit_rows(self, logits: Tensor) -> Tensor:
        """They are a decoder's, also where the encoder has as many tokens."""
        return self._rows(logits, self._of_logits, self._is_batch_first)

    def output_rows(self, output: Tensor) -> Tensor:
        """Of an output with one number for each token, the padding's become zeros."""
        for real in self._real:
            if output.shape == real.shape:
                output = output.masked_fill(~real.to(output.device), 0)
        return self.rows(torch.atleast_1d(output))

    def rows(self, x: Tensor, is_batch_first: bool | None = None) -> Tensor:
        """[tokens, features]. Where two masks fit `x`, a token must be real in both."""
        is_batch_first = self._is_batch_first if is_batch_first is None else is_batch_first
        return self._rows(x, self._real, is_batch_first)

    @staticmethod
    def _rows(x: Tensor, masks: list[Tensor], is_batch_first: bool) -> Tensor:
        matrix, kept = x.reshape(-1, x.shape[-1]), None
        for real in masks:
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
def with_batch_context(batch: Batch, model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"{type(model).__name__} fails on calibration batch {batch.number} "
            f"({type(error).__name__}: {error}). {_NO_LABELS}"
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    is_cpus = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_cpus or isinstance(error, (torch.OutOfMemoryError, MemoryError))


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(
            f"memory ran out, and the model is as it was. {advice}"
        ) from error


def _argument_names(model: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        return []
