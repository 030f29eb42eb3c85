"""Let an export of a transformers model take what the model's tokenizer or processor returns.

A graph has a fixed list of inputs, but processors differ in whether they return masks and token
types. The export fills in those that the model has a default for, and drops those that it ignores.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# By name: the dimensions that the input shares with the model's main input, and its default value.
_DEFAULTS = {
    "attention_mask": ((0, 1), 1),
    "pixel_mask": ((0, 2, 3), 1),
    "token_type_ids": ((0, 1), 0),
}


def describe_optional(model: Any, example: Mapping[str, Any]) -> dict[str, Any]:
    """For the manifest: by name, how to make each optional input, or None for an ignored one."""
    model = getattr(model, "transformers_model", model)  # As sentence-transformers calls it.
    source = getattr(model, "main_input_name", "")
    if not isinstance(main := example.get(source), Tensor) or not hasattr(model, "config"):
        return {}
    taken = inspect.signature(model.forward).parameters
    type_count = getattr(model.config, "type_vocab_size", None)
    is_ignored = {
        "pixel_mask": "pixel_mask" not in taken,
        "token_type_ids": "token_type_ids" not in taken if type_count is None else type_count < 2,
    }
    # The mask of a text stays required, because some models derive it from the padding token.
    has_default = {"attention_mask": main.is_floating_point(), "token_type_ids": bool(type_count)}
    optional: dict[str, Any] = {}
    for name, (dims, value) in _DEFAULTS.items():
        tensor = example.get(name)
        if name not in example and is_ignored.get(name):
            optional[name] = None
        elif (
            has_default.get(name, True)
            and isinstance(tensor, Tensor)
            and list(tensor.shape) == _shape(main, dims)
        ):
            optional[name] = [source, dims, value, str(tensor.dtype).removeprefix("torch.")]
    return optional


def complete(given: dict[str, Any], optional: Mapping[str, Any]) -> None:
    """Change the arguments of a call into those that the graph takes."""
    for name, recipe in optional.items():
        if recipe is None:
            given.pop(name, None)
            continue
        source, dims, value, dtype = recipe
        if isinstance(tensor := given.get(name), Tensor):
            given[name] = tensor.to(getattr(torch, dtype))  # Processors give int32 or int64.
        elif tensor is None and isinstance(main := given.get(source), Tensor):
            given[name] = main.new_full(_shape(main, dims), value, dtype=getattr(torch, dtype))


def _shape(main: Tensor, dims: Any) -> list[int]:
    return [main.shape[dim] for dim in dims if dim < main.dim()]
