"""Which library wrote a model's folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from asp._optional import require
from asp.checkpoint import config as configs
from asp.checkpoint.files import read_json
from asp.checkpoint.metadata import CONFIG
from asp.checkpoint.side_files import MODULES, PIPELINE

TRANSFORMERS, TIMM, DIFFUSERS = "transformers", "timm", "diffusers"
SENTENCE_TRANSFORMERS = "sentence_transformers"
_KNOWN = (
    "of transformers, timm, sentence-transformers or diffusers. For another kind, build it in "
    "Python and call asp.prune_model."
)


def library_of(folder: Path) -> str:
    if (folder / PIPELINE).is_file():
        return DIFFUSERS
    if (folder / MODULES).is_file():
        return SENTENCE_TRANSFORMERS
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}, so it is no model {_KNOWN}")
    config = read_json(folder / CONFIG)
    if configs.is_diffusers(config):
        return DIFFUSERS
    if configs.is_timm(config):
        return TIMM
    if "model_type" not in config:
        raise ValueError(f"the {CONFIG} in {folder} describes no model {_KNOWN}")
    return TRANSFORMERS


def import_library(library: str) -> Any:
    return require(library, f"a {library} model")
