"""Picks the logits, the embeddings or the floating-point tensors out of a model's output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from asp.graph.nested import tensors_in

# The output fields that hold an embedding model's result, as opposed to its per-token vectors.
_EMBEDDING_FIELDS = ("sentence_embedding", "text_embeds", "image_embeds")


def logits_of(output: object) -> Tensor | None:
    """Return the output's `logits` if they score several classes per sample or token, else None."""
    logits = field_of(output, "logits")
    has_classes = isinstance(logits, Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1
    return logits if has_classes else None


def embeddings_of(output: object) -> Tensor | None:
    """Return the output's first embeddings that have one vector for each sample, or None."""
    return next(iter(all_embeddings_of(output)), None)


def all_embeddings_of(output: object) -> list[Tensor]:
    """Return each kind of embeddings in the output. A model such as CLIP has two."""
    fields = (field_of(output, name) for name in _EMBEDDING_FIELDS)
    return [field for field in fields if isinstance(field, Tensor) and field.dim() == 2]


def float_tensors_of(output: object) -> list[Tensor]:
    """Return the output's floating-point tensors, except a loss or a passed-through mask."""
    if isinstance(output, Mapping):
        output = [value for key, value in output.items() if key not in ("loss", "attention_mask")]
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]


def field_of(output: object, name: str) -> Any:
    """Return the output's item or attribute of that name, or None if it has none."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
