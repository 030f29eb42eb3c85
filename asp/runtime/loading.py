"""`asp.load_exported`, and the callable that it returns for a model that does not generate text.

An export's *manifest* is its JSON metadata. In it, "positional" names the parameters of `forward`
in order. "arguments" and "output" hold *descriptions*, which say how a nested value is built from
flat tensors and from constants that were fixed when the model was exported. "optional" lists the
inputs of a transformers model, such as `token_type_ids`, that some tokenizers leave out.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asp.runtime import archive
from asp.runtime.generation import ExportedLanguageModel
from asp.runtime.structure import flatten_argument, unflatten
from asp.runtime.tokenizer import transformers_tokenizer


def load_exported(path: str | os.PathLike[str]) -> Any:
    """Open a file from `asp.export`. It holds machine code, so open only files that you trust.

    Loading needs neither a compiler nor the model's Python code. Several threads may call the
    result.

    Returns:
        A callable that takes the same arguments as the example given to `export`, and returns the
        model's output. For a causal language model it takes `input_ids` and `attention_mask`, and
        also has a `generate` method. Its `tokenizer` is the stored one, or None.
    """
    return model_of(archive.read(Path(path)))


def model_of(export: archive.LoadedExport) -> Any:
    """Return the callable for an export that has been read."""
    is_language_model = "language_model" in export.manifest
    return ExportedLanguageModel(export) if is_language_model else ExportedModel(export)


class ExportedModel:
    """Calls a compiled model with the arguments of the original model's `forward`.

    The compiled code takes and returns flat lists of tensors, and checks their dtypes and shapes
    itself. This class converts between those lists and the model's nested arguments and output.
    """

    def __init__(self, export: archive.LoadedExport) -> None:
        self._manifest, self._run = export.manifest, export.run
        self._side_files = export.side_files

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The file's tokenizer as an object of transformers, or None if the file has none."""
        return transformers_tokenizer(self._side_files)

    def __repr__(self) -> str:
        call = f"{self._manifest['model']}({', '.join(self._manifest['arguments'])})"
        # A "record" describes an output with named fields, such as a transformers model's.
        fields = [name for name, _ in self._manifest["output"].get("record", ())]
        return f"<exported {call} -> {', '.join(fields)}>" if fields else f"<exported {call}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._manifest["positional"], args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise TypeError(f"{self!r} got too many arguments, or one of them twice.")
        _apply_optional_inputs(given, self._manifest["optional"])
        expected = self._manifest["arguments"]
        for name, value in given.items():
            if name not in expected and value is not None:
                raise TypeError(f"{self!r} was exported without {name!r}.")
        inputs: list[Tensor] = []
        for name, description in expected.items():
            if name in given:
                inputs += flatten_argument(given[name], description, name)
            elif "constant" not in description:  # A constant argument may be left out.
                raise TypeError(f"{self!r} needs {name!r}.")
        return unflatten(self._manifest["output"], self._run(inputs))


def _apply_optional_inputs(given: dict[str, Any], optional: Mapping[str, Any]) -> None:
    """Drop the arguments that the model ignores, and fill in omitted ones that have a default.

    `given` holds the call's arguments by name, and is changed in place. `optional` maps an
    argument's name to None if the model ignores that argument. Otherwise it maps the name to four
    items: the name of the model's main input (such as `input_ids`), the dimensions of that input
    that give the argument's shape, the default value, and the dtype.
    """
    for name, default in optional.items():
        if default is None:
            given.pop(name, None)
            continue
        main_name, dims, value, dtype = default
        if isinstance(tensor := given.get(name), Tensor):
            given[name] = tensor.to(getattr(torch, dtype))  # Processors return int32 or int64.
        elif tensor is None and isinstance(main := given.get(main_name), Tensor):
            shape = [main.shape[dim] for dim in dims if dim < main.dim()]
            given[name] = main.new_full(shape, value, dtype=getattr(torch, dtype))
