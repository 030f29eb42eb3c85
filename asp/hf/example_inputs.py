"""Makes random inputs for a model, to time it, trace it or compare it when there is no data."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asp.calibration.random_inputs import random_inputs
from asp.data.media import IMAGE, SOUND
from asp.folders.libraries import DIFFUSERS, TIMM
from asp.hf import diffusion
from asp.hf.loaded_model import LoadedModel
from asp.hf.processors import Processor

# Two inputs that differ in every size reveal which sizes a processor leaves variable.
_IMAGE_SIZES, _DURATIONS = ((480, 640), (600, 400)), (1.0, 1.7)  # In pixels, and in seconds.


def main_input(loaded: LoadedModel) -> str:
    """Return the name of the model's main argument, such as "input_ids" or "pixel_values"."""
    return {TIMM: "x", DIFFUSERS: "sample"}.get(loaded.library) or loaded.model.main_input_name


def dummy_inputs(loaded: LoadedModel, batch: int, tokens: int = 1) -> dict[str, Any]:
    """Return random keyword arguments for the model: `batch` samples, of `tokens` tokens if text.

    Images and sounds have the shapes that the model's processor produces, if it has one.
    """
    if loaded.library == DIFFUSERS:
        return diffusion.dummy_inputs(loaded, batch)
    inputs = random_inputs(loaded.model, batch, tokens)
    if isinstance(inputs, Tensor):
        return {main_input(loaded): inputs}
    # A decoder gets one token, as in the first step of generating.
    decoder = {name: ids[:, :1] for name, ids in inputs.items() if name == "decoder_input_ids"}
    return next(iter(processed_examples(loaded, batch, decoder)), inputs | decoder)


@torch.no_grad()
def processed_examples(
    loaded: LoadedModel, batch: int, extra: dict[str, Tensor] | None = None
) -> list[dict[str, Tensor]]:
    """Return two batches that the model's processor makes from noise of two different sizes.

    `extra` holds further arguments to add to both. The list is empty if the model has no image or
    sound processor, or if it cannot run on the first batch.
    """
    name = main_input(loaded)
    has_processor = any(loaded.component.glob("*processor_config.json"))
    if not (loaded.is_transformer and has_processor) or name == "input_ids":
        return []
    accepted, random = inspect.signature(loaded.model.forward).parameters, np.random.default_rng(0)
    try:
        processor = Processor(loaded, IMAGE if name == "pixel_values" else SOUND)
        noises: list[np.ndarray]
        if rate := processor.sampling_rate:
            noises = [random.standard_normal(int(rate * time), np.float32) for time in _DURATIONS]
        else:
            shapes = [(*size, processor.channels) for size in _IMAGE_SIZES]
            noises = [random.integers(256, size=shape, dtype=np.uint8) for shape in shapes]
        examples = []
        for noise in noises:
            outputs = processor([noise] * batch)
            inputs = {name: outputs[name], **outputs, **(extra or {})}  # The main input is first.
            examples.append({key: value for key, value in inputs.items() if key in accepted})
        loaded.model(**examples[0])
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError):
        return []
    return examples
