"""Turns images and sounds into a model's inputs, with the model's own preprocessing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from asp.data.media import IMAGE, Media, open_image, open_sound
from asp.folders.libraries import DIFFUSERS, TIMM
from asp.hf import diffusion
from asp.hf.loaded_model import LoadedModel


class Processor:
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
        return lambda file: diffusion.noisy_inputs(loaded, file, generator)
    if loaded.library == TIMM:
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(loaded.model)
        transform, channels = create_transform(**config), config["input_size"][0]
        return lambda file: {"x": transform(open_image(file, channels))[None].to(loaded.dtype)}
    processor = Processor(loaded, kind)
    if kind == IMAGE:
        return lambda file: processor(open_image(file, processor.channels))
    return lambda file: processor(open_sound(file, processor.sampling_rate))
