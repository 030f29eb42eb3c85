"""`asp.hf.load_model` opens an export in the model's own library. No model here is compiled."""

import copy
import gc
import json

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from text_models import TAGS, TEXTS, embedder, random_texts, saved_encoder, tiny
from uncompiled_export import skip_compiling

import asp
import asp.hf
from asp.cli.main import main
from asp.runtime import archive

PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Saves the parts in `tmp_path / "model"`, runs `asp export`, and opens the file."""
    skip_compiling(monkeypatch)

    def call(*parts, flags=()):
        for part in parts:
            part.save_pretrained(str(tmp_path / "model"))
        assert (
            main(["export", str(tmp_path / "model"), "--out", str(tmp_path / "x.pt2"), *flags]) == 0
        )
        return asp.hf.load_model(tmp_path / "x.pt2")

    return call


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_an_embedder_has_its_prompts_truncation_and_modules(opened, tmp_path, capsys):
    model, texts = embedder(tmp_path / "bert"), [*random_texts(40, longest=40), ""]
    model.append(modules.Dense(32, 24))
    model.truncate_dim = 8
    model.save(str(tmp_path / "model"))
    for folder in ("", "1_Pooling"):
        (tmp_path / "model" / folder / "notes.txt").write_text("Private.")
    served = opened()
    assert type(served) is SentenceTransformer and served.max_seq_length == 24
    for options in ({}, {"prompt_name": "query"}, {"truncate_dim": 16}):
        close(served.encode(texts, **options), model.encode(texts, **options))
    tokens = (x.encode(TEXTS, output_value="token_embeddings")[1] for x in (served, model))
    close(*tokens)
    stored = archive.read(tmp_path / "x.pt2").side_files
    assert not any(b"Private" in x or str(tmp_path).encode() in x for x in stored.values())
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    paths = (str(tmp_path / name) for name in ("x.pt2", "model", "texts.txt"))
    capsys.readouterr()
    assert (
        main(["compare", next(paths), next(paths), "--json", "--samples=25", "--eval", next(paths)])
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert found["agreement"] > 0.99 and found["cosine"] == pytest.approx(1)


def test_a_head_that_reads_every_layer_gets_them(opened, tmp_path):
    folder = saved_encoder(tmp_path / "bert", num_hidden_layers=2, output_hidden_states=True)
    mixing = modules.WeightedLayerPooling(32, num_hidden_layers=2, layer_start=1)
    parts = [modules.Transformer(folder), mixing, modules.Pooling(32)]
    model = SentenceTransformer(modules=parts, device="cpu")
    close(opened(model).encode(TEXTS), model.encode(TEXTS))


def test_max_length_lowers_the_truncation(opened, tmp_path):
    model, texts = embedder(tmp_path / "bert"), random_texts(4, longest=60)
    served, model.max_seq_length = opened(model, flags=["--max-length", "16"]), 16
    close(served.encode(texts), model.encode(texts))


def test_a_quantized_sentence_transformer_is_exported_from_python(opened, tmp_path):
    model = asp.quantize(embedder(tmp_path / "bert", hidden_size=128, intermediate_size=128))
    asp.export(model, tmp_path / "x.pt2")
    actual = asp.hf.load_model(tmp_path / "x.pt2").encode_query(TEXTS)
    np.testing.assert_allclose(actual, model.encode_query(TEXTS), atol=5e-3)


@pytest.mark.parametrize("has_modules", [True, False])
def test_a_reranker_predicts_and_ranks(opened, tmp_path, has_modules):
    marks = {
        "num_labels": 1,
        "sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh",
    }
    folder = saved_encoder(tmp_path / "model", hf.BertForSequenceClassification, **marks)
    model = CrossEncoder(folder, device="cpu")
    served = opened(*[model] * has_modules)
    assert type(served) is CrossEncoder
    close(served.predict(PAIRS), model.predict(PAIRS))
    ranks = ([hit["corpus_id"] for hit in x.rank("a b", TEXTS)] for x in (served, model))
    assert next(ranks) == next(ranks)


def assert_same_results(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same_results(*pair)
    else:
        assert actual == {**expected, "score": pytest.approx(expected["score"], abs=1e-5)}


@pytest.mark.parametrize(
    ("task", "kind", "options"),
    [
        ("text-classification", hf.DistilBertForSequenceClassification, {"top_k": None}),
        ("token-classification", hf.BertForTokenClassification, {"aggregation_strategy": "simple"}),
    ],
)
def test_a_text_pipeline_gives_the_originals_results(opened, tmp_path, task, kind, options, caplog):
    folder, texts = saved_encoder(tmp_path / "model", kind, **TAGS), random_texts(6, longest=20)
    served, expected = opened(), hf.pipeline(task, folder)(texts, **options)
    pipeline = hf.pipeline(task, served, tokenizer=served.tokenizer)
    assert any(expected) and "not supported" not in caplog.text
    for batch_size in (1, 4):
        assert_same_results(pipeline(texts, batch_size=batch_size, **options), expected)


def test_an_image_pipeline_gives_the_originals_results(opened, tmp_path):
    model = tiny(hf.ViTForImageClassification, image_size=16, patch_size=8, **TAGS)
    served = opened(model, hf.ViTImageProcessor(size={"height": 16, "width": 16}))
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    )
    expected = hf.pipeline("image-classification", str(tmp_path / "model"))(image)
    pipeline = hf.pipeline("image-classification", served, image_processor=served.processor)
    assert_same_results(pipeline(image), expected)


def test_a_timm_model_keeps_its_preprocessing_and_is_timed(opened, tmp_path, capsys):
    model, images = timm.create_model("test_vit").eval(), torch.randn(3, 3, 160, 160)
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    served = opened()
    torch.testing.assert_close(served(images), model(images).detach())
    assert timm.data.resolve_model_data_config(served)["input_size"][1] == 160
    assert main(["bench", str(tmp_path / "x.pt2"), "--seconds", "1"]) == 0
    assert "as fast" in capsys.readouterr().out


def test_the_model_cannot_be_saved_without_its_weights_and_cleans_up(opened, tmp_path):
    served = opened(embedder(tmp_path / "bert"))
    encoder, target = served.transformers_model, tmp_path / "target"
    for call in (served.save, served.save_pretrained, encoder.save_pretrained):
        with pytest.raises(TypeError, match="cannot be saved"):
            call(str(target))
    for call in (served.state_dict, lambda: copy.deepcopy(served)):  # noqa: F821
        with pytest.raises(TypeError, match="cannot be saved"):
            call()
    folder = encoder.folder
    assert folder.exists() and not target.exists()
    del served, encoder, call
    gc.collect()
    assert not folder.exists()


def test_a_file_that_cannot_be_opened_names_the_cause(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="missing"):
        asp.hf.load_model(tmp_path / "missing.pt2")
    skip_compiling(monkeypatch)
    asp.export(torch.nn.Linear(4, 4), file := tmp_path / "x.pt2", torch.ones(4))
    assert asp.load_exported(file).tokenizer is None
    with pytest.raises(ValueError, match="load_exported"):
        asp.hf.load_model(file)
    with pytest.raises(ValueError, match="do not apply to an export"):
        asp.hf.load_model(file, packed=True)
