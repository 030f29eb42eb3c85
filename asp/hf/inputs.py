"""Makes a model's inputs with its own preprocessing, from image or sound files or at random.

Random inputs serve to time, trace or compare a model when the user gives no data. A *processor* is
transformers' image processor or audio feature extractor. In a `LoadedModel`, `model` is the module
to run and `component` is the folder with its files: the user's `folder`, or a subfolder of it.
`is_transformer` says that the module comes from the transformers library.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from asp.calibration.random_inputs import random_inputs
from asp.data.media import IMAGE, SOUND, Media, open_image, open_sound
from asp.folders.libraries import DIFFUSERS, TIMM
from asp.hf import diffusion
from asp.hf.loaded_model import LoadedModel

# The sizes of the two batches of `processed_examples`. They differ in every dimension, so that a
# caller can see which dimensions of the processor's output are variable.
_IMAGE_SIZES, _DURATIONS = ((480, 640), (600, 400)), (1.0, 1.7)  # In pixels, and in seconds.


class _Processor:
    """The image processor or audio feature extractor that is saved with a transformers model.

    `kind` is "image" or "sound". Raises a ValueError if the model's folder has no such processor.
    """

    def __init__(self, loaded: LoadedModel, kind: str) -> None:
        auto = "AutoImageProcessor" if kind == IMAGE else "AutoFeatureExtractor"
        try:
            load = getattr(transformers, auto).from_pretrained
            self._process = load(loaded.component, trust_remote_code=False)
        except OSError as error:
            raise ValueError(
                f"{loaded.folder} has no {kind} processor. Save one there with save_pretrained."
            ) from error
        # A rate of 0 marks an image processor.
        self.sampling_rate: int = 0 if kind == IMAGE else self._process.sampling_rate
        self.channels: int = getattr(loaded.model.config, "num_channels", 3)
        self._dtype = loaded.dtype

    def __call__(self, decoded: Any) -> dict[str, Tensor]:
        """Process an image or a waveform, or a list of them, into tensors in the model's dtype."""
        options = {"sampling_rate": self.sampling_rate} if self.sampling_rate else {}
        return {
            name: value.to(self._dtype) if value.is_floating_point() else value
            for name, value in self._process(decoded, return_tensors="pt", **options).items()
            if isinstance(value, Tensor)
        }


def file_reader(loaded: LoadedModel, kind: str) -> Callable[[Media], dict[str, Tensor]]:
    """Return a function that reads an image or sound file as a batch of one, for this model."""
    if loaded.library == DIFFUSERS:
        generator = torch.Generator().manual_seed(0)
        # A diffusion model gets the image with a random level of noise, as it did in training.
        return lambda file: diffusion.noisy_inputs(loaded, file, generator)
    if loaded.library == TIMM:
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(loaded.model)
        transform, channels = create_transform(**config), config["input_size"][0]
        return lambda file: {"x": transform(open_image(file, channels))[None].to(loaded.dtype)}
    processor = _Processor(loaded, kind)
    if kind == IMAGE:
        return lambda file: processor(open_image(file, processor.channels))
    return lambda file: processor(open_sound(file, processor.sampling_rate))


def main_input(loaded: LoadedModel) -> str:
    """Return the name of the model's main argument, such as "input_ids" or "pixel_values"."""
    return {TIMM: "x", DIFFUSERS: "sample"}.get(loaded.library) or loaded.model.main_input_name


def dummy_inputs(loaded: LoadedModel, batch: int, tokens: int = 1) -> dict[str, Any]:
    """Return random keyword arguments for the model, with `batch` samples.

    A text has `tokens` tokens. Images and sounds have the shapes that the model's processor
    produces, if it has one.
    """
    if loaded.library == DIFFUSERS:
        return diffusion.dummy_inputs(loaded, batch)
    inputs = random_inputs(loaded.model, batch, tokens)
    # `random_inputs` returns keyword arguments only for a transformers model.
    if isinstance(inputs, Tensor):
        return {main_input(loaded): inputs}
    # A decoder gets one token, as in the first step of generating.
    decoder = {name: ids[:, :1] for name, ids in inputs.items() if name == "decoder_input_ids"}
    # Prefer the processor's first batch. Without a processor, use the random inputs.
    return next(iter(processed_examples(loaded, batch, decoder)), inputs | decoder)


@torch.no_grad()
def processed_examples(
    loaded: LoadedModel, batch: int, extra: dict[str, Tensor] | None = None
) -> list[dict[str, Tensor]]:
    """Return two batches that the model's processor makes from noise of two different sizes.

    Each has `batch` samples. `extra` holds further arguments to add to both. The list is empty if
    the model has no image or sound processor, or if the model fails on the first batch.
    """
    name = main_input(loaded)
    has_processor = any(loaded.component.glob("*processor_config.json"))
    if not (loaded.is_transformer and has_processor) or name == "input_ids":
        return []
    accepted, random = inspect.signature(loaded.model.forward).parameters, np.random.default_rng(0)
    try:
        processor = _Processor(loaded, IMAGE if name == "pixel_values" else SOUND)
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
        loaded.model(**examples[0])  # Only tests that the model accepts these inputs.
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError):
        return []
    return examples
