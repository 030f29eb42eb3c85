"""Makes random inputs for a model, if its config or first layer shows what input it takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.language_models import max_positions

_IMAGE_SIDE, _MAX_IMAGE_CHANNELS, _AUDIO_SAMPLES = 224, 4, 16000


def random_inputs(model: Any, batch: int, tokens: int) -> dict[str, Tensor] | Tensor:
    """Return `batch` samples of seeded random token ids, pixels or audio.

    They are keyword arguments for a transformers model, and one tensor for any other model.
    A text has `tokens` tokens, or as many as the model has positions for.

    Raises:
        ValueError: If the model's kind of input is unknown.
    """
    generator = torch.Generator().manual_seed(0)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

    def ids(vocabulary: int, length: int) -> Tensor:
        return torch.randint(vocabulary, (batch, length), generator=generator, device="cpu")

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator, device="cpu").to(dtype)

    name = getattr(model, "main_input_name", None)
    if name is None:  # It is not a transformers model.
        if timm_size := getattr(model, "pretrained_cfg", {}).get("input_size"):
            return noise(*timm_size)
        first = next((module for module in model.modules() if hasattr(module, "weight")), None)
        if isinstance(first, nn.Embedding):
            # Any embedding table may be a position table, whose size limits the text's length. A
            # table of one or two rows is taken to hold token types instead, as in BERT.
            tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
            sizes = [table.num_embeddings for table in tables if table.num_embeddings > 2]
            return ids(first.num_embeddings, min([tokens, *sizes]))
        if isinstance(first, nn.Conv2d) and first.in_channels <= _MAX_IMAGE_CHANNELS:
            return noise(first.in_channels, _IMAGE_SIDE, _IMAGE_SIDE)
        raise ValueError(f"asp cannot tell what input {type(model).__name__} takes.")

    config = model.config
    if name == "input_ids":
        # `max_positions` is the longest sequence that the model takes, or None if that is unknown.
        length = min(tokens, max_positions(model) or tokens)
        inputs = {name: ids(config.get_text_config().vocab_size, length)}
    elif name == "pixel_values":
        side = getattr(config, "image_size", None) or _IMAGE_SIDE
        sides = (side, side) if isinstance(side, int) else side
        inputs = {name: noise(getattr(config, "num_channels", 3), *sides)}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        # Whisper's encoder halves the number of frames to get its positions.
        frames = 2 * getattr(config, "max_source_positions", 500)
        inputs = {name: noise(config.num_mel_bins, frames)}
    elif name == "input_values":
        inputs = {name: noise(_AUDIO_SAMPLES)}
    else:
        raise ValueError(f"asp cannot make up the {name!r} that {type(model).__name__} takes.")
    if getattr(config, "is_encoder_decoder", False) and model.can_generate():
        positions = getattr(config, "max_target_positions", None) or max_positions(model)
        vocabulary = config.get_text_config(decoder=True).vocab_size
        inputs["decoder_input_ids"] = ids(vocabulary, min(tokens, positions or tokens))
    return inputs
