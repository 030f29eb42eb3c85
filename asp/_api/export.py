"""`asp.export`, which chooses between exporting a forward pass and a language model's decoding."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from asp._compat.language_models import is_causal
from asp._compat.modules import is_transformers_model
from asp.exporting.capture import Captured, capture_call, for_text
from asp.exporting.example import Example
from asp.exporting.export import export_to_file
from asp.state.weights import unwrap_unsharded


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    max_length: int | None = None,
    tokenizer: Any = None,
    _side_files: Mapping[str, bytes] | None = None,
) -> None:
    """Compile a model ahead of time into a file that `load_exported` opens.

    The file holds machine code for this CPU and this build of torch. Sparse weights are stored
    without their zeros, as by `asp.pack`, and always run on asp's sparse kernels. The model is
    exported in eval mode, and is not changed. If the export fails, an existing file at `path` is
    left as it was.

    Args:
        model: A model on the CPU: dense, pruned, or the result of `asp.pack` or `asp.quantize`.
            A `SentenceTransformer` or a `CrossEncoder` needs no argument but `path`.
        path: The file to write. Its name usually ends in `.pt2`.
        example_inputs: A tensor, a tuple of positional arguments, or a dict of keyword arguments.
        dynamic_shapes: The sizes that may vary, as for `torch.export.export`. Without it, the
            export accepts only the example's shapes.
        max_length: For a transformers causal language model, pass this instead of `example_inputs`
            and `dynamic_shapes`. It is the most tokens that a prompt and its answer may have
            together. The loaded model then has a `generate` method.
        tokenizer: A transformers tokenizer to store in the file, which `asp serve` and
            `asp generate` need. An encoder then skips the padding of its batches. Generation then
            also stops at the tokenizer's end token, and at the token that ends a turn in a chat.
    """
    # Take the module inside wrappers such as DDP. An FSDP model raises an error instead, whose
    # message uses the word "exported".
    model = unwrap_unsharded(model, "exported")
    if example_inputs is None and _is_sentence_model(model):
        from asp.hf.export_inputs import arguments_for_sentence_model

        return export(path=path, **arguments_for_sentence_model(model, max_length))
    _check_arguments(model, example_inputs, dynamic_shapes, max_length)

    def capture(clone: nn.Module) -> Captured:
        """Trace a clone of the model, which may be changed, and return its graph."""
        if max_length is None:
            captured = _capture_forward(clone, example_inputs, dynamic_shapes)
            return captured if tokenizer is None else for_text(captured)
        from asp.hf.decoding_step import capture_decoding

        return capture_decoding(clone, max_length, tokenizer)

    side_files = dict(_side_files or {})  # The command gives those of the model's folder.
    if tokenizer is not None or is_transformers_model(model):
        from asp.hf.export_files import side_files_of

        side_files |= side_files_of(model, tokenizer, generates=max_length is not None)
    export_to_file(model, Path(path), capture, side_files)


def _is_sentence_model(model: nn.Module) -> bool:
    """Tell whether the model is one of the sentence-transformers library, without importing it."""
    return isinstance(model, nn.Sequential) and hasattr(model, "transformers_model")


def _check_arguments(model: nn.Module, example: Any, dynamic_shapes: Any, max_length: Any) -> None:
    """Raise unless the arguments ask for either a forward pass or a causal model's decoding."""
    name = type(model).__name__
    if max_length is None:
        if example is None:
            needed = "max_length" if is_causal(model) else "example_inputs"
            raise ValueError(f"exporting {name} needs {needed}.")
    elif isinstance(max_length, bool) or not isinstance(max_length, int) or max_length < 2:
        raise ValueError(f"max_length must be a whole number of at least 2, got {max_length!r}.")
    elif not is_causal(model):
        raise ValueError(
            f"max_length is for transformers' causal language models, and {name} is not one. "
            "Pass example_inputs to export its forward pass, or generate through asp.compile."
        )
    elif example is not None or dynamic_shapes is not None:
        raise ValueError("with max_length, leave out example_inputs and dynamic_shapes.")


def _capture_forward(model: nn.Module, example_inputs: Any, dynamic_shapes: Any) -> Captured:
    """Trace one forward pass. A transformers model's dynamic RoPE is made traceable first.

    Dynamic RoPE recomputes its frequencies once the positions pass the model's original context
    length, and a trace cannot follow that branch. So the frequencies are frozen, and the export's
    input is limited to that length.
    """
    example = Example.from_inputs(model, example_inputs)
    is_transformers = any(hasattr(module, "main_input_name") for module in model.modules())
    has_rope = is_transformers and any(hasattr(module, "rope_type") for module in model.modules())
    # If the caller passes position_ids, even a short input can have large positions. Freezing the
    # frequencies would then be wrong, so it is skipped.
    if has_rope and "position_ids" not in example.arguments:
        from asp.hf.positions import bound_dynamic_rope

        bound_dynamic_rope(model)
    return capture_call(model, example, dynamic_shapes)
