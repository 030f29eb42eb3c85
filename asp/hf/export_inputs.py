"""Chooses the arguments of `asp.export` for a model that the `asp export` command has loaded.

`asp.export` compiles a model into one file, its *export*, which `asp generate` can run if it is a
language model.

A causal language model is exported for generating, and needs only a `max_length` and a tokenizer.
Any other model is traced on example inputs. `max_length` is the most tokens that the export must
accept, or None if `--max-length` was not given. `loaded.model` is the model itself, and
`loaded.is_transformer` says that it comes from the transformers library.
"""

from __future__ import annotations

import inspect
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from asp._compat.language_models import is_causal, max_positions
from asp._scratch import scratch_folder
from asp.folders.libraries import DIFFUSERS, SENTENCE_TRANSFORMERS
from asp.graph.shallow_clone import shallow_clone
from asp.hf.export_files import side_files_in_folder
from asp.hf.generation_defaults import generation_defaults
from asp.hf.inputs import dummy_inputs, main_input, processed_examples
from asp.hf.loaded_model import LoadedModel, NoTokenizerError
from asp.hf.sentence_modules import SentenceModel
from asp.inference.foreign_saves import remove_guard

_EXAMPLE_TOKENS = 32
_DEFAULT_MAX_LENGTH = 2048  # For a language model whose config gives no number of positions.


def require_exportable(loaded: LoadedModel, max_length: int | None) -> None:
    """Refuse a model or a `--max-length` that cannot be exported, before any long work starts."""
    model, name = loaded.model, type(loaded.model).__name__
    if loaded.library == DIFFUSERS:
        raise ValueError("export a diffusers model in Python, with asp.export and example inputs.")
    if max_length and main_input(loaded) != "input_ids":
        raise ValueError(f"--max-length counts tokens, and {name} reads no text.")
    if is_causal(model):
        # This raises for generation settings that the exported file lacks, such as beam search.
        generation_defaults(model)
    elif loaded.is_transformer:
        if model.can_generate():
            raise ValueError(
                f"{name} is an encoder-decoder model, and its export could not generate. Use "
                "asp.compile(model).generate in Python. To export a single forward pass, call "
                "asp.export with example inputs."
            )
        if max_length and (limit := max_positions(model)) and max_length > limit:
            raise ValueError(f"--max-length is {max_length}, but {name} has {limit} positions.")
        model_to_export(loaded)  # This raises for modules that an export cannot reproduce.


def model_to_export(loaded: LoadedModel) -> nn.Module:
    """Return the model, followed by any sentence-transformers modules such as pooling."""
    model: nn.Module = loaded.model
    return SentenceModel(model, loaded.folder) if loaded.library == SENTENCE_TRANSFORMERS else model


def export_arguments(loaded: LoadedModel, max_length: int | None) -> dict[str, Any]:
    """Return the keyword arguments, all but `path`, with which `asp.export` exports the model."""
    arguments: dict[str, Any] = {
        "model": model_to_export(loaded),
        "_side_files": side_files_in_folder(loaded),
    }
    if is_causal(loaded.model):
        arguments["max_length"] = max_length or max_positions(loaded.model) or _DEFAULT_MAX_LENGTH
    else:
        arguments["example_inputs"], arguments["dynamic_shapes"] = _example(loaded, max_length)
    if main_input(loaded) == "input_ids":
        try:
            arguments["tokenizer"] = tokenizer = loaded.tokenizer()
            tokenizer.model_max_length = min(tokenizer.model_max_length, max_length or math.inf)
        except NoTokenizerError as error:
            if is_causal(loaded.model):
                warnings.warn(f"asp generate will not run this export: {error}", stacklevel=2)
    return arguments


def arguments_for_sentence_model(model: Any, max_length: int | None) -> dict[str, Any]:
    """Return `export_arguments` for a `SentenceTransformer` or a `CrossEncoder` in memory."""
    if (encoder := model.transformers_model) is None:
        raise ValueError("exporting a model that holds no transformer needs example_inputs.")
    # Have the library write the model's folder, with the encoder's config in place of its weights.
    clone: Any = shallow_clone(model)
    for module in clone.modules():
        remove_guard(module)  # It would refuse to save a quantized model.
    clone.transformers_model.save_pretrained = lambda path, **_: encoder.config.save_pretrained(
        path
    )
    with scratch_folder() as folder:
        clone.save(str(folder), create_model_card=False)
        loaded = LoadedModel(folder, SENTENCE_TRANSFORMERS, encoder, folder, sources=[folder])
        require_exportable(loaded, max_length)
        return export_arguments(loaded, max_length)


def _example(loaded: LoadedModel, max_length: int | None) -> tuple[dict[str, Tensor], Any]:
    """Return example inputs by name, and their `dynamic_shapes`.

    The batch size is dynamic. The length of a text or a sound is dynamic too, as is any size that
    differs between two outputs of the model's image or audio processor.
    """
    # `processed` is two batches that the model's image or audio processor has made from noise.
    # It is empty if the model has no processor, or fails on its output.
    model, processed = loaded.model, processed_examples(loaded, batch=2)
    positions = max_positions(model) if loaded.is_transformer else None
    tokens = min(_EXAMPLE_TOKENS, max_length or positions or _EXAMPLE_TOKENS)
    inputs = dict(processed[0]) if processed else dummy_inputs(loaded, batch=2, tokens=tokens)
    parameters, main = inspect.signature(model.forward).parameters, next(iter(inputs.values()))
    # A speech model takes an attention mask only if it uses layer normalization. Those with group
    # normalization are meant to run without a mask, which is also faster.
    uses_mask = not processed or getattr(model.config, "feat_extract_norm", None) == "layer"
    if main.dim() == 2 and "attention_mask" in parameters and uses_mask:
        inputs.setdefault("attention_mask", torch.ones_like(main, dtype=torch.int64))
    # If a model has several token types, its tokenizer returns `token_type_ids`, so accept them.
    if "token_type_ids" in parameters and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(main)

    shapes: dict[str, Any] = {name: {0: Dim.AUTO} for name in inputs}
    for name, tensor in inputs.items():
        # A 2D input is a text or a sound, as [batch, length].
        if tensor.dim() == 2:
            # If the model works only at the example's length, DYNAMIC raises an error. AUTO would
            # silently export for that one length.
            shapes[name][1] = Dim.DYNAMIC(max=max_length) if max_length else Dim.DYNAMIC
        elif processed:
            pairs = enumerate(zip(tensor.shape, processed[1][name].shape, strict=True))
            shapes[name] |= {dim: Dim.AUTO for dim, (size, other) in pairs if size != other}
    return inputs, shapes
