"""Inputs for a model, to time it or to trace it with."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asp.calibration.random_inputs import random_inputs
from asp.folders.libraries import DIFFUSERS, TIMM
from asp.hf import diffusion
from asp.hf.loaded_model import LoadedModel

# Two inputs that differ in every size, to learn which sizes a processor leaves variable.
_IMAGE_SHAPES, _SOUND_SECONDS = ((480, 640), (600, 400)), (1.0, 1.7)


def main_input(opened: LoadedModel) -> str:
    return {TIMM: "x", DIFFUSERS: "sample"}.get(opened.library) or opened.model.main_input_name


def dummy_inputs(opened: LoadedModel, batch: int, tokens: int = 1) -> dict[str, Any]:
    """Random inputs by name, in the shapes that the model's processor makes if it has one."""
    if opened.library == DIFFUSERS:
        return diffusion.made_up_call(opened, batch, torch.Generator().manual_seed(0))
    inputs = random_inputs(opened.model, batch, tokens)
    if isinstance(inputs, Tensor):
        return {main_input(opened): inputs}
    # A decoder gets one token, as in the first step of generating.
    decoder = {name: ids[:, :1] for name, ids in inputs.items() if name == "decoder_input_ids"}
    return next(iter(processed_examples(opened, batch, decoder)), inputs | decoder)


@torch.no_grad()
def processed_examples(
    opened: LoadedModel, batch: int, extra: dict[str, Tensor] | None = None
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
        if examples:
            model(**examples[0])
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError):
        return []
    return examples


def _process_images(opened: LoadedModel, batch: int) -> list[Any]:
    from transformers import AutoImageProcessor

    if not any(opened.component.glob("*processor_config.json")):
        return []
    processor = AutoImageProcessor.from_pretrained(opened.component, trust_remote_code=False)
    channels, draws = getattr(opened.model.config, "num_channels", 3), np.random.default_rng(0)
    images = (
        draws.integers(256, size=(*shape, channels), dtype=np.uint8) for shape in _IMAGE_SHAPES
    )
    return [processor([image] * batch, return_tensors="pt") for image in images]


def _process_sounds(opened: LoadedModel, batch: int) -> list[Any]:
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(opened.component, trust_remote_code=False)
    rate, draws = extractor.sampling_rate, np.random.default_rng(0)
    sounds = (draws.standard_normal(int(rate * seconds), np.float32) for seconds in _SOUND_SECONDS)
    return [extractor([sound] * batch, sampling_rate=rate, return_tensors="pt") for sound in sounds]
