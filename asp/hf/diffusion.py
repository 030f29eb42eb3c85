"""What a diffusers model is called with."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asp._progress import progress
from asp.hf.loaded_model import LoadedModel

STEPS = 8  # for each picture; they span all levels of noise
_CONTEXT_TOKENS, _TIMESTEPS = 77, 1000


def takes_prompts(opened: LoadedModel) -> bool:
    return opened.pipeline is not None and "prompt" in _parameters(opened.pipeline.__call__)


def draws_unprompted(opened: LoadedModel) -> bool:
    if opened.pipeline is None or takes_prompts(opened):
        return False
    taken = _parameters(opened.pipeline.__call__).values()
    return all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in taken)


def takes_images(opened: LoadedModel) -> bool:
    taken = _parameters(opened.model.forward)
    needed = {name for name, each in taken.items() if each.default is each.empty}
    return needed <= {"sample", "timestep"} and opened.model.config.get("in_channels") in (1, 3)


def recorded_calls(
    opened: LoadedModel, prompts: Iterable[str | None], seed: int, steps: int = STEPS
) -> list[dict[str, Any]]:
    """The denoiser's arguments while the pipeline makes a picture for each prompt."""
    calls: list[dict[str, Any]] = []
    names = list(_parameters(opened.model.forward))

    def record(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(copy.deepcopy({**dict(zip(names, args, strict=False)), **kwargs}))

    draws = torch.Generator().manual_seed(seed)
    with opened.model.register_forward_pre_hook(record, with_kwargs=True), torch.no_grad():
        for prompt in progress(list(prompts), "Drawing", "picture"):
            more = {} if prompt is None else {"prompt": prompt, "output_type": "latent"}
            opened.pipeline(num_inference_steps=steps, generator=draws, **more)
    return calls


def noised(opened: LoadedModel, image: Any, draws: torch.Generator) -> dict[str, Tensor]:
    """An image as the model meets it in training."""
    from diffusers import DDPMScheduler

    config = opened.model.config
    image = image.convert("RGB" if config.in_channels == 3 else "L").resize(_sides(config)[::-1])
    sample = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None] / 127.5 - 1
    if "timestep" not in _parameters(opened.model.forward):
        return {"sample": sample.to(opened.dtype)}
    schedule = DDPMScheduler.from_config(
        opened.pipeline.scheduler.config if opened.pipeline else {}
    )
    timestep = torch.randint(len(schedule), (1,), generator=draws)
    sample = schedule.add_noise(sample, torch.randn(sample.shape, generator=draws), timestep)
    return {"sample": sample.to(opened.dtype), "timestep": timestep}


def made_up_call(opened: LoadedModel, batch: int, draws: torch.Generator) -> dict[str, Any]:
    if takes_prompts(opened):
        if batch > 1:
            raise ValueError(f"{opened.kind} chooses its denoiser's batch. Leave --batch out.")
        return recorded_calls(opened, ["a photograph"], 0, steps=2)[0]
    config, inputs = opened.model.config, {}
    for name, each in _parameters(opened.model.forward).items():
        if name == "timestep":
            inputs[name] = torch.full((batch,), _TIMESTEPS // 2)
        elif name == "sample" and config.get("in_channels"):
            shape = (batch, config.in_channels, *_sides(config))
            inputs[name] = torch.randn(shape, generator=draws).to(opened.dtype)
        elif name == "encoder_hidden_states" and type(config.get("cross_attention_dim")) is int:
            width = config.get("encoder_hid_dim") or config.cross_attention_dim
            inputs[name] = torch.randn(batch, _CONTEXT_TOKENS, width, generator=draws).to(
                opened.dtype
            )
        elif each.default is each.empty:
            raise ValueError(
                f"asp cannot make up the {name!r} that {opened.kind} takes. Name its pipeline."
            )
    return inputs


def _sides(config: Any) -> tuple[int, ...]:
    side = config.get("sample_size") or 64
    return (side, side) if isinstance(side, int) else tuple(side)


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)
