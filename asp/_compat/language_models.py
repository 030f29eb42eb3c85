"""What a transformers model says of its own text handling. It needs no transformers."""

from __future__ import annotations

from typing import Any


def is_causal(model: Any) -> bool:
    """Whether it is one of transformers' causal language models."""
    can_generate = getattr(model, "can_generate", bool)()
    return bool(can_generate and not getattr(model.config, "is_encoder_decoder", False))


def count_positions(model: Any) -> int | None:
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return count if count and count > 0 else None
