"""Open folders that hold a PEFT adapter, such as a LoRA fine-tune, as ordinary model folders."""

from __future__ import annotations

import contextlib
import filecmp
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from asp._optional import require
from asp.checkpoint.files import read_json
from asp.checkpoint.format import CONFIG
from asp.checkpoint.side_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    SENTENCE_FILES,
    TOKENIZER_FILES,
    copy_side_files,
    weight_files,
)
from asp.checkpoint.writer import SHARD_SIZE, parse_size
from asp.hf import hub
from asp.hf.saving import save
from asp.inference.pack import unpack
from asp.model.adapter_guards import dense_adapter
from asp.pruning.model_masks import remove_masks
from asp.serving.scratch import scratch_folder

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIER_WEIGHT = re.compile(r"\.(classifier|score)(\.out_proj)?\.weight$")


def has_unmerged_adapter(folder: Path) -> bool:
    """Whether the folder has an adapter that its own weights, if there are any, do not include.

    Training tools save merged weights beside the adapter. The weights are taken to be unmerged
    only if they are the files of the base model that the adapter names.
    """
    if not (folder / ADAPTER_CONFIG).is_file():
        return False
    base = Path(_base_name(folder))
    return all(
        (base / file.name).is_file() and filecmp.cmp(file, base / file.name, shallow=False)
        for file in weight_files(folder)
    )


@contextlib.contextmanager
def resolve_adapter(
    folder: Path, *, may_densify: bool = False
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield a folder with the whole model and no adapter files, and the folders it came from.

    Args:
        folder: Any model folder. If it has an adapter, the yielded folder is a temporary one.
        may_densify: Allow merging a dense adapter into pruned weights, which fills their zeros.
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
    base = folder if weight_files(folder) else _locate_base(folder)
    readable_base = _link_without_adapter(base, scratch / "base")
    merged = scratch / "model"

    def add_side_files(stage: Path) -> None:
        copy_side_files(folder, stage)
        inherited = ["LICENSE*", *(() if any(folder.glob("tokenizer*")) else TOKENIZER_FILES)]
        if read_json(folder / ADAPTER_CONFIG).get("task_type") in (None, "FEATURE_EXTRACTION"):
            inherited += SENTENCE_FILES
        copy_side_files(base, stage, inherited)

    save(_merge(folder, readable_base, may_densify), merged, parse_size(SHARD_SIZE), add_side_files)
    return merged, [folder, base]


def _link_without_adapter(folder: Path, links: Path) -> Path:
    """transformers applies any adapter that it finds beside the weights, so hide that adapter."""
    links.mkdir()
    for entry in folder.iterdir():
        if entry.name not in ADAPTER_FILES:
            (links / entry.name).symlink_to(entry.absolute())
    return links


def _base_name(folder: Path) -> str:
    return str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "(unnamed)")


def _locate_base(folder: Path) -> Path:
    name, revision = _base_name(folder), read_json(folder / ADAPTER_CONFIG).get("revision")
    try:
        if Path(name).is_dir():
            return Path(name)
        return hub.download(name, with_pickles=True, revision=revision)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{folder} holds only an adapter, and its base model {name!r} is neither a folder nor "
            f"available from the hub. Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from error


def _merge(folder: Path, base: Path, may_densify: bool) -> Any:
    peft = require("peft", "a folder with an adapter")
    settings = peft.PeftConfig.from_pretrained(str(folder))
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise ValueError(
            f"{folder} holds a prompt-tuning adapter, which cannot be merged into weights. "
            "Use its base model instead."
        )
    stored = peft.load_peft_weights(str(folder), device="cpu")
    model = _load_base(base, folder, settings, stored)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            adapted = peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
        except UserWarning as missing:
            raise ValueError(f"the adapter in {folder} does not fit its base model.") from missing
    while (name := dense_adapter(model)) is not None:
        if not may_densify:
            raise ValueError(
                f"the adapter in {folder} is dense, so merging it would fill the zeros of its "
                "pruned base model. Run asp prune on the folder, which merges and prunes again, "
                "or open it unmerged with PEFT."
            )
        remove_masks(model.get_submodule(name))
    _untie_adapted_head(model, peft.tuners.tuners_utils.BaseTunerLayer)
    return adapted.merge_and_unload()


def _load_base(base: Path, folder: Path, settings: Any, stored: Mapping[str, Tensor]) -> Any:
    """Load the base model with the head and the vocabulary that the adapter was trained with."""
    described = folder if (folder / CONFIG).is_file() else base
    config = transformers.AutoConfig.from_pretrained(described, trust_remote_code=False)
    for key, tensor in stored.items():
        if _CLASSIFIER_WEIGHT.search(key) and len(tensor) != config.num_labels:
            config.num_labels = len(tensor)
    class_name = (
        _AUTO_CLASSES.get(settings.task_type)
        or (settings.auto_mapping or {}).get("base_model_class")
        or next(iter(config.architectures or ()), "AutoModel")
    )
    if not hasattr(transformers, class_name):
        raise ValueError(f"the adapter in {folder} is for {class_name}, which transformers lacks.")
    model, report = getattr(transformers, class_name).from_pretrained(
        base,
        config=config,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    for name in sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        is_supplied = any(key.replace(".base_layer", "").endswith(f".{name}") for key in stored)
        if not is_supplied and not name.startswith("pooler."):
            raise ValueError(f"neither the adapter in {folder} nor its base model holds {name!r}.")
    unpack(model)  # An int8 base model cannot take an adapter.
    if model.main_input_name == "input_ids":
        _match_vocabulary(model, stored)
    return model


def _match_vocabulary(model: Any, stored: Mapping[str, Tensor]) -> None:
    """PEFT stores the embedding table or the head whole if training added tokens."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name in (name for name, module in model.named_modules() if module in tables):
        for key, tensor in stored.items():
            if key.endswith((f".{name}.weight", f".{name}.base_layer.weight")):
                model.resize_token_embeddings(len(tensor), mean_resizing=False)


def _untie_adapted_head(model: Any, adapter_layer: type[Any]) -> None:
    """Merging an adapter into a weight that the embedding and the head share would change both."""
    if (head := model.get_output_embeddings()) is None or model.main_input_name != "input_ids":
        return
    layers = (model.get_input_embeddings(), head)
    if any(isinstance(layer, adapter_layer) for layer in layers):
        table, head = (getattr(layer, "base_layer", layer) for layer in layers)
        if head.weight is table.weight:
            head.weight = nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = False
