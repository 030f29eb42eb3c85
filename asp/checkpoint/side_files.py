"""The files that travel with a checkpoint: its tokenizer, processor, code and model card."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from asp.checkpoint.files import read_json, write_json

OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.npz"),
    *("*.onnx", "*.onnx_data", "*.tflite", "*.mlmodel"),
)
_NOT_SIDE_FILES = (*OTHER_WEIGHTS, "*.safetensors", "*.index.json", "*.index.*.json", ".*")
MODULES = "modules.json"  # sentence-transformers' list
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "normalizer.json"),
    *("added_tokens.json", "special_tokens_map.json", "*chat_template*", "*processor_config.json"),
)
_SUBFOLDERS = ("additional_chat_templates", "[0-9]*_*")  # the second are sentence-transformers'


def copy_side_files(
    source: Path, stage: Path, only: Sequence[str] = ("*",), *, with_subfolders: bool = True
) -> None:
    """Into a folder that `staged` made, unless it has a file of that name. `only` holds globs."""
    target = stage.parent
    if not source.is_dir() or source.samefile(target):
        return
    for file in _side_files(source, target):
        name = file.relative_to(source)
        is_wanted = any(fnmatch(name.parts[0], glob) for glob in only)
        if not is_wanted or (len(name.parts) > 1 and not with_subfolders):
            continue
        is_users_prose = file.suffix in (".md", "") and (target / name).exists()
        if not is_users_prose and not (stage / name).exists():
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


def _side_files(source: Path, target: Path) -> Iterator[Path]:
    for path in sorted(source.iterdir()):
        if path.is_file() and not any(fnmatch(path.name, glob) for glob in _NOT_SIDE_FILES):
            yield path
        elif (
            path.is_dir()
            and any(fnmatch(path.name, glob) for glob in _SUBFOLDERS)
            and (path.name == _SUBFOLDERS[0] or (source / MODULES).exists())
            and not path.samefile(target)
        ):
            yield from (each for each in sorted(path.iterdir()) if each.is_file())
