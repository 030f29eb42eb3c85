"""Questions about a transformers language model, answered without importing transformers."""

from __future__ import annotations

from typing import Any


def is_causal(model: Any) -> bool:
    """Return whether `model` is a decoder-only transformers model that can generate text."""
    can_generate = getattr(model, "can_generate", bool)()  # The default, `bool()`, gives False.
    return bool(can_generate and not getattr(model.config, "is_encoder_decoder", False))


def max_positions(model: Any) -> int | None:
    """Return the longest sequence that the model's config allows, or None if it sets no limit."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return count if count and count > 0 else None
