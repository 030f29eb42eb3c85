"""Find the model that a command reads."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from asp.checkpoint.writer import SHARD_SIZE, parse_size

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str, *, with_pickles: bool = False) -> Path:
    """The file or folder, downloaded if need be."""
    path = Path(source)
    if source and path.exists():
        return path
    if not HUB_NAME.fullmatch(source) or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(f"{source!r}: no such file or folder.")
    quieten()
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    from asp.hf.hub import download

    try:
        return download(source, with_pickles=with_pickles)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source!r} is no folder, and the hub does not give it either ({cause})"
        ) from error


def shard_bytes(options: argparse.Namespace) -> int:
    return parse_size(options.max_shard_size or SHARD_SIZE)


def quieten() -> None:
    import asp.hf  # noqa: F401  # says how to install what is missing

    import transformers  # isort: skip

    for library in (transformers, *filter(None, [sys.modules.get("diffusers")])):
        library.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            library.logging.disable_progress_bar()
