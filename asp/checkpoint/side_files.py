"""The files that travel with a checkpoint: its tokenizer, processor, code and model card."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from asp.checkpoint.files import read_json, write_json
from asp.checkpoint.metadata import CONFIG, DIFFUSERS_STEM, ENTRIES, STEM

OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.npz"),
    *("*.onnx", "*.onnx_data", "*.tflite", "*.mlmodel", "*.pt2"),
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_NOT_SIDE_FILES = (
    *(*OTHER_WEIGHTS, *ADAPTER_FILES),
    *("*.safetensors", "*.index.json", "*.index.*.json", ".*"),
)
PIPELINE = "model_index.json"  # The list of a diffusers pipeline's components.
MODULES = "modules.json"  # The list of a sentence-transformers model's modules.
SENTENCE_CONFIG = "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES, SENTENCE_CONFIG, "sentence_*_config.json", "[0-9]*_*")
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "normalizer.json"),
    *("added_tokens.json", "special_tokens_map.json", "*chat_template*", "*processor_config.json"),
)
_SUBFOLDERS = ("additional_chat_templates", "[0-9]*_*")  # the second are sentence-transformers'
_WEIGHT_FILES = (
    *ENTRIES,
    *(f"{stem}-*-of-?????.safetensors" for stem in (STEM, DIFFUSERS_STEM)),
    *(
        stem + ending
        for stem in ("pytorch_model", DIFFUSERS_STEM)
        for ending in (".bin", ".bin.index.json", "-*-of-?????.bin")
    ),
)
# Only names that a loader reads, because a project's own files may lie in the same folder.
_MODEL_FILES = (
    *(*_WEIGHT_FILES, *ADAPTER_FILES, CONFIG, "generation_config.json", PIPELINE),
    *(MODULES, SENTENCE_CONFIG, "sentence_*_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "spm.model"),
    *("sentencepiece.bpe.model", "vocab.txt", "vocab.json", "merges.txt", "normalizer.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*.jinja",
)


def weight_files(folder: Path) -> list[Path]:
    """The folder's weights and their index, as safetensors or as pickles, without any adapter."""
    return _matching(folder, _WEIGHT_FILES)


def model_files(folder: Path) -> list[Path]:
    """The files in `folder` that decide which model, tokenizer and processor a loader builds."""
    return _matching(folder, _MODEL_FILES)


def _matching(folder: Path, globs: Sequence[str]) -> list[Path]:
    return sorted({file for glob in globs for file in folder.glob(glob) if not file.is_dir()})


def is_prose(file: Path) -> bool:
    """Whether it is a README, a licence or the like. A save never replaces such a file."""
    return file.suffix in (".md", "") or file.stem.upper() in ("README", "LICENSE", "NOTICE")


def copy_side_files(source: Path, stage: Path, only: Sequence[str] = ("*",)) -> None:
    """Copy the side files that match a glob in `only` into a folder that `staged` made."""
    target = stage.parent
    if not source.is_dir() or source.samefile(target):
        return
    for file in side_files(source, target):
        name = file.relative_to(source)
        if any(fnmatch(name.parts[0], glob) for glob in only):
            stage_copy(file, stage, name)


def stage_copy(file: Path, stage: Path, name: Path) -> None:
    """Copy `file` to `stage / name`, unless that exists or would replace the user's prose."""
    if (stage / name).exists() or (is_prose(name) and (stage.parent / name).exists()):
        return
    (stage / name).parent.mkdir(parents=True, exist_ok=True)
    if has_byte_order_mark(file):
        write_json(stage / name, read_json(file))
    else:
        shutil.copyfile(file, stage / name)


def has_byte_order_mark(file: Path) -> bool:
    """Whether it is a JSON object that transformers would refuse for its encoding."""
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(64)
    is_marked = start.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"))
    return is_marked and start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def side_files(source: Path, target: Path) -> Iterator[Path]:
    for path in sorted(source.iterdir()):
        if path.is_file() and not any(fnmatch(path.name, glob) for glob in _NOT_SIDE_FILES):
            yield path
        elif (
            path.is_dir()
            and any(fnmatch(path.name, glob) for glob in _SUBFOLDERS)
            and (path.name == _SUBFOLDERS[0] or (source / MODULES).exists())
            and path.resolve() != target.resolve()
        ):
            yield from (each for each in sorted(path.iterdir()) if each.is_file())
