"""Reads the user's calibration batches, runs a model on them, and finds their padding tokens.

Calibration batches are sample inputs, on which asp observes a model to prune or quantize it.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asp.calibration.fast_matmuls import FastMatmuls
from asp.calibration.spool import Spool
from asp.distributed import fsdp
from asp.graph.capture import ExampleInputs, split_inputs
from asp.graph.nested import copy_nested, named_tensors
from asp.state.snapshot import snapshot_modules

# Each batch is a tensor, a tuple or list of positional arguments, or a mapping of keyword ones.
Calibration = Iterable[ExampleInputs]
# The names of mask arguments. transformers' masks (`_TOKEN_MASKS`) are nonzero at real tokens.
# Those of torch's own layers (`_PADDING_MASKS`) are nonzero at padding.
_TOKEN_MASKS = ("attention_mask", "decoder_attention_mask")
_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_BATCH_FORMAT_HINT = (
    "A batch must hold only the model's arguments, as a tensor, a tuple or a mapping, with no "
    "labels."
)


@dataclass(frozen=True)
class Batch:
    """The arguments for one call of a model."""

    # The batch's position in the user's data, or None if asp has regrouped the samples.
    number: int | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """Return what error messages call this batch."""
        return "batch (regrouped by length)" if self.number is None else f"batch {self.number}"

    def copy_arguments(self, model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copy the arguments to the model's device, since a forward pass may write to them."""
        return copy_nested((self.args, self.kwargs), input_device(model))

    def run(self, model: nn.Module) -> Any:
        """Return the model's output. If the model fails, raise a ValueError naming this batch."""
        args, kwargs = self.copy_arguments(model)
        try:
            return model(*args, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"{type(model).__name__} fails on calibration {self.name} "
                f"({type(error).__name__}: {error}). {_BATCH_FORMAT_HINT}"
            ) from error

    def named_tensors(self, model: nn.Module) -> Iterator[tuple[Any, Tensor]]:
        """Yield each tensor, with the name of the `forward` argument or the key that holds it."""
        names = itertools.chain(_argument_names(model), itertools.repeat(None))
        for name, value in (*zip(names, self.args, strict=False), *self.kwargs.items()):
            yield from named_tensors(value, name)


def input_device(model: nn.Module) -> torch.device:
    """Return the device to put inputs on: that of the first parameter not on the meta device.

    If accelerate has spread the model over several devices, its hooks move the inputs further.
    """
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def iter_batches(model: nn.Module, data: Calibration, role: str = "calibration") -> Iterator[Batch]:
    """Check the user's batches and yield them one by one.

    `role` is what error messages call the data.
    """
    if isinstance(data, (Tensor, Mapping)):
        data = [data]
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, (str, bytes)) or not is_iterable:
        raise TypeError(f"{role} must be an iterable of batches, got {type(data).__name__}.")
    names, number = _argument_names(model), -1
    for number, inputs in enumerate(data):
        args, kwargs = split_inputs(inputs, f"{role} batch {number}")
        if kwargs and _takes_whole_mapping(model, kwargs):
            args, kwargs = (inputs,), {}
        if len(args) == 2 and names[1:2] == ["attention_mask"] and _looks_like_labels(args[1]):
            raise ValueError(
                f"{role} batch {number} passes labels as the attention_mask. {_BATCH_FORMAT_HINT}"
            )
        # A single forward pass has no use for a transformers model's KV cache.
        if "use_cache" in names[len(args) :]:
            kwargs["use_cache"] = False
        yield Batch(number, args, kwargs)
    if number < 0:
        raise ValueError(f"{role} holds no batches. If it is a generator, it may be used up.")


def read_batches(model: nn.Module, data: Calibration) -> Sequence[Batch]:
    """Return the batches as a sequence that can be read repeatedly, even from a generator."""
    batches = iter_batches(model, data)
    # A `Spool` keeps its first items in memory, and the rest in a temporary file.
    return list(batches) if isinstance(data, (list, tuple)) else Spool(batches)


def _looks_like_labels(value: object) -> bool:
    """Return whether `value` has integers outside 0 to 2, and so cannot be an attention mask.

    Most masks hold only 0 and 1, but Longformer's also hold 2.
    """
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        return False
    return value.dim() <= 2 and bool(((value < 0) | (value > 2)).any())


def _takes_whole_mapping(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    """Return whether `forward` wants the mapping as one argument, like a SentenceTransformer."""
    with contextlib.suppress(TypeError, ValueError, StopIteration):
        first = next(iter(inspect.signature(model.forward).parameters.values()))
        is_required = first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
        return is_required and not set(inputs) & set(_argument_names(model))
    return False


def _argument_names(model: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):  # A builtin or a scripted `forward` may have no signature.
        return []


class Padding:
    """Flattens activations to [tokens, features], and leaves out one batch's padding tokens.

    The batch's attention masks say which tokens are padding. A mask applies to any tensor whose
    leading dimensions match it: [batch, sequence], [sequence, batch] or [batch * sequence].
    """

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        inputs = list(batch.named_tensors(model))
        masks = [  # Each is True at the real tokens.
            (name, (mask != 0 if name in _TOKEN_MASKS else mask == 0).to(input_device(model)))
            for name, mask in inputs
            if name in (*_TOKEN_MASKS, *_PADDING_MASKS) and mask.dim() == 2
        ]
        masks = [(name, mask) for name, mask in masks if not mask.all()]
        self._masks = self._logit_masks = [mask for _, mask in masks]
        # An encoder-decoder's logits belong to the decoder's tokens, and its `attention_mask` to
        # the encoder's.
        if any(name == "decoder_input_ids" for name, _ in inputs):
            self._logit_masks = [mask for name, mask in masks if name != "attention_mask"]
        self._is_batch_first = not masks or is_batch_first(model)

    def rows(self, x: Tensor, is_batch_first: bool | None = None) -> Tensor:
        """Return the rows of the real tokens. If two masks match, a token must be real in both.

        `is_batch_first` overrides the model's layout, which matters only for a square mask.
        """
        is_batch_first = self._is_batch_first if is_batch_first is None else is_batch_first
        return _real_rows(x, self._masks, is_batch_first)

    def logit_rows(self, logits: Tensor) -> Tensor:
        """Return `rows(logits)`, ignoring an encoder's mask even if its shape happens to match."""
        return _real_rows(logits, self._logit_masks, self._is_batch_first)

    def output_rows(self, output: Tensor) -> Tensor:
        """Return `rows(output)`. In an output with one number per token, padding is zeroed."""
        for mask in self._masks:
            if output.shape == mask.shape:
                output = output.masked_fill(~mask.to(output.device), 0)
        return self.rows(torch.atleast_1d(output))


def _real_rows(x: Tensor, masks: list[Tensor], is_batch_first: bool) -> Tensor:
    """Flatten `x` to rows, and keep those at which every mask of a matching shape is True."""
    rows, is_real = x.reshape(-1, x.shape[-1]), None
    for mask in masks:
        for layout in (mask, mask.T) if is_batch_first else (mask.T, mask):
            if x.shape[:-1] in (layout.shape, (layout.numel(),)):
                flat = layout.flatten().to(x.device)
                is_real = flat if is_real is None else is_real & flat
                break
    return rows if is_real is None else rows[is_real]


def is_batch_first(model: nn.Module) -> bool:
    """Return False if any layer, such as torch's attention, takes [sequence, batch] inputs."""
    return all(getattr(module, "batch_first", True) for module in model.modules())


@contextlib.contextmanager
def eval_mode(*models: nn.Module) -> Iterator[None]:
    """Temporarily put the models in eval mode, and run their compiled parts eagerly.

    It also turns off autocast's cache of converted weights. If the caller has turned autocast on,
    the model would otherwise keep running with its old weights while they are pruned or trained.
    """
    was_caching = torch.is_autocast_cache_enabled()
    was_training = {module: module.training for model in models for module in model.modules()}
    try:
        for module in was_training:
            module.training = False
        torch.set_autocast_cache_enabled(False)
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for module, training in was_training.items():
            module.training = training


def try_batch(model: nn.Module, batch: Batch) -> Any:
    """Return the model's output, or None if it fails. The pass leaves no trace on the model."""
    snapshot = snapshot_modules(model.modules())
    try:
        with eval_mode(model), torch.no_grad(), torch.random.fork_rng([]), FastMatmuls():
            return batch.run(model)
    except ValueError:
        return None
    finally:
        fsdp.reshard(model)
        snapshot.restore()


def is_out_of_memory(error: BaseException) -> bool:
    is_from_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_from_cpu or isinstance(error, (torch.OutOfMemoryError, MemoryError))


@contextlib.contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Replace an out-of-memory error of any device with one that gives `advice`.

    The new message says that the model is unchanged, which the caller must ensure.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        message = f"out of memory. The model is left as it was. {advice}"
        raise torch.OutOfMemoryError(message) from error
