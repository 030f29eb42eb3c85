import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
from tiny_models import SAMPLES, byte_tokenizer

import asp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"
TINY = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs code that must leave its `model` sparse, and gives its names."""
    monkeypatch.chdir(tmp_path)

    def call(code):
        Path("page.py").write_text(code)
        names = runpy.run_path("page.py", run_name="__main__")
        layers = asp.summary(names["model"]).to_dict()["layers"]
        assert any(layer["pattern"] != "dense" for layer in layers)
        assert all(layer["valid"] for layer in layers)
        return names

    return call


@pytest.mark.parametrize(
    "page", [each for each in PAGES if blocks_of(each) and each != RECIPES], ids=lambda p: p.name
)
def test_a_pages_code_runs_and_leaves_its_model_sparse(run, page):
    run("\n".join(blocks_of(page)))


def stand_in_for(code, model):
    """A folder of a hub name is taken in its place."""
    name, tokenizer = re.search(r'name = "(.*)"', code)[1], byte_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.bos_token, 32
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)


REAL_OR_TINY = pytest.mark.parametrize(
    "is_real", [False, pytest.param(True, marks=pytest.mark.models)]
)


@REAL_OR_TINY
def test_the_classifier_recipe(run, is_real):
    code, sentences = blocks_of(RECIPES)[0], [f"{at * 7919} is {at % 7} stars" for at in range(128)]
    if is_real:
        if not (reviews := SAMPLES.parent / "sst2" / "train.tsv").exists():
            pytest.skip("no sentences; set ASP_DATA")
        sentences = [line[:-2] for line in reviews.read_text().splitlines()[:512]]
    else:
        config = hf.BertConfig(**TINY, intermediate_size=64)
        stand_in_for(code, hf.BertForSequenceClassification(config))
    Path("sentences.txt").write_text("\n".join(sentences))
    names = run(code)
    found = asp.compare(asp.hf.load_model("classifier"), names["dense"], names["unseen"])
    assert 0 < found.divergence < 0.1 and found.top1_agreement > 0.9


@REAL_OR_TINY
def test_the_language_recipe(run, is_real):
    code = blocks_of(RECIPES)[1]
    if not is_real:
        config = hf.LlamaConfig(**TINY, intermediate_size=64)
        stand_in_for(code, hf.LlamaForCausalLM(config))
    names = run(code)
    with torch.no_grad():
        expected = names["model"](names["prompt"]).logits
    assert (
        asp.load_exported("chat.pt2")(names["prompt"]).logits - expected
    ).norm() < 0.1 * expected.norm()


def test_the_training_recipe(run):
    assert run(blocks_of(RECIPES)[2])["accuracy"] > 0.85


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
