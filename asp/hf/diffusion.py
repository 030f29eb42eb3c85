"""Makes inputs for a diffusers model: from prompts, from images, or at random.

asp prunes a pipeline's denoiser, which is the U-Net or transformer that the pipeline calls at every
step. In a `LoadedModel`, `model` is the denoiser or a stand-alone diffusers model, and `pipeline`
is the pipeline around it, or None.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asp._progress import progress
from asp.data.media import Media, open_image
from asp.hf.loaded_model import LoadedModel

STEPS = 8  # Denoising steps for each image. Eight are enough to span all levels of noise.
_PROMPT_TOKENS = 77  # The length of a prompt that CLIP has encoded.
_MIDDLE_TIMESTEP = 500  # Most schedulers have 1,000 timesteps.


def takes_prompts(loaded: LoadedModel) -> bool:
    """Tell whether the model belongs to a pipeline that generates from a text prompt."""
    return loaded.pipeline is not None and "prompt" in inspect.signature(loaded.pipeline).parameters


def generates_unprompted(loaded: LoadedModel) -> bool:
    """Tell whether the model belongs to a pipeline that generates without any input."""
    if loaded.pipeline is None or takes_prompts(loaded):
        return False
    parameters = inspect.signature(loaded.pipeline).parameters.values()
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def takes_images(loaded: LoadedModel) -> bool:
    """Tell whether the model needs only grey or RGB pixels, and perhaps a timestep."""
    parameters = inspect.signature(loaded.model.forward).parameters.values()
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    return required <= {"sample", "timestep"} and loaded.model.config.get("in_channels") in (1, 3)


def denoiser_inputs(
    loaded: LoadedModel, prompts: Sequence[str | None], seed: int = 0, steps: int = STEPS
) -> list[dict[str, Any]]:
    """Run the pipeline once for each prompt, and return the arguments of every denoiser call.

    For a pipeline that takes no prompt, pass None in place of each prompt.
    """
    calls: list[dict[str, Any]] = []
    names = inspect.signature(loaded.model.forward).parameters

    def record(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(copy.deepcopy({**dict(zip(names, args, strict=False)), **kwargs}))

    generator = torch.Generator().manual_seed(seed)
    with loaded.model.register_forward_pre_hook(record, with_kwargs=True), torch.no_grad():
        for prompt in progress(prompts, "Generating", "image"):
            # Asking for latents skips decoding the image, which is not needed.
            options = {} if prompt is None else {"prompt": prompt, "output_type": "latent"}
            loaded.pipeline(num_inference_steps=steps, generator=generator, **options)
    return calls


def noisy_inputs(loaded: LoadedModel, file: Media, generator: torch.Generator) -> dict[str, Tensor]:
    """Read an image as the model saw it in training: in [-1, 1], with a random level of noise.

    `file` is the image. A model that takes no timestep, such as an autoencoder, gets no noise.
    """
    from diffusers import DDPMScheduler

    config = loaded.model.config
    # PIL takes the size as (width, height).
    image = open_image(file, config.in_channels).resize(_height_and_width(config)[::-1])
    sample = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None] / 127.5 - 1
    if "timestep" not in inspect.signature(loaded.model.forward).parameters:
        return {"sample": sample.to(loaded.dtype)}
    schedule = loaded.pipeline.scheduler.config if loaded.pipeline else {}
    scheduler = DDPMScheduler.from_config(schedule)
    timestep = torch.randint(len(scheduler), (1,), generator=generator)
    sample = scheduler.add_noise(sample, torch.randn(sample.shape, generator=generator), timestep)
    return {"sample": sample.to(loaded.dtype), "timestep": timestep}


def dummy_inputs(loaded: LoadedModel, batch: int) -> dict[str, Any]:
    """Return arguments for one call of the model, recorded from its pipeline or else random.

    `batch` is the batch size.
    """
    if takes_prompts(loaded):
        if batch > 1:
            raise ValueError(f"{loaded.class_name} chooses its own batch size. Leave --batch out.")
        return denoiser_inputs(loaded, ["a photograph"], steps=2)[0]
    config, inputs, generator = loaded.model.config, {}, torch.Generator().manual_seed(0)
    for name, parameter in inspect.signature(loaded.model.forward).parameters.items():
        if name == "timestep":
            inputs[name] = torch.full((batch,), _MIDDLE_TIMESTEP)
        elif name == "sample" and config.get("in_channels"):
            shape = (batch, config.in_channels, *_height_and_width(config))
            inputs[name] = torch.randn(shape, generator=generator).to(loaded.dtype)
        elif name == "encoder_hidden_states" and type(config.get("cross_attention_dim")) is int:
            width = config.get("encoder_hid_dim") or config.cross_attention_dim
            shape = (batch, _PROMPT_TOKENS, width)
            inputs[name] = torch.randn(shape, generator=generator).to(loaded.dtype)
        elif parameter.default is parameter.empty:
            raise ValueError(
                f"asp cannot make up a value for the argument {name!r} of {loaded.class_name}. "
                "Name the folder of its whole pipeline instead."
            )
    return inputs


def _height_and_width(config: Any) -> tuple[int, ...]:
    """Return the size of the model's input image or latent. It is 64×64 if the config has none."""
    size = config.get("sample_size") or 64
    return (size, size) if isinstance(size, int) else tuple(size)
