"""Names and copies a model's *side files*: its tokenizer, processor, code and model card.

A command that writes a model to another folder copies the side files, and writes new weights. The
copies go into the *stage*, a temporary subfolder of the target whose files move up into the target
when the save succeeds.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from asp.checkpoint.files import read_json, write_json
from asp.checkpoint.metadata import CONFIG, DIFFUSERS_STEM, ENTRY_FILES, STEMS

# Weights in formats other than safetensors.
OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.npz"),
    *("*.onnx", "*.onnx_data", "*.tflite", "*.mlmodel", "*.pt2"),
)
ADAPTER_CONFIG = "adapter_config.json"  # Marks a folder that holds a PEFT adapter.
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
PIPELINE = "model_index.json"  # The list of a diffusers pipeline's components.
MODULES = "modules.json"  # The list of a sentence-transformers model's modules.
MODULE_FOLDERS = "[0-9]*_*"  # The subfolders of those modules, such as 1_Pooling.
SENTENCE_CONFIG = "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES, SENTENCE_CONFIG, "sentence_*_config.json", MODULE_FOLDERS)
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "normalizer.json"),
    *("added_tokens.json", "special_tokens_map.json", "*chat_template*", "*processor_config.json"),
)
_CHAT_TEMPLATES = "additional_chat_templates"
_INDEXES = ("*.index.json", "*.index.*.json")
_NOT_SIDE_FILES = (*OTHER_WEIGHTS, *ADAPTER_FILES, *_INDEXES, "*.safetensors", ".*")
# A *stem* starts the name of a weights file. `STEMS` are "model" and, for diffusers,
# "diffusion_pytorch_model" (`DIFFUSERS_STEM`).
_WEIGHT_FILES = (
    *ENTRY_FILES,  # model.safetensors, its index, and their diffusers equivalents.
    *(f"{stem}-*-of-?????.safetensors" for stem in STEMS),
    *(
        stem + ending
        for stem in ("pytorch_model", DIFFUSERS_STEM)
        for ending in (".bin", ".bin.index.json", "-*-of-?????.bin")
    ),
)
# A command that replaces the model in a folder may delete the files that match this list. So it has
# only names that loaders read, and no broad globs such as "vocab*" that could match a user's files.
_MODEL_FILES = (
    *(*_WEIGHT_FILES, *ADAPTER_FILES, CONFIG, "generation_config.json", PIPELINE),
    *(MODULES, SENTENCE_CONFIG, "sentence_*_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "spm.model"),
    *("sentencepiece.bpe.model", "vocab.txt", "vocab.json", "merges.txt", "normalizer.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    f"{_CHAT_TEMPLATES}/*.jinja",
)


def weight_files(folder: Path) -> list[Path]:
    """Return the folder's safetensors or pickled weights and their index, but no adapter files."""
    return _files_matching(folder, _WEIGHT_FILES)


def model_files(folder: Path) -> list[Path]:
    """Return the files that decide which model, tokenizer and processor a loader builds."""
    return _files_matching(folder, _MODEL_FILES)


def side_files(source: Path, target: Path) -> Iterator[Path]:
    """Yield the side files of `source`. A subfolder that is the output `target` is skipped."""
    subfolders = [_CHAT_TEMPLATES, *([MODULE_FOLDERS] if (source / MODULES).exists() else [])]
    for path in sorted(source.iterdir()):
        if path.is_file() and not matches_any(path.name, _NOT_SIDE_FILES):
            yield path
        elif matches_any(path.name, subfolders) and path.resolve() != target.resolve():
            yield from filter(Path.is_file, sorted(path.glob("*")))


def copy_side_files(source: Path, stage: Path, only: Sequence[str] = ("*",)) -> None:
    """Copy the side files of `source` that match a glob in `only` into the stage."""
    target = stage.parent
    if not source.is_dir() or source.samefile(target):
        return
    for file in side_files(source, target):
        name = file.relative_to(source)
        if matches_any(name.parts[0], only):
            copy_to_stage(file, stage, name)


def copy_to_stage(file: Path, stage: Path, name: Path) -> None:
    """Copy `file` to `stage / name`, unless it is staged already or would replace a README."""
    if (stage / name).exists() or (is_documentation(name) and (stage.parent / name).exists()):
        return
    (stage / name).parent.mkdir(parents=True, exist_ok=True)
    if has_byte_order_mark(file):
        write_json(stage / name, read_json(file))  # Rewriting it drops the byte order mark.
    else:
        shutil.copyfile(file, stage / name)


def is_documentation(file: Path) -> bool:
    """Return whether the file is a README, a licence or the like. A save never replaces those."""
    return file.suffix in (".md", "") or file.stem.upper() in ("README", "LICENSE", "NOTICE")


def has_byte_order_mark(file: Path) -> bool:
    """Return whether the file is a JSON object with a BOM, which transformers cannot read."""
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(64)
    has_mark = start.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"))
    return has_mark and start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def matches_any(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch(name, glob) for glob in globs)


def _files_matching(folder: Path, globs: Sequence[str]) -> list[Path]:
    return sorted({file for glob in globs for file in folder.glob(glob) if not file.is_dir()})
