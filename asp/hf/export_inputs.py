"""Export a loaded model with the example inputs and dynamic shapes that suit its kind."""

from __future__ import annotations

import argparse
import inspect
import sys
import time
import warnings
from typing import Any

import torch
from torch import Tensor, nn

import asp
from asp._compat.language_models import count_positions, is_causal
from asp.cli.text import size
from asp.folders.libraries import DIFFUSERS, SENTENCE_TRANSFORMERS
from asp.hf.example_inputs import dummy_inputs, main_input, processed_examples
from asp.hf.loaded_model import LoadedModel, NoTokenizerError
from asp.hf.sentence_modules import SentenceModel
from asp.runtime.archive import writable_folder

_EXAMPLE_TOKENS, _USUAL_LENGTH = 32, 2048


def require_exportable(opened: LoadedModel, options: argparse.Namespace) -> None:
    """Refuse a model or an option that cannot be exported, before any long work starts."""
    from asp.hf.generation_defaults import generation_defaults

    model, name = opened.model, type(opened.model).__name__
    if opened.library == DIFFUSERS:
        raise ValueError("export a diffusers model in Python, with asp.export and an example.")
    if options.max_length and main_input(opened) != "input_ids":
        raise ValueError(f"--max-length counts tokens, and {name} reads no text.")
    if is_causal(model):
        generation_defaults(model)
    elif opened.is_transformer:
        if model.can_generate():
            raise ValueError(
                f"{name} is an encoder-decoder model, and its export could not generate. Use "
                "asp.compile(model).generate in Python. To export a single forward pass, call "
                "asp.export with example inputs."
            )
        positions = count_positions(model)
        if options.max_length and positions and options.max_length > positions:
            raise ValueError(
                f"--max-length {options.max_length} is more than the {positions} positions."
            )
        _whole_model(opened)
    writable_folder(options.out)


def export_model(opened: LoadedModel, options: argparse.Namespace) -> None:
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
        asp.export(_whole_model(opened), options.out, inputs, dynamic_shapes=shapes)
    seconds, written = time.perf_counter() - start, size(options.out.stat().st_size)
    print(f"Wrote {written} to {options.out} in {seconds:.0f} s: {asp.load_exported(options.out)}")


def _whole_model(opened: LoadedModel) -> nn.Module:
    """The model, with any modules that sentence-transformers runs after it."""
    model: nn.Module = opened.model
    return SentenceModel(model, opened.folder) if opened.library == SENTENCE_TRANSFORMERS else model


def _tokenizer(opened: LoadedModel) -> Any:
    try:
        return opened.tokenizer()
    except NoTokenizerError as error:
        warnings.warn(f"asp generate will not run this export: {error}", stacklevel=2)
        return None


def _example(
    opened: LoadedModel, max_length: int | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Example inputs, and dynamic shapes for any batch size and all that a processor may vary."""
    model, dim = opened.model, torch.export.Dim
    processed = processed_examples(opened, 2)
    positions = count_positions(model) if opened.is_transformer else None
    tokens = min(_EXAMPLE_TOKENS, max_length or positions or _EXAMPLE_TOKENS)
    inputs = dict(processed[0]) if processed else dummy_inputs(opened, 2, tokens)
    taken, (first, *_) = inspect.signature(model.forward).parameters, inputs.values()
    # Speech models with group normalization are not meant to get a mask, and run faster without.
    is_maskable = not processed or getattr(model.config, "feat_extract_norm", None) == "layer"
    if first.dim() == 2 and "attention_mask" in taken and is_maskable:
        inputs.setdefault("attention_mask", torch.ones_like(first, dtype=torch.int64))
    # The tokenizer of a model with several token types returns them too.
    if "token_type_ids" in taken and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(first)

    shapes: dict[str, Any] = {name: {0: dim.AUTO} for name in inputs}
    for name, tensor in inputs.items():
        if tensor.dim() == 2:
            # Unlike AUTO, DYNAMIC fails where the trace would fix the length to the example's.
            shapes[name][1] = dim.DYNAMIC(max=max_length) if max_length else dim.DYNAMIC
        elif processed:
            pairs = enumerate(zip(tensor.shape, processed[1][name].shape, strict=True))
            shapes[name] |= {at: dim.AUTO for at, (one, other) in pairs if one != other}
    return inputs, shapes
