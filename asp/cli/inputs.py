"""Inputs for a model, to time it or to trace it with."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asp.checkpoint.libraries import DIFFUSERS, TIMM
from asp.cli import diffusion
from asp.cli.models import Opened

# Two inputs that differ in every size, to learn which sizes a processor leaves variable.
_IMAGE_SHAPES, _SOUND_SECONDS = ((480, 640), (600, 400)), (1.0, 1.7)


def main_input(opened: Opened) -> str:
    return {TIMM: "x", DIFFUSERS: "sample"}.get(opened.library) or opened.model.main_input_name


def made_up_inputs(opened: Opened, batch: int, tokens: int = 1) -> dict[str, Any]:
    model, name, draws = opened.model, main_input(opened), torch.Generator().manual_seed(0)
    if opened.library == DIFFUSERS:
        return diffusion.made_up_call(opened, batch, draws)
    if opened.library == TIMM:
        size = model.pretrained_cfg.get("input_size", (3, 224, 224))
        return {name: torch.randn(batch, *size, generator=draws).to(opened.dtype)}
    config = model.config
    extra = {"decoder_input_ids": torch.zeros(batch, 1, dtype=torch.long)}
    extra = extra if getattr(config, "is_encoder_decoder", False) and model.can_generate() else {}
    if name == "input_ids":
        vocabulary = config.get_text_config().vocab_size
        return {name: torch.randint(vocabulary, (batch, tokens), generator=draws), **extra}
    if examples := processed_examples(opened, batch, extra):
        return examples[0]
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        sides = (side, side) if isinstance(side, int) else side
        shape = (batch, getattr(config, "num_channels", 3), *sides)
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = (batch, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 500))
    elif name == "input_values":
        shape = (batch, 16000)
    else:
        raise ValueError(f"asp cannot make up the {name!r} that {type(model).__name__} takes.")
    return {name: torch.randn(shape, generator=draws).to(model.dtype), **extra}


@torch.no_grad()
def processed_examples(
    opened: Opened, batch: int, extra: dict[str, Tensor] | None = None
) -> list[dict[str, Tensor]]:
    """What the model's own processor makes of two images, or two sounds, of different sizes.

    The list is empty if the model has no such processor, or cannot run on its output and `extra`.
    """
    model, name = opened.model, main_input(opened)
    if not opened.is_transformer or name == "input_ids":
        return []
    taken = inspect.signature(model.forward).parameters
    try:
        outputs = (_process_images if name == "pixel_values" else _process_sounds)(opened, batch)
        examples = [
            {
                key: value.to(model.dtype) if value.is_floating_point() else value
                for key, value in {name: output[name], **output, **(extra or {})}.items()
                if key in taken and isinstance(value, Tensor)
            }
            for output in outputs
        ]
        model(**examples[0])
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError):
        return []
    return examples


def _process_images(opened: Opened, batch: int) -> list[Any]:
    from transformers import AutoImageProcessor

    if not any(opened.component.glob("*processor_config.json")):
        return []
    processor = AutoImageProcessor.from_pretrained(opened.component, trust_remote_code=False)
    channels, draws = getattr(opened.model.config, "num_channels", 3), np.random.default_rng(0)
    images = (
        draws.integers(256, size=(*shape, channels), dtype=np.uint8) for shape in _IMAGE_SHAPES
    )
    return [processor([image] * batch, return_tensors="pt") for image in images]


def _process_sounds(opened: Opened, batch: int) -> list[Any]:
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(opened.component, trust_remote_code=False)
    rate, draws = extractor.sampling_rate, np.random.default_rng(0)
    sounds = (draws.standard_normal(int(rate * seconds), np.float32) for seconds in _SOUND_SECONDS)
    return [extractor([sound] * batch, sampling_rate=rate, return_tensors="pt") for sound in sounds]
