"""A folder opens as the model that it holds: with its head, and with its adapter applied once."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder
from tiny_models import byte_tokenizer, logits, tiny

import asp
from asp.cli.main import main
from asp.hf import hub, load_model, mask_lora


def command(*arguments):
    return main(list(map(str, arguments)))


def with_lora(model, **options):
    options = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)).eval()


def assert_same_logits(actual, expected):
    torch.testing.assert_close(logits(actual), logits(expected), atol=1e-5, rtol=1e-4)


@pytest.fixture
def base(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "tokenizer.json").write_text("{}")
    return tmp_path / "base"


@pytest.mark.parametrize("beside", ["nothing", "merged weights", "the base model", "a copy of it"])
def test_an_adapter_counts_once(base, tmp_path, beside):
    folder = base if beside == "the base model" else tmp_path / "tuned"
    adapted = with_lora(hf.AutoModelForCausalLM.from_pretrained(base))
    adapted.save_pretrained(folder)
    merged = adapted.merge_and_unload()
    if beside == "a copy of it":
        assert command("decompress", base, tmp_path / "copy", "--max-shard-size", "100KB") == 0
        shutil.copytree(tmp_path / "copy", folder, dirs_exist_ok=True)
    if beside == "merged weights":
        merged.save_pretrained(folder)
    assert_same_logits(load_model(folder), merged)

    assert (command("compress", folder, tmp_path / "small") == 0) == (beside == "merged weights")
    assert not (tmp_path / "small" / "adapter_config.json").exists()
    asp.prune_model(merged)
    for out in (tmp_path / "out", folder):
        assert command("prune", folder, "--out", out, "--method", "magnitude", "--overwrite") == 0
        assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(out), merged)
        assert (out / "tokenizer.json").exists() == (beside != "merged weights")


@pytest.mark.parametrize("problem", ["other weights", "no base"])
def test_weights_that_may_or_may_not_include_their_adapter_are_refused(base, tmp_path, problem):
    with_lora(hf.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "tuned")
    tiny("llama", seed=1).save_pretrained(tmp_path / "tuned")
    if problem == "no base":
        base.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="unclear whether the weights include the adapter"):
        load_model(tmp_path / "tuned")


def test_an_adapter_keeps_its_own_stop_tokens(base, tmp_path):
    with_lora(hf.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "tuned")
    hf.GenerationConfig(eos_token_id=[5, 6]).save_pretrained(tmp_path / "tuned")
    assert load_model(tmp_path / "tuned").generation_config.eos_token_id == [5, 6]


def test_a_causal_classifier_takes_its_padding_token_from_the_adapters_tokenizer(base, tmp_path):
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=7)
    (adapted := with_lora(classifier, task_type="SEQ_CLS")).save_pretrained(tmp_path / "tuned")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(7)
    tokenizer.save_pretrained(tmp_path / "tuned")
    assert_same_logits(load_model(tmp_path / "tuned"), adapted)


def test_an_adapters_base_model_is_protected_as_a_source(base, tmp_path, capsys):
    assert command("decompress", base, tmp_path / "copy") == 0
    with_lora(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")).save_pretrained(
        tmp_path / "tuned"
    )
    assert command("quantize", tmp_path / "tuned", "--out", tmp_path / "copy") == 1
    assert "holds the source model" in capsys.readouterr().err


@pytest.fixture
def pruned_base(base):
    asp.prune_model(model := load_model(base))
    model.save_compressed(base)
    return load_model(base)


def test_a_masked_adapter_opens_sparse_and_as_it_was_trained(pruned_base, tmp_path):
    masks = asp.get_masks(pruned_base)
    (adapted := mask_lora(with_lora(pruned_base))).save_pretrained(tmp_path / "tuned")
    assert_same_logits(merged := load_model(tmp_path / "tuned"), adapted)
    torch.testing.assert_close(asp.get_masks(merged), masks)


def test_a_dense_adapter_of_a_pruned_model_is_merged_only_to_prune_again(pruned_base, tmp_path):
    (adapted := with_lora(pruned_base)).save_pretrained(tuned := tmp_path / "tuned")
    with pytest.raises(ValueError, match="Run asp prune"):
        load_model(tuned)
    assert command("prune", tuned, "--out", tmp_path / "out", "--method", "magnitude") == 0
    asp.remove_masks(adapted)
    asp.prune_model(expected := adapted.merge_and_unload())
    assert_same_logits(load_model(tmp_path / "out"), expected)


def test_an_adapter_brings_its_own_head(tmp_path):
    tiny("bert").save_pretrained(tmp_path / "base")
    tagger = hf.AutoModelForTokenClassification.from_pretrained(tmp_path / "base", num_labels=5)
    adapted = with_lora(tagger, target_modules=["query"], task_type="TOKEN_CLS")
    adapted.save_pretrained(tmp_path / "tuned")
    assert_same_logits(load_model(tmp_path / "tuned"), adapted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"trainable_token_indices": [96, 97]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=str,
)
def test_an_adapter_may_grow_the_vocabulary_and_untie_the_head(base, tmp_path, options):
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(104, mean_resizing=False)
    adapted = with_lora(model, **options)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(tmp_path / "tuned")
    assert_same_logits(load_model(tmp_path / "tuned"), adapted)


def test_a_missing_base_model_is_named(base, tmp_path):
    with_lora(hf.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "tuned")
    base.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="base_model_name_or_path"):
        load_model(tmp_path / "tuned")


def test_a_cross_encoder_keeps_its_head(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = hf.BertConfig(vocab_size=260, num_labels=1, initializer_range=0.5, **sizes)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.bos_token, None
    for part in (hf.BertForSequenceClassification(config), tokenizer):
        part.save_pretrained(tmp_path / "plain")
    reranker, pairs = CrossEncoder(str(tmp_path / "plain")), [("a", "b"), ("cd", "e")]
    reranker.save(str(tmp_path / "dense"), create_model_card=False)
    assert (
        command("prune", tmp_path / "dense", "--out", tmp_path / "out", "--method", "magnitude")
        == 0
    )
    adapted = CrossEncoder(str(tmp_path / "plain"))
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"], init_lora_weights=False)
    adapted.model.add_adapter(lora)
    adapted.save(str(tmp_path / "tuned"), create_model_card=False)
    assert load_model(tmp_path / "tuned").predict(pairs) == pytest.approx(
        adapted.predict(pairs), rel=1e-3
    )
    asp.prune_model(reranker.model)
    assert load_model(tmp_path / "out").predict(pairs) == pytest.approx(reranker.predict(pairs))


def test_a_class_that_transformers_lacks_is_not_opened_without_its_head(tmp_path, capsys):
    tiny("bert").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertForMaskedLM", "BertForMyTask"))
    with pytest.raises(ValueError, match="BertForMyTask"):
        load_model(tmp_path)
    assert command("quantize", tmp_path, "--out", tmp_path / "out") == 1
    assert "lose its head" in capsys.readouterr().err


@pytest.mark.parametrize(("uncached", "opens"), [("README.md", True), ("modules.json", False)])
def test_offline_a_cached_model_opens_unless_it_is_incomplete(
    tmp_path, monkeypatch, uncached, opens
):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    snapshot = repository / "snapshots" / commit
    tiny("bert").save_pretrained(snapshot, max_shard_size="100KB")
    names = [uncached, *(file.name for file in snapshot.iterdir())]
    listing = {name: {"size": 1, "blob_id": commit} for name in names}
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (repository / "trees").mkdir()
    (repository / "trees" / f"{commit}.json").write_text(
        json.dumps({"format_version": 1, "files": listing})
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if opens:
        assert_same_logits(load_model("owner/name"), tiny("bert"))
    else:
        with pytest.raises(FileNotFoundError, match=uncached):
            hub.download("owner/name")
