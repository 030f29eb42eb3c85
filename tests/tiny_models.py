"""Small random Hugging Face models, and the checkpoints of other writers."""

import os
from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SAMPLES = Path(os.environ.get("ASP_DATA", Path(__file__).parents[2] / "shared/data"), "checkpoints")
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = {**_SIZES, "vocab_size": 96, "max_position_embeddings": 64}
BUILDERS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=96, bos_token_id=1, eos_token_id=1)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT, tie_word_embeddings=True)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_TEXT)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**_SIZES, image_size=16, patch_size=8)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**_TEXT, num_key_value_heads=2, num_local_experts=3)
    ),
}


def tiny(name, seed=0):
    torch.manual_seed(seed)
    return BUILDERS[name]().eval()


def inputs_for(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if model.main_input_name == "input_ids":
        return {"input_ids": torch.randint(2, 96, (2, 9), generator=generator)}
    return {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator).to(model.dtype)}


@torch.no_grad()
def logits(model):
    return model(**inputs_for(model)).logits


def samples():
    """Each compressed sample with its dense twin."""
    found = sorted(SAMPLES.glob("*/*bitmask"))
    pairs = [
        (each, each.parent / ("dense-24" if "24" in each.name else "dense-60")) for each in found
    ]
    absent = pytest.param(None, None, marks=pytest.mark.skip(reason="no samples; set ASP_DATA"))
    return [pytest.param(*pair, id="/".join(pair[0].parts[-2:])) for pair in pairs] or [absent]


TEMPLATE = """{% for message in messages %}
  {% if message.role == "system" and not loop.first %}{{ raise_exception("late") }}{% endif %}
{{ bos_token }}{{ message.role | tojson }}{% generation %}{{ message.content }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}{{ bos_token }}{% endif %}"""


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=TEMPLATE
    )
