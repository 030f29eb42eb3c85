"""`asp export` gives each kind of model its own inputs and outputs. No model here is compiled."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from text_models import TEXTS, saved_encoder, tiny
from uncompiled_export import skip_compiling

import asp
import asp.hf
from asp.cli.main import main


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Runs the command on `tmp_path / "model"`, and returns the traced graph as a loaded export."""
    skip_compiling(monkeypatch, checks_inputs=True)

    def run(*parts):
        for part in parts:
            part.save_pretrained(str(tmp_path / "model"))
        status = main(["export", str(tmp_path / "model"), "--out", str(tmp_path / "x.pt2")])
        return None if status else asp.load_exported(tmp_path / "x.pt2")

    return run


@pytest.mark.parametrize(("mode", "type_count"), [("mean", 2), ("lasttoken", 1)])
def test_an_embedder_gives_what_encode_does(export, tmp_path, mode, type_count):
    encoder = modules.Transformer(saved_encoder(tmp_path / "bert", type_vocab_size=type_count))
    later = [modules.Pooling(32, mode), modules.Dense(32, 24), modules.Normalize()]
    model = SentenceTransformer(modules=[encoder, *later], truncate_dim=16, device="cpu")
    served, expected = export(model), model.encode(TEXTS, convert_to_tensor=True)
    for has_types in (True, False):
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": has_types}
        output = served(**model.tokenizer(TEXTS, **options))
        torch.testing.assert_close(output.sentence_embedding, expected)
    assert list(output) == ["sentence_embedding", "last_hidden_state"]


def test_a_reranker_gives_what_predict_does(export, tmp_path):
    folder = saved_encoder(tmp_path / "bert", hf.BertForSequenceClassification, num_labels=1)
    model = CrossEncoder(folder, device="cpu", activation_fn=torch.nn.Tanh())
    output = export(model)(**model.tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt"))
    expected = model.predict(list(zip(TEXTS, TEXTS[::-1], strict=True)), convert_to_tensor=True)
    torch.testing.assert_close(output.scores, expected)
    torch.testing.assert_close(output.logits[:, 0].tanh(), expected)


def test_pooling_without_the_prompt_is_left_to_the_library_and_custom_code_is_refused(
    export, tmp_path, capsys
):
    encoder = modules.Transformer(saved_encoder(tmp_path / "bert"))
    parts = [encoder, modules.Pooling(32, include_prompt=False)]
    model = SentenceTransformer(modules=parts, prompts={"query": "a "}, device="cpu")
    output = export(model)(**model.tokenizer(TEXTS, padding=True, return_tensors="pt"))
    assert list(output) == ["last_hidden_state"]
    actual = asp.hf.load_model(tmp_path / "x.pt2").encode_query(TEXTS)
    np.testing.assert_allclose(actual, model.encode_query(TEXTS), atol=1e-5)
    (tmp_path / "x.pt2").unlink()
    listed = json.loads((file := tmp_path / "model" / "modules.json").read_text())
    file.write_text(json.dumps([*listed, {"path": "2_Own", "type": "own.Module"}]))
    assert not export() and "own.Module" in capsys.readouterr().err


@pytest.mark.parametrize("crops", [True, False])
def test_a_vision_model_takes_what_its_processor_makes(export, crops):
    model = tiny(hf.Dinov2Model, image_size=70, patch_size=14)
    processor = hf.BitImageProcessor(size={"shortest_edge": 42}, crop_size=28, do_center_crop=crops)
    served, draws = export(model, processor), np.random.default_rng(0)
    for shape in ((50, 70, 3), (90, 40, 3)):
        batch = processor(draws.integers(256, size=shape, dtype=np.uint8), return_tensors="pt")
        torch.testing.assert_close(served(**batch)[0], model(**batch)[0])


def test_a_speech_model_takes_a_padded_batch_or_no_mask(export):
    sizes = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    model = tiny(hf.Wav2Vec2ForCTC, **sizes, feat_extract_norm="layer")
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    served, sounds = export(model, extractor), [torch.randn(n).numpy() for n in (900, 300)]
    batch = extractor(sounds, sampling_rate=16000, padding=True, return_tensors="pt")
    for inputs in (batch, {"input_values": batch.input_values}):
        torch.testing.assert_close(served(**inputs).logits, model(**inputs).logits)


def test_an_encoder_with_dynamic_rope_takes_its_original_context(export):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny(hf.LlamaModel, rope_parameters=rope, max_position_embeddings=40)
    served, ids = export(model), torch.randint(12, (1, 41))
    actual = served(ids[:, :40], torch.ones_like(ids[:, :40]))[0]
    torch.testing.assert_close(actual, model(ids[:, :40])[0])
    with pytest.raises(ValueError, match="40"):
        served(ids, torch.ones_like(ids))


def test_a_model_that_needs_its_decoder_to_generate_is_refused(export, tmp_path, capsys):
    config = hf.T5Config(vocab_size=12, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    assert not export(hf.T5ForConditionalGeneration(config))
    assert "could not generate" in capsys.readouterr().err and not (tmp_path / "x.pt2").exists()
