"""Builds a PEFT adapter's base model as it was during training, and merges the adapter into it.

A *dense* adapter is one that `asp.hf.mask_lora` has not confined to the non-zeros of the base
weights, so merging it fills the zeros of a pruned weight. A *head* is the model's output layer,
such as a classifier.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from asp._optional import require
from asp.checkpoint.metadata import CONFIG
from asp.folders.side_files import weight_files
from asp.inference.pack import unpack
from asp.pruning.model_masks import remove_masks
from asp.state.adapter_guards import find_unmergeable_layer, is_adapter_layer

# The transformers class for each of PEFT's task types.
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIER_WEIGHT = re.compile(r"\.(classifier|score)(\.out_proj)?\.weight$")
# This many entries of each weight are compared to tell merged weights from unmerged ones.
_SAMPLED_ENTRIES = 4096


def merged_model(folder: Path, base: Path, *, may_densify: bool) -> Any:
    """Return the model in `base`, with the adapter in `folder` merged into it.

    Unless `may_densify` is set, this raises if merging would fill the zeros of a pruned weight.
    """
    model = _merge(_adapt(folder, base), folder, may_densify)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    # A classifier on a causal model needs a padding token to read a batch. An adapter has no model
    # config that could record the token, so it is taken from the adapter's tokenizer.
    lacks_padding = not model.can_generate() and getattr(model.config, "pad_token_id", 0) is None
    if lacks_padding and any(folder.glob("tokenizer*")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model.config.pad_token_id = tokenizer.pad_token_id
    return model


def includes_adapter(weights: Path, folder: Path, base: Path) -> bool:
    """Return whether the model in the folder `weights` already has the adapter merged into it.

    `folder` holds the adapter, and `base` holds the adapter's base model.

    Raises:
        ValueError: If the weights are close to neither the merged model nor the base model.
    """
    adapted = _adapt(folder, base)
    model = adapted.get_base_model()
    names = [name for name, layer in model.named_modules() if is_adapter_layer(layer)]
    before = _sample_weights(model, names)
    after = _sample_weights(_merge(adapted, folder, may_densify=True), names)
    del adapted, model
    actual = _sample_weights(_load_base(weights, folder, *_read_adapter(folder)), names)
    for is_merged, expected in ((True, after), (False, before)):
        # Accept a distance of up to half the change that merging makes.
        if (actual - expected).norm() <= (after - before).norm() / 2:
            return is_merged
    raise ValueError("they match that base model neither with the adapter nor without it")


def _sample_weights(model: nn.Module, layer_names: list[str]) -> Tensor:
    """Concatenate the first entries of each named layer's base weight, without adapter weights."""
    samples = [
        parameter.detach().flatten()[:_SAMPLED_ENTRIES].float()
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name.replace(".base_layer", "").rpartition(".")[0] in layer_names and parameter.dim() > 1
    ]
    return torch.cat([torch.zeros(0), *samples])


def _read_adapter(folder: Path) -> tuple[Any, Mapping[str, Tensor]]:
    """Return the adapter's PEFT config and its tensors."""
    peft = require("peft", "a folder with an adapter")
    settings = peft.PeftConfig.from_pretrained(str(folder))
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise ValueError(
            f"{folder} holds a prompt-tuning adapter, which cannot be merged into weights. "
            "Use its base model instead."
        )
    return settings, peft.load_peft_weights(str(folder), device="cpu")


def _adapt(folder: Path, base: Path) -> Any:
    """Return the model in `base` as a `PeftModel`, with the adapter in `folder` not yet merged."""
    settings, stored = _read_adapter(folder)  # This raises a helpful error if PEFT is missing.
    from peft import PeftModel

    model = _load_base(base, folder, settings, stored)
    if settings.task_type == "SEQ_CLS" and not any(map(_CLASSIFIER_WEIGHT.search, stored)):
        settings.task_type = None  # Otherwise PEFT requires the adapter to bring a head.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return PeftModel.from_pretrained(
                model, str(folder), config=settings, torch_device="cpu"
            )
        except UserWarning as missing:
            raise ValueError(f"the adapter in {folder} does not fit its base model.") from missing


def _merge(adapted: Any, folder: Path, may_densify: bool) -> Any:
    """Merge a `PeftModel`'s adapter, and return the bare model. `folder` is for error messages."""
    model = adapted.get_base_model()
    # An unmergeable layer has a pruned weight and a dense adapter. Removing the layer's masks,
    # which are asp's records of the pruned entries, declares the weight dense, so the next search
    # passes over that layer.
    while (name := find_unmergeable_layer(model)) is not None:
        if not may_densify:
            raise ValueError(
                f"the adapter in {folder} is dense, so merging it would fill the zeros of its "
                "pruned base model. Run asp prune on the folder, which merges and prunes again, "
                "or open it unmerged with PEFT."
            )
        remove_masks(model.get_submodule(name))
    _untie_adapted_head(model)
    return adapted.merge_and_unload()


def _load_base(base: Path, folder: Path, settings: Any, stored: Mapping[str, Tensor]) -> Any:
    """Load the base model with the head and the vocabulary that the adapter was trained with.

    `settings` and `stored` are the PEFT config and the tensors of the adapter in `folder`.
    """
    # Prefer a config.json in the adapter's folder, unless it belongs to a full model stored there.
    config_folder = folder if (folder / CONFIG).is_file() and not weight_files(folder) else base
    config = transformers.AutoConfig.from_pretrained(config_folder, trust_remote_code=False)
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
        # BERT's pooler is often absent from a checkpoint, so it may stay randomly initialized.
        if not is_supplied and not name.startswith("pooler."):
            raise ValueError(f"neither the adapter in {folder} nor its base model holds {name!r}.")
    # A checkpoint from `asp.quantize` loads as layers that have no dense weight. PEFT cannot adapt
    # those, so turn them back into ordinary ones.
    unpack(model)
    if model.main_input_name == "input_ids":
        _match_vocabulary(model, stored)
    return model


def _match_vocabulary(model: Any, stored: Mapping[str, Tensor]) -> None:
    """Resize the model's vocabulary to that of the adapter's tensors, `stored`.

    If training added tokens, PEFT stored the whole embedding table or head with the adapter. That
    tensor's length gives the new size.
    """
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name in (name for name, module in model.named_modules() if module in tables):
        for key, tensor in stored.items():
            if re.search(rf"\.{re.escape(name)}(\.token_adapter)?(\.base_layer)?\.weight$", key):
                model.resize_token_embeddings(len(tensor), mean_resizing=False)


def _untie_adapted_head(model: Any) -> None:
    """Untie the head from the embedding if either has an adapter, as merging would change both."""
    if (head := model.get_output_embeddings()) is None or model.main_input_name != "input_ids":
        return
    layers = (model.get_input_embeddings(), head)
    if any(map(is_adapter_layer, layers)):
        table, head = (getattr(layer, "base_layer", layer) for layer in layers)
        if head.weight is table.weight:
            head.weight = nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = False
