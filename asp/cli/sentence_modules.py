"""The modules that sentence-transformers runs after the encoder, such as pooling."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from asp.checkpoint.libraries import SENTENCE_TRANSFORMERS, import_library
from asp.checkpoint.side_files import MODULES


def is_pooled(folder: Path) -> bool:
    """Whether the model in `folder` pools its token embeddings into one sentence embedding."""
    return any(module["type"].endswith(".Pooling") for module in _later_modules(folder))


def add_pooling_hook(encoder: torch.nn.Module, folder: Path) -> RemovableHandle | None:
    """Make `encoder` return `{"sentence_embedding": ...}`, if the model in `folder` has one."""
    pooling = _load_pooling(folder)
    if pooling is None:
        return None

    def embed(_: Any, __: Any, inputs: dict[str, Any], output: Any) -> dict[str, Tensor]:
        tokens = output[0]
        features = pooling.to(tokens.device, tokens.dtype)({**inputs, "token_embeddings": tokens})
        return {"sentence_embedding": features["sentence_embedding"]}

    return encoder.register_forward_hook(embed, with_kwargs=True)


def _later_modules(folder: Path) -> list[dict[str, str]]:
    return list(json.loads((folder / MODULES).read_bytes())[1:])


def _load_pooling(folder: Path) -> torch.nn.Module | None:
    later = _later_modules(folder)
    kinds = [module["type"] for module in later]
    is_plain = all(kind.startswith("sentence_transformers.") for kind in kinds)
    if not is_plain or not is_pooled(folder):
        return None
    import_library(SENTENCE_TRANSFORMERS)
    from sentence_transformers.util import import_from_string

    classes: list[Any] = list(map(import_from_string, kinds))
    pairs = zip(classes, later, strict=True)
    modules = (kind.load(str(folder), subfolder=entry["path"]) for kind, entry in pairs)
    return torch.nn.Sequential(*modules).requires_grad_(False).eval()
