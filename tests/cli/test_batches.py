"""A user's data reaches the model in the form that the model expects."""

import argparse
import json
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from asp.cli.calibration import open_data
from asp.data import media
from asp.data.source import DataSource
from asp.hf import generate_calibration
from asp.hf.batches import read_batches
from asp.hf.loaded_model import LoadedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*that were asked for")
SIZES = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
PAIRS = "id,query,passage\n7,w5,w6 w7 w8\n"


def word_tokenizer(single="w1 $A", template=None):
    """The word "w7" is token 7. Token 1 is BOS, and token 2 separates a pair."""
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [("w1", 1), ("w2", 2)]
    backend.post_processor = processors.TemplateProcessing(single, "w1 $A w2 $B:1", special)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="w0",
        chat_template=template,
        model_input_names=names,
    )


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def classifier(*labels):
    config = hf.BertConfig(**SIZES, id2label=dict(enumerate(labels)))
    return hf.BertForSequenceClassification(config)


@pytest.fixture
def rows(tmp_path):
    def call(model, name, content, tokenizer=None, library="transformers", key="input_ids", **more):
        (path := tmp_path / name).write_text(content)
        settings = {"field": None, "encoding": None, "samples": 3, "calibration": None}
        settings |= {"eval": path, **more}
        options, loaded = (
            argparse.Namespace(**settings),
            LoadedModel(tmp_path, library, model, tmp_path),
        )
        loaded.tokenizer = lambda: tokenizer or word_tokenizer()
        batches, _ = read_batches(open_data(path, options), loaded, 3, 6)
        return [row for batch in batches for row in batch[key].tolist()]

    return call


def test_every_window_starts_with_bos_where_the_tokenizer_adds_one(rows):
    text = " ".join(f"w{i}" for i in range(10, 50))
    assert rows(llama(), "a.txt", text) == [[1, *range(i, i + 5)] for i in (10, 15, 20)]
    plain = rows(llama(), "a.txt", text, word_tokenizer("$A"))
    assert plain == [list(range(i, i + 6)) for i in (10, 16, 22)]


@pytest.mark.parametrize("start", ["", "w1 "])
def test_a_chat_template_gets_exactly_one_bos(rows, start):
    tokenizer = word_tokenizer(
        template=start + "{% for m in messages %}w3 {{ m.content }} {% endfor %}"
    )
    record = json.dumps({"prompt": "w10", "response": "w11 w12"})
    assert rows(llama(), "a.jsonl", record, tokenizer) == [[1, 3, 10, 3, 11, 12]]
    (written,) = generate_calibration(llama(), tokenizer, samples=1, length=3)
    assert written["input_ids"][0, :2].tolist() == [1, 3]


def test_tokenized_records_reach_the_model_unchanged(rows):
    ids = [[1, *range(i, i + 5)] for i in (10, 20, 30)]
    content = "\n".join(json.dumps({"input_ids": row}) for row in ids)
    assert rows(llama(), "a.jsonl", content) == rows(classifier("x"), "a.jsonl", content) == ids
    with pytest.raises(ValueError, match=r"token id 50, and LlamaForCausalLM has 50 tokens"):
        rows(llama(), "a.jsonl", '{"input_ids": [3, 50]}')


def test_models_that_score_pairs_get_pairs(rows):
    answerer = hf.BertForQuestionAnswering(hf.BertConfig(**SIZES))
    for model in (classifier("score"), classifier("ENTAILMENT", "other"), answerer):
        assert rows(model, "a.csv", PAIRS) == [[1, 5, 2, 6, 7, 8]]
        assert rows(model, "a.csv", PAIRS, key="token_type_ids") == [[0, 0, 0, 1, 1, 1]]
        with pytest.raises(ValueError, match="scores pairs"):
            rows(model, "a.txt", "w5 w6 w7")
    assert rows(classifier("score"), "a.txt", "w5 w6", field="text") == [[1, 5, 6]]


def test_two_named_fields_are_joined_except_for_an_embedder(rows):
    assert rows(classifier("a", "b"), "a.csv", PAIRS, field="passage,query") == [[1, 6, 7, 8, 2, 5]]
    encoder, options = hf.BertModel(hf.BertConfig(**SIZES)), {"library": "sentence_transformers"}
    separate = rows(encoder, "a.csv", PAIRS, field="query,passage", **options)
    assert separate == [[1, 5, 0, 0], [1, 6, 7, 8]]


def test_a_field_must_belong_to_one_of_the_sources(rows):
    options = {"field": "review", "calibration": Path("b.csv")}
    assert rows(llama(), "a.txt", "w5 w6", **options) == [[1, 5, 6]]
    with pytest.raises(ValueError, match="no field 'review'"):
        rows(llama(), "a.txt", "w5 w6", **options | {"calibration": Path("b.txt")})


RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        ("16-bit.png", RAMP.astype(np.uint16) * 257, RAMP),
        ("12-bit.png", RAMP.astype(np.uint16) * 16, RAMP),
        ("float.tif", RAMP.astype(np.float32) / 255, RAMP),
        ("black ink.png", np.dstack([RAMP * 0] * 3 + [RAMP]), 255 - RAMP),
        ("white ink.png", np.dstack([RAMP * 0 + 255, RAMP]), RAMP),
    ],
)
def test_an_image_keeps_its_content(tmp_path, name, pixels, expected):
    Image.fromarray(pixels).save(tmp_path / name)
    image = np.asarray(media.open_image(tmp_path / name), int)
    np.testing.assert_allclose(image, np.dstack([expected] * 3), atol=1)


def test_a_thin_image_is_cropped_before_a_processor_enlarges_it(tmp_path):
    for size, cropped in (((1, 10000), (1, 50)), ((10000, 2), (100, 2)), ((900, 30), (900, 30))):
        Image.new("RGB", size).save(tmp_path / "a.png")
        assert media.open_image(tmp_path / "a.png").size == cropped


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path):
    Image.new("1", (8000, 7000)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="over 50,000,000 pixels"):
        media.open_image(tmp_path / "a.png")


def test_hub_data_sets_without_declared_features_and_with_streamed_images(tmp_path, monkeypatch):
    load = datasets.load_dataset

    def load_locally(name, *arguments, **options):
        return load(str(tmp_path / name), *arguments, **options, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    for name in ("texts", "images"):
        (tmp_path / "owner" / name).mkdir(parents=True)
    (tmp_path / "owner/texts/train.csv").write_text("id,text\n1,some words\n")
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    with zipfile.ZipFile(tmp_path / "owner/images/train.zip", "w") as archive:
        archive.write(tmp_path / "a.png", "a.png")
    texts, images = (
        DataSource(Path("owner", name), None, splits=("test",), max_files=9)
        for name in ("texts", "images")
    )
    assert list(texts) == ["some words"] and "train split" in str(texts)
    assert media.open_image(next(images)).size == (3, 2)
