"""Lets an export of a transformers model take what the model's tokenizer or processor returns.

A graph has a fixed list of inputs, but processors differ in whether they return masks and token
types. So the manifest lists the inputs that have a default and those that the model ignores, and
`asp.runtime.loading` fills them in or drops them on each call.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

# For each optional input: the dimensions of the model's main input that give its shape, and the
# value that fills it by default.
_DEFAULTS = {
    "attention_mask": ((0, 1), 1),
    "pixel_mask": ((0, 2, 3), 1),
    "token_type_ids": ((0, 1), 0),
}


def describe_optional_inputs(model: Any, example: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest's table of optional inputs. It is empty for other libraries' models.

    An input that the model ignores maps to None. An input that has a default maps to
    `[name of the main input, dimensions, fill value, dtype]`.
    """
    model = getattr(model, "transformers_model", model)  # sentence-transformers wraps the model.
    main_name = getattr(model, "main_input_name", "")
    if not isinstance(main := example.get(main_name), Tensor) or not hasattr(model, "config"):
        return {}
    parameters = inspect.signature(model.forward).parameters
    type_count = getattr(model.config, "type_vocab_size", None)
    ignores_types = "token_type_ids" not in parameters if type_count is None else type_count < 2
    is_ignored = {"pixel_mask": "pixel_mask" not in parameters, "token_type_ids": ignores_types}
    # A text model's attention mask stays required, as some models derive it from the padding token.
    has_default = {"attention_mask": main.is_floating_point(), "token_type_ids": bool(type_count)}
    optional: dict[str, Any] = {}
    for name, (dims, value) in _DEFAULTS.items():
        tensor, shape = example.get(name), tuple(main.shape[d] for d in dims if d < main.dim())
        if name not in example and is_ignored.get(name):
            optional[name] = None
        elif has_default.get(name, True) and isinstance(tensor, Tensor) and tensor.shape == shape:
            optional[name] = [main_name, dims, value, str(tensor.dtype).removeprefix("torch.")]
    return optional
