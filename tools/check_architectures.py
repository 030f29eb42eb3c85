"""Prune, save, reload and pack a tiny model of each of transformers' architectures.

    python tools/check_architectures.py [MODEL_TYPE ...]

An architecture is skipped if transformers itself cannot build, run or reload a tiny version of it.
"""

import argparse
import sys
import tempfile
import warnings
from typing import Any

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as tables

import asp
from asp.hf import SparseAutoModel

FAMILIES = {
    hf.AutoModelForCausalLM: tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    hf.AutoModelForMaskedLM: tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    hf.AutoModelForSeq2SeqLM: tables.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    hf.AutoModelForImageClassification: tables.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    hf.AutoModel: tables.MODEL_MAPPING_NAMES,
}
_SIZES = {
    64: "hidden_size d_model n_embd embed_dim embedding_size emb_dim attention_hidden_size",
    128: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim vocab_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv rotary_dim",
    1: "n_group topk_group pad_token_id bos_token_id eos_token_id decoder_start_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_MOST_PARAMETERS = 30e6


class Unusable(Exception):
    pass


def shrunk(config: Any) -> Any:
    fields = config.to_dict()
    for name, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            fields[name] = shrunk(value).to_dict()
        elif name in _SMALL and isinstance(value, int):
            fields[name] = _SMALL[name]
        elif name.endswith("layer_types") and isinstance(value, list):
            fields[name] = value[:1] + value[-1:]
    derived = ("out_features", "out_indices", "stage_names")  # They follow from the depth.
    return type(config).from_dict({k: v for k, v in fields.items() if k not in derived})


def output(model: Any) -> torch.Tensor:
    torch.manual_seed(1)
    inputs = {"input_ids": torch.randint(2, 100, (1, 8))}
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", None) or 64
        size = (size, size) if isinstance(size, int) else size
        inputs = {"pixel_values": torch.randn(1, getattr(model.config, "num_channels", 3), *size)}
    elif getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model(**inputs)[0]


def require_same(model: Any, expected: torch.Tensor, stage: str) -> None:
    error = (output(model) - expected).abs().max()
    assert error <= 1e-3 * expected.abs().max(), f"{stage} is off by {error:.3g}"


def build(auto: Any, kind: str, folder: str) -> Any:
    try:
        config = shrunk(hf.AutoConfig.for_model(kind))
        with torch.device("meta"):
            assert auto.from_config(config).num_parameters() < _MOST_PARAMETERS, "too large"
        model = auto.from_config(config).float().eval()
        model.save_pretrained(folder)
        require_same(auto.from_pretrained(folder), output(model), "its own reload")
    except Exception as error:
        raise Unusable(repr(error)) from error
    return model


@torch.no_grad()
def check(auto: Any, kind: str) -> None:
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as folder:
        model = build(auto, kind, plain)
        asp.prune_model(model)
        expected = output(model)
        asp.save_compressed(model, folder)
        require_same(auto.from_pretrained(folder), expected, "transformers' from_pretrained")
        require_same(SparseAutoModel.from_pretrained(folder), expected, "SparseAutoModel")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "nothing to pack")
            packed = SparseAutoModel.from_pretrained(folder, packed=True)
        require_same(packed, expected, "a packed load")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", help="model types; all by default")
    wanted, seen = parser.parse_args().kinds, set()
    counts = {"right": 0, "passed over": 0, "wrong": 0}
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for auto, kinds in FAMILIES.items():
        for kind in (each for each in kinds if each not in seen and each in (wanted or kinds)):
            seen.add(kind)
            try:
                check(auto, kind)
                counts["right"] += 1
            except Unusable:
                counts["passed over"] += 1
            except Exception as error:
                counts["wrong"] += 1
                print(f"{kind}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
