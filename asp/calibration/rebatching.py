"""Divides the samples of the user's batches among new batches: smaller ones, or less padded ones.

That is possible only if the first dimension of every tensor is known to index independent samples.
Batches of any other form are left as they are.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from asp.calibration.batches import Batch, is_batch_first, try_batch

# The names of the main inputs of transformers' models, which all have the samples in dimension 0.
_MAIN_INPUTS = ("input_ids", "input_features", "input_values", "pixel_values")
_TOKENIZER_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_MIN_PADDING = 0.1  # With a smaller share of padding tokens, sorting by length saves too little.


def split_batches(model: nn.Module, batches: Sequence[Batch], wanted: int) -> Sequence[Batch]:
    """If there are fewer than `wanted` batches, split them into about that many smaller ones."""
    pieces = math.ceil(wanted / len(batches))
    # `is_batch_first` is False if any layer has `batch_first=False`.
    if pieces == 1 or not is_batch_first(model):
        return batches
    return [piece for batch in batches for piece in _split_batch(batch, pieces)]


def _split_batch(batch: Batch, pieces: int) -> Iterator[Batch]:
    """Split a single tensor of token ids, or the keyword arguments of a transformers model."""
    named = {k: v for k, v in batch.kwargs.items() if v is not None and not isinstance(v, bool)}
    values = [*batch.args, *named.values()]
    sizes = {len(value) if isinstance(value, Tensor) and value.dim() > 1 else 0 for value in values}
    has_one_size = len(sizes) == 1 and 0 not in sizes
    is_text = has_one_size and not named and len(values) == 1 and not values[0].is_floating_point()
    is_named = has_one_size and not batch.args and any(key in named for key in _MAIN_INPUTS)
    if not (is_text or is_named):
        yield batch
        return
    step = math.ceil(len(values[0]) / pieces)
    for start in range(0, len(values[0]), step):
        samples = slice(start, start + step)
        kwargs = batch.kwargs | {key: value[samples] for key, value in named.items()}
        yield Batch(batch.number, tuple(arg[samples] for arg in batch.args), kwargs)


def group_by_length(
    model: nn.Module, batches: Sequence[Batch], tokens: int = 1024
) -> Sequence[Batch]:
    """Regroup padded texts into batches of similar lengths, which need hardly any padding.

    A new batch has up to `tokens` tokens, or as many as the average old one if that is more. The
    new batches come in a fixed random order.
    """
    texts: list[dict[str, Tensor]] = []  # Each has one row of every tensor, without the padding.
    # The value that pads each tensor. Some models find a text's end by the padding token's id.
    padding: dict[str, float] = {}
    padded_tokens = 0
    for batch in batches:
        inputs = _named_inputs(batch)
        if not _is_padded_text(inputs) or _settings(inputs) != _settings(_named_inputs(batches[0])):
            return batches
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        padded_tokens += inputs["input_ids"].numel()
        if not padding and (is_padding := inputs["attention_mask"] == 0).any():
            padding = {name: tensor[is_padding][0].item() for name, tensor in tensors.items()}
        for row, length in enumerate(inputs["attention_mask"].count_nonzero(dim=1).tolist()):
            texts.append({name: tensor[row, :length] for name, tensor in tensors.items()})
    lengths = [len(text["input_ids"]) for text in texts]
    if sum(lengths) >= (1 - _MIN_PADDING) * padded_tokens or not is_batch_first(model):
        return batches
    tokens, groups = max(tokens, padded_tokens // len(batches)), [list[dict[str, Tensor]]()]
    for length, text in sorted(zip(lengths, texts, strict=True), key=lambda pair: pair[0]):
        if groups[-1] and (len(groups[-1]) + 1) * length > tokens:
            groups.append([])
        groups[-1].append(text)
    regrouped = [_collate(group, padding, batches[0]) for group in groups]
    if try_batch(model, regrouped[0]) is None:  # It may need a fixed length or batch size.
        return batches
    random.Random(0).shuffle(regrouped)
    return regrouped


def _named_inputs(batch: Batch) -> Mapping[str, Any]:
    """Return the keyword arguments, or the one mapping that a SentenceTransformer takes."""
    if len(batch.args) == 1 and not batch.kwargs and isinstance(batch.args[0], Mapping):
        return batch.args[0]
    return {} if batch.args else batch.kwargs


def _settings(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs with None in place of each tensor."""
    return {name: None if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _is_padded_text(inputs: Mapping[str, Any]) -> bool:
    """Return whether these are a tokenizer's outputs, with any padding on the right."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    if not {"input_ids", "attention_mask"} <= set(tensors) <= _TOKENIZER_OUTPUTS:
        return False
    if not all(
        value is None or isinstance(value, bool | str) for value in _settings(inputs).values()
    ):
        return False
    mask = tensors["attention_mask"] != 0
    if mask.dim() != 2 or not mask.numel() or any(t.shape != mask.shape for t in tensors.values()):
        return False
    return bool(mask[:, 0].all() and (mask[:, :-1] >= mask[:, 1:]).all())


def _collate(texts: Sequence[dict[str, Tensor]], padding: dict[str, float], like: Batch) -> Batch:
    """Make a padded batch of the same form as `like`."""
    inputs = dict(_named_inputs(like))
    for name, value in padding.items():
        rows = [text[name] for text in texts]
        inputs[name] = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)
    return Batch(None, (inputs,), {}) if like.args else Batch(None, (), inputs)
