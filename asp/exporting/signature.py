"""Reduces a traced graph's inputs and outputs to tensors, and describes how to call the model.

Compiled code takes and returns only tensors. A *description* is JSON that says how a nested
argument or output is built from those tensors. For example, `{"tuple": [{"tensor": 0}, {"constant":
3}]}` is a pair of the first tensor and the number 3. The descriptions go into the *manifest*, the
JSON metadata in the file that `asp.export` writes. From it, `asp.load_exported` restores the
model's own signature.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from asp._compat.tensors import tree_leaves
from asp.exporting.example import contiguous_copy
from asp.runtime.structure import CONSTANT_TYPES, Description, exported_fields

# For each optional input of a transformers model: the dimensions of the model's main input (such as
# `input_ids` or `pixel_values`) that give the optional input's shape, and its default value.
_DEFAULTS = {
    "attention_mask": ((0, 1), 1),
    "pixel_mask": ((0, 2, 3), 1),
    "token_type_ids": ((0, 1), 0),
}


def flatten_inputs(
    module: fx.GraphModule, arguments: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Description]]:
    """Remove the graph's inputs that are not tensors. The trace has already fixed their values.

    Returns:
        Copies of the tensors in `arguments`, under names such as `extra['ids']`, and the
        description of each argument.
    """
    graph, tensors = module.graph, dict[str, Tensor]()
    # torch gives a None argument a placeholder, except inside a dataclass. Once those placeholders
    # are removed, exactly one is left for each leaf that is not None.
    for node in graph.find_nodes(op="placeholder"):
        if node.meta.get("val", node) is None:
            graph.erase_node(node)
    placeholders = iter(graph.find_nodes(op="placeholder"))

    def describe_leaf(value: Any, name: str) -> Description:
        node = next(placeholders)
        if isinstance(value, Tensor):
            tensors[name] = contiguous_copy(value)
            return {"tensor": len(tensors) - 1}
        if node.users:
            raise TypeError(f"only tensors can be dynamic, and {name} is {value!r}.")
        graph.erase_node(node)
        return {"constant": value}

    described = {name: _describe(value, name, describe_leaf) for name, value in arguments.items()}
    module.recompile()
    return tensors, described


def flatten_output(module: fx.GraphModule, output: Any) -> Description:
    """Make the graph return only tensors, and describe the model's example `output`.

    Constants move from the graph into the description. A number that the graph computes, such as
    a dynamic size, becomes a tensor without dimensions.
    """
    graph, output_node, nodes = module.graph, module.graph.output_node(), []
    traced = (leaf for leaf in tree_leaves(output_node.args) if leaf is not None)

    def describe_leaf(value: Any, name: str) -> Description:
        if not isinstance(node := next(traced), fx.Node):
            return {"constant": node}
        if not isinstance(value, Tensor):
            dtype = torch.float64 if isinstance(value, float) else torch.tensor(value).dtype
            with graph.inserting_before(output_node):
                full = torch.ops.aten.full.default
                node = graph.call_function(full, ([], node), {"dtype": dtype})
        nodes.append(node)
        # "number" marks a tensor that stands for a Python number.
        return {"tensor" if isinstance(value, Tensor) else "number": len(nodes) - 1}

    description = _describe(output, "output", describe_leaf)
    output_node.args = (tuple(nodes),)
    return description


def _describe(
    value: Any, name: str, describe_leaf: Callable[[Any, str], Description]
) -> Description:
    """Describe a nested value that error messages call `name`.

    `describe_leaf` is called with each leaf other than None and its name, in the order in which
    torch flattens the value.
    """
    if value is None:
        return {"constant": None}
    if isinstance(value, (Tensor, *CONSTANT_TYPES)):
        return describe_leaf(value, name)
    is_sequence = isinstance(value, (tuple, list))
    # `exported_fields` gives a mapping's items or a dataclass's fields, and otherwise None.
    fields = dict(enumerate(value)) if is_sequence else exported_fields(value)
    if fields is None:
        raise TypeError(
            "an exported model takes and returns only tensors, numbers and strings, nested in "
            f"tuples, lists, dicts and dataclasses, but {name} is a {type(value).__name__}."
        )
    if invalid := [key for key in fields if not isinstance(key, CONSTANT_TYPES)]:
        raise TypeError(f"the keys of {name} must be strings or numbers, got {invalid[0]}.")
    items = [_describe(item, f"{name}[{key!r}]", describe_leaf) for key, item in fields.items()]
    if not is_sequence:
        # A "record" is a dataclass, which includes transformers' model outputs.
        kind, keys = "record" if dataclasses.is_dataclass(value) else "dict", list(fields)
    elif hasattr(value, "_fields"):
        kind, keys = "namedtuple", value._fields
    else:
        return {"tuple" if isinstance(value, tuple) else "list": items}
    return {kind: list(zip(keys, items, strict=True)), "name": type(value).__name__}


def describe_optional_inputs(model: Any, example: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest's table of optional inputs, which only transformers models have.

    A graph has a fixed list of inputs, but transformers' tokenizers and processors differ in
    whether they return masks and token types. `asp.runtime.loading` uses this table to fill in such
    an input if it is missing, or to drop it if the model ignores it. An input that the model
    ignores maps to None. An input that has a default maps to `[name of the main input, dimensions,
    fill value, dtype]`.
    """
    model = getattr(model, "transformers_model", model)  # sentence-transformers wraps the model.
    main_name = getattr(model, "main_input_name", "")
    if not isinstance(main := example.get(main_name), Tensor) or not hasattr(model, "config"):
        return {}
    parameters = inspect.signature(model.forward).parameters
    type_count = getattr(model.config, "type_vocab_size", None)
    ignores_types = "token_type_ids" not in parameters if type_count is None else type_count < 2
    is_ignored = {"pixel_mask": "pixel_mask" not in parameters, "token_type_ids": ignores_types}
    # Only a model with a float input, such as audio, gets a default attention mask. Some text
    # models derive a missing mask from the padding token, so a default of all ones could be wrong.
    has_default = {"attention_mask": main.is_floating_point(), "token_type_ids": bool(type_count)}
    optional: dict[str, Any] = {}
    for name, (dims, value) in _DEFAULTS.items():
        tensor, shape = example.get(name), tuple(main.shape[d] for d in dims if d < main.dim())
        if name not in example and is_ignored.get(name):
            optional[name] = None
        elif has_default.get(name, True) and isinstance(tensor, Tensor) and tensor.shape == shape:
            optional[name] = [main_name, dims, value, str(tensor.dtype).removeprefix("torch.")]
    return optional
