"""Collects the *side files* that an export carries: its config, tokenizer, processor and the like.

They are the files of the model's folder without its weights, by their relative paths. From them,
`asp.hf.load_model` opens the export as an object of the model's own library.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers

from asp._scratch import scratch_folder
from asp.checkpoint.config import without_compression
from asp.checkpoint.files import read_json
from asp.checkpoint.metadata import CONFIG
from asp.folders.libraries import SENTENCE_TRANSFORMERS
from asp.folders.side_files import MODULES, SENTENCE_CONFIG
from asp.hf.loaded_model import LoadedModel
from asp.runtime.archive import files_in
from asp.runtime.tokenizer import CHAT_FILE, TOKENIZER_FILE

# Only files that a library reads are stored, as a folder may also hold the user's private files.
_ENCODER_SETTINGS = (CONFIG, "*processor_config.json", "sentence_*_config.json")
_MODULE_FILES = ("*config.json", "model.safetensors", "pytorch_model.bin")


def side_files_of(model: Any, tokenizer: Any, generates: bool) -> dict[str, bytes]:
    """Return a transformers model's config, and the files of a tokenizer, which may be None."""
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    if tokenizer is not None and not (is_fast or (hasattr(tokenizer, "pad") and not generates)):
        raise TypeError(
            "tokenizer must be a transformers tokenizer that is backed by the tokenizers library "
            f"(a fast tokenizer), got a {type(tokenizer).__name__}."
        )
    files = {}
    if tokenizer is not None:
        with scratch_folder() as folder:
            tokenizer.save_pretrained(folder)
            files = files_in(folder)
    if tokenizer is not None and generates:
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        chat = {"template": template, "special_tokens": tokenizer.special_tokens_map}
        files[CHAT_FILE] = json.dumps(chat).encode()
        files[TOKENIZER_FILE] = tokenizer.backend_tokenizer.to_str().encode()
    encoder = getattr(model, "transformers_model", model)  # An embedder wraps its encoder.
    if isinstance(encoder, transformers.PreTrainedModel):
        config = without_compression(json.loads(encoder.config.to_json_string()))
        # If the model's class is the user's own, name the class of transformers that it extends.
        names = (cls.__name__ for cls in type(encoder).__mro__)
        config["architectures"] = [next(name for name in names if hasattr(transformers, name))]
        config["dtype"] = str(encoder.dtype).removeprefix("torch.")
        files[CONFIG] = json.dumps(config).encode()
    return files


def side_files_in_folder(loaded: LoadedModel) -> dict[str, bytes]:
    """Return the settings in a model's folder, and its sentence-transformers modules if it has any.

    The encoder's files get plain names, even if the model's folder keeps them in a subfolder.
    """
    paths = [path for glob in _ENCODER_SETTINGS for path in loaded.component.glob(glob)]
    files = {path.name: _plain_json(path) for path in paths}
    if loaded.library == SENTENCE_TRANSFORMERS:
        modules = json.loads((loaded.folder / MODULES).read_bytes())
        for index, module in enumerate(modules):
            source = loaded.folder / module["path"]
            module["path"] = f"{index}_Module" if index else ""
            if index and source != loaded.folder:
                found = (path for glob in _MODULE_FILES for path in source.glob(glob))
                files |= {f"{module['path']}/{path.name}": path.read_bytes() for path in found}
        files[MODULES] = json.dumps(modules).encode()
        if (loaded.folder / SENTENCE_CONFIG).exists():
            files[SENTENCE_CONFIG] = _plain_json(loaded.folder / SENTENCE_CONFIG)
    return files


def _plain_json(file: Path) -> bytes:
    """Return a JSON file's content without a byte order mark or a record of compressed weights."""
    return json.dumps(without_compression(read_json(file))).encode()
