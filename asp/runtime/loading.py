"""`load_exported`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from asp.runtime import archive
from asp.runtime.generation import ExportedLanguageModel
from asp.runtime.optional_inputs import complete
from asp.runtime.shapes import Shapes
from asp.runtime.structure import build, tensors_in


def load_exported(path: str | os.PathLike[str]) -> Any:
    """Open a file that `export` wrote. It holds machine code: open only files that you trust.

    It needs no compiler and none of the model's code, and several threads may call the result.

    Returns:
        A callable that takes the example's arguments, and gives the model's output. A causal
        language model takes `input_ids` and `attention_mask`, and also has `generate`.
    """
    contents = archive.read(Path(path))
    is_language_model = "language_model" in contents.manifest
    return (ExportedLanguageModel if is_language_model else ExportedModel)(contents)


class ExportedModel:
    def __init__(self, contents: archive.Contents) -> None:
        self._manifest, self._run = contents.manifest, contents.run
        self._shapes = Shapes(self._manifest["shapes"])

    def __repr__(self) -> str:
        call = f"{self._manifest['model']}({', '.join(self._manifest['arguments'])})"
        fields = [name for name, _ in self._manifest["output"].get("record", ())]
        return f"<exported {call} -> {', '.join(fields)}>" if fields else f"<exported {call}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        positional, wanted = self._manifest["positional"], self._manifest["arguments"]
        given = dict(zip(positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise TypeError(f"{self!r} got too many arguments, or one of them twice.")
        complete(given, self._manifest["optional"])
        if unknown := [name for name in given if name not in wanted and given[name] is not None]:
            raise TypeError(f"{self!r} was exported without {unknown[0]!r}.")
        if lacking := [
            name for name in wanted if name not in given and "constant" not in wanted[name]
        ]:
            raise TypeError(f"{self!r} needs {lacking[0]!r}.")
        tensors = [
            each
            for name, description in wanted.items()
            if name in given
            for each in tensors_in(given[name], description, name)
        ]
        return build(self._manifest["output"], self._run(self._shapes.checked(tensors)))
