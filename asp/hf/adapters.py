"""Turns a folder with a PEFT adapter, such as a LoRA fine-tune, into an ordinary model folder.

The *base model* is the model that the adapter was trained on. *Side files* are a model folder's
files other than its weights, such as the tokenizer and the licence. `weight_files` lists a folder's
full model weights, and leaves out the adapter's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from asp._scratch import scratch_folder
from asp.checkpoint.files import read_json
from asp.checkpoint.writer import SHARD_SIZE, parse_size
from asp.folders.side_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    SENTENCE_FILES,
    TOKENIZER_FILES,
    copy_side_files,
    weight_files,
)
from asp.hf import hub
from asp.hf.adapter_merging import includes_adapter, merged_model
from asp.hf.saving import save


def has_unmerged_adapter(folder: Path) -> bool:
    """Return whether the folder's adapter still has to be merged into its base model.

    A folder may hold full weights beside the adapter. Some training tools save the merged weights
    there, and some users put the base model there. Only a comparison with the base model can tell
    which weights they are.
    """
    if not weight_files(folder) or Path(_base_name(folder)).resolve() == folder.resolve():
        return True
    try:
        with scratch_folder() as scratch:
            base = _link_without_adapter(_locate_base(folder), scratch / "base")
            weights = _link_without_adapter(folder, scratch / "weights")
            return not includes_adapter(weights, folder, base)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{folder} holds weights and an adapter of {_base_name(folder)!r}, and it is unclear "
            f"whether the weights include the adapter ({error}). If they do, move {ADAPTER_CONFIG} "
            "out of the folder. If not, set its base_model_name_or_path to this folder's path."
        ) from error


@contextlib.contextmanager
def resolve_adapter(
    folder: Path, *, may_densify: bool = False
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield a folder with the whole model and no adapter files, and a list of source folders.

    The list holds `folder`, followed by the base model's folder if this call merged an adapter.

    Args:
        folder: Any model folder. If it has an adapter, the yielded folder is a temporary one.
        may_densify: Allow a merge in which the adapter's update fills the zeros of pruned weights.
    """
    if not (folder / ADAPTER_CONFIG).is_file():
        yield folder, [folder]
        return
    with scratch_folder() as scratch:
        if has_unmerged_adapter(folder):
            yield _save_merged(folder, scratch, may_densify)
        else:
            yield _link_without_adapter(folder, scratch / "model"), [folder]


def _save_merged(folder: Path, scratch: Path, may_densify: bool) -> tuple[Path, list[Path]]:
    """Save the merged model in `scratch`. Return its folder, and the two source folders."""
    base = folder if weight_files(folder) else _locate_base(folder)
    readable_base = _link_without_adapter(base, scratch / "base")
    merged = scratch / "model"

    def add_side_files(stage: Path) -> None:
        """Copy side files to `stage`, the temporary folder in which `save` builds its output."""
        copy_side_files(folder, stage)
        # Also take the base model's licence, and its tokenizer if the adapter has none. Take its
        # sentence-transformers files only if the adapter does not train it for another task.
        inherited = ["LICENSE*", *(() if any(folder.glob("tokenizer*")) else TOKENIZER_FILES)]
        if read_json(folder / ADAPTER_CONFIG).get("task_type") in (None, "FEATURE_EXTRACTION"):
            inherited += SENTENCE_FILES
        copy_side_files(base, stage, inherited)

    model = merged_model(folder, readable_base, may_densify=may_densify)
    # The third argument is the size limit of one weights file, in bytes.
    save(model, merged, parse_size(SHARD_SIZE), add_side_files)
    return merged, [folder, base]


def _link_without_adapter(folder: Path, links: Path) -> Path:
    """Fill the new folder `links` with links to all of `folder` but its adapter, and return it.

    This hides the adapter from transformers, which applies any that it finds beside the weights.
    """
    links.mkdir()
    for entry in folder.iterdir():
        if entry.name not in ADAPTER_FILES:
            (links / entry.name).symlink_to(entry.absolute())
    return links


def _base_name(folder: Path) -> str:
    """Return the path or the hub name of the model that the adapter was trained on."""
    return str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "(unnamed)")


def _locate_base(folder: Path) -> Path:
    """Return the folder of the adapter's base model, which is downloaded if need be."""
    name, revision = _base_name(folder), read_json(folder / ADAPTER_CONFIG).get("revision")
    try:
        # `with_pickles` accepts pickled weights, such as .bin files, if there are no safetensors.
        return hub.download(name, with_pickles=True, revision=revision)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"the base model {name!r} is neither a folder nor available from the hub. Correct "
            f"base_model_name_or_path in {folder / ADAPTER_CONFIG}."
        ) from error
