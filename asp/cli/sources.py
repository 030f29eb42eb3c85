"""What a command's first argument names."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from asp.checkpoint.writer import SHARD_SIZE, parse_size

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str) -> Path:
    """The file or folder, downloaded if need be."""
    path = Path(source)
    if source and path.exists():
        return path
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(f"{source!r}: no such file or folder.")
    _quieten()
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    from asp.hf.hub import download

    try:
        return download(source)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source!r} is no folder, and the hub does not give it either ({cause})"
        ) from error


def load_model(options: argparse.Namespace) -> tuple[Any, Path]:
    """The model, and the folder with its companion files."""
    folder = locate(options.source)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json, so it is no Hugging Face model.")
    _quieten()
    from asp.hf import SparseAutoModel

    model, info = SparseAutoModel.from_pretrained(
        options.source, dtype=options.dtype, output_loading_info=True, trust_remote_code=False
    )
    if missing := info["missing_keys"]:
        raise ValueError(f"{folder} lacks {min(missing)!r}, which {type(model).__name__} needs.")
    return model, folder


def shard_bytes(options: argparse.Namespace) -> int:
    return parse_size(options.max_shard_size or SHARD_SIZE)


def _quieten() -> None:
    import asp.hf  # noqa: F401  # says how to install what is missing

    import transformers  # isort: skip

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
