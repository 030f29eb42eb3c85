"""The private APIs of sentence-transformers with which asp gives a model an encoder of its own."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def load_with_encoder(model_class: Any, folder: Path, encoder: Any) -> Any:
    """Load a model from a folder that has no weights for its encoder, and use `encoder` instead.

    A folder without modules.json must hold a sequence classifier, for a `CrossEncoder`.
    """
    if not hasattr(model_class, "_load_with_module_classes"):
        raise ImportError(
            "opening this export needs a newer sentence-transformers: "
            "pip install --upgrade sentence-transformers"
        )
    from sentence_transformers.base import modules

    class Transformer(modules.Transformer):
        def _load_model(self, *_: Any, **__: Any) -> Any:
            return encoder

    options = {"device": "cpu", "local_files_only": True}
    if not (listed := folder / "modules.json").exists():
        module = Transformer(str(folder), transformer_task="sequence-classification")
        return model_class(modules=[module], **options)
    classes = {json.loads(listed.read_bytes())[0]["type"]: Transformer}
    return model_class._load_with_module_classes(str(folder), classes, **options)
