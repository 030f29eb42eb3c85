"""A command's batches: from a file's text, or written by the model itself."""

from __future__ import annotations

import argparse
import math
from typing import Any

from torch import Tensor

from asp.cli import texts
from asp.model.language import count_positions, is_causal

Batches = list[dict[str, Tensor]]


def own_text(model: Any, options: argparse.Namespace, remedy: str, seed: int = 0) -> Batches:
    from asp.hf import generate_calibration

    if not is_causal(model):
        raise ValueError(f"{type(model).__name__} writes no text of its own. {remedy}")
    tokenizer, length = _tokenizer_and_length(model, options)
    return generate_calibration(model, tokenizer, samples=options.samples, length=length, seed=seed)


def text_batches(text: str, model: Any, options: argparse.Namespace) -> Batches:
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} reads no text. Pass its batches to asp in Python."
        )
    tokenizer, length = _tokenizer_and_length(model, options)
    split = texts.windows if is_causal(model) else texts.sentences
    batches = split(text, tokenizer, length, options.samples)
    if batches[0]["input_ids"].numel() < 2:
        raise ValueError(
            f"the text gives fewer than two tokens with the tokenizer of {options.source}."
        )
    if getattr(model.config, "is_encoder_decoder", False):
        batches = [{**each, "decoder_input_ids": each["input_ids"]} for each in batches]
    return batches


def _tokenizer_and_length(model: Any, options: argparse.Namespace) -> tuple[Any, int]:
    from asp.hf import SparseAutoTokenizer

    tokenizer = SparseAutoTokenizer.from_pretrained(options.source, trust_remote_code=False)
    positions = count_positions(model) or math.inf
    return tokenizer, int(min(options.sequence_length, positions, tokenizer.model_max_length))
