"""Inputs for a model, to time it or to trace it with."""

from __future__ import annotations

from typing import Any

import torch

from asp.checkpoint.libraries import DIFFUSERS, TIMM
from asp.cli import diffusion
from asp.cli.models import Opened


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
