"""Export a loaded model with the example inputs and dynamic shapes that suit its kind."""

from __future__ import annotations

import argparse
import inspect
import sys
import time
import warnings
from typing import Any

import torch

import asp
from asp.checkpoint.libraries import DIFFUSERS
from asp.cli.inputs import made_up_inputs, main_input
from asp.cli.models import NoTokenizerError, Opened
from asp.cli.text import size
from asp.model.language import count_positions, is_causal

_EXAMPLE_TOKENS, _USUAL_LENGTH = 32, 2048


def require_exportable(opened: Opened, options: argparse.Namespace) -> None:
    """Refuse a model or an option that cannot be exported, before any long work starts."""
    if options.max_length and main_input(opened) != "input_ids":
        name = type(opened.model).__name__
        raise ValueError(f"--max-length counts tokens, and {name} reads no text.")


def export_model(opened: Opened, options: argparse.Namespace) -> None:
    """Compile the model, write it to `options.out`, and print what the file accepts."""
    model = opened.model
    tokenizer = _tokenizer(opened) if is_causal(model) else None
    print(f"Compiling {type(model).__name__}. It takes a minute or more.", file=sys.stderr)
    start = time.perf_counter()
    if is_causal(model):
        length = options.max_length or count_positions(model) or _USUAL_LENGTH
        asp.export(model, options.out, max_length=length, tokenizer=tokenizer)
    else:
        inputs, shapes = _example(opened, options.max_length)
        asp.export(model, options.out, inputs, dynamic_shapes=shapes)
    seconds, written = time.perf_counter() - start, size(options.out.stat().st_size)
    print(f"Wrote {written} to {options.out} in {seconds:.0f} s: {asp.load_exported(options.out)}")


def _tokenizer(opened: Opened) -> Any:
    try:
        return opened.tokenizer()
    except NoTokenizerError as error:
        warnings.warn(f"asp generate will not run this export: {error}", stacklevel=2)
        return None


def _example(opened: Opened, max_length: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Any batch size, and for text and sound any length."""
    model, dim = opened.model, torch.export.Dim
    if opened.library == DIFFUSERS:
        raise ValueError("export a diffusers model in Python, with asp.export and an example.")
    positions = count_positions(model) if opened.is_transformer else None
    if max_length and positions and max_length > positions:
        raise ValueError(f"--max-length {max_length} is more than the {positions} positions.")
    inputs = made_up_inputs(opened, 2, min(_EXAMPLE_TOKENS, max_length or positions or sys.maxsize))
    if "decoder_input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["decoder_input_ids"].repeat(1, 3)
    if "input_ids" in inputs:
        taken = inspect.signature(model.forward).parameters
        if "attention_mask" in taken:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        # Its tokenizer then gives them too.
        if "token_type_ids" in taken and getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    length = dim.DYNAMIC(max=max_length) if max_length else dim.AUTO
    return inputs, {
        name: {0: dim.AUTO, **({1: length} if each.dim() == 2 else {})}
        for name, each in inputs.items()
    }
