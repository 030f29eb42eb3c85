"""Runs the manual's Python examples, and checks their shown output and the manual's links.

A ```text block that directly follows a ```python block is that example's output.
"""

import csv
import json
import re
import runpy
import shlex
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers as hf
from servers import server_process
from text_models import embedder, random_texts
from tiny_models import SAMPLES, byte_tokenizer

import asp
import asp.hf
from asp.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"
DECIMAL = re.compile(r"\d+\.\d+")
TINY = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


class Example(NamedTuple):
    code: str
    output: str  # Empty if the page shows none.


def examples_of(page):
    pattern = r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?"
    return [Example(*found) for found in re.findall(pattern, page.read_text(), re.DOTALL)]


def assert_same_output(printed, shown):
    """Compare two outputs, allowing for another processor's rounding and instruction set."""

    def words_and_decimals(text):
        text = re.sub(r"\((avx\w+|neon_dot|portable)\)", "(instruction set)", text)
        return DECIMAL.sub("#", text).split(), list(map(float, DECIMAL.findall(text)))

    printed_words, printed_decimals = words_and_decimals(printed)
    shown_words, shown_decimals = words_and_decimals(shown)
    assert printed_words == shown_words, printed
    assert printed_decimals == pytest.approx(shown_decimals, rel=0.05), printed


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Return a function that runs examples as one program, and returns the program's globals.

    The function checks the examples' shown output, and that they leave their `model` sparse.
    """
    monkeypatch.chdir(tmp_path)

    def call(*examples, is_pruned=True):
        capsys.readouterr()
        # A form feed marks where each example's output ends.
        Path("page.py").write_text("print(end='\\f')\n".join(example.code for example in examples))
        names = runpy.run_path("page.py", run_name="__main__")
        for example, printed in zip(examples, capsys.readouterr().out.split("\f"), strict=True):
            if example.output:
                assert_same_output(printed, example.output)
        layers = asp.summary(names["model"]).to_dict()["layers"]
        assert any(layer["pattern"] != "dense" for layer in layers) == is_pruned
        assert all(layer["valid"] for layer in layers)
        return names

    return call


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples_of(page) and page != RECIPES], ids=lambda p: p.name
)
def test_a_pages_code_prints_what_it_shows_and_leaves_its_model_sparse(run, page):
    run(*examples_of(page))


def stand_in_for(recipe, model):
    """Save `model` in a folder named like the recipe's hub model, which is then opened instead."""
    name, tokenizer = re.search(r'name = "(.*)"', recipe.code)[1], byte_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.bos_token, 32
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)


REAL_OR_TINY = pytest.mark.parametrize(
    "is_real", [False, pytest.param(True, marks=pytest.mark.models)]
)


@REAL_OR_TINY
def test_the_readme_goes_from_a_csv_file_to_an_http_answer(tmp_path, monkeypatch, is_real):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(
        r"^(?:asp (?:prune|export|serve)|curl) .*", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    (_, *prune), (_, *export), (_, _, *serve), (_, url, *_, body) = map(shlex.split, lines)
    texts = random_texts(1500, longest=22)
    if is_real:
        if not (reviews := SAMPLES.parent / "sst2" / "train.tsv").exists():
            pytest.skip("no sentences; set ASP_DATA")
        texts = [line[:-2] for line in reviews.read_text().splitlines()]
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.02}
        embedder(tmp_path / "bert", **sizes).save(prune[1])
    with Path("texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(texts)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "calibration gave")  # The tiny model's data is scarce.
        assert main(prune) == main(export) == 0
    with server_process(*serve) as client:
        _, content = client.send(url.removeprefix("localhost:8000"), body)
        batched = client.openai.embeddings.create(model="small", input=texts[:40])
    dense, exported = (asp.hf.load_model(name) for name in (prune[1], serve[0]))
    assert content["data"][0]["embedding"] @ dense.encode(json.loads(body)["input"]) > 0.95
    # In a batch of mixed lengths, each text gets exactly the vector that it has alone.
    assert [x.embedding for x in batched.data] == [exported.encode(x).tolist() for x in texts[:40]]


@REAL_OR_TINY
def test_the_classifier_recipe(run, is_real):
    recipe = examples_of(RECIPES)[0]
    sentences = [f"{number * 7919} is {number % 7} stars" for number in range(128)]
    if is_real:
        if not (reviews := SAMPLES.parent / "sst2" / "train.tsv").exists():
            pytest.skip("no sentences; set ASP_DATA")
        sentences = [line[:-2] for line in reviews.read_text().splitlines()[:512]]
    else:
        config = hf.BertConfig(**TINY, intermediate_size=64)
        stand_in_for(recipe, hf.BertForSequenceClassification(config))
    Path("sentences.txt").write_text("\n".join(sentences))
    names = run(recipe)
    found = asp.compare(asp.hf.load_model("classifier"), names["dense"], names["unseen"])
    assert 0 < found.divergence < 0.1 and found.top1_agreement > 0.9


@REAL_OR_TINY
def test_the_language_recipe(run, is_real):
    recipe = examples_of(RECIPES)[1]
    if not is_real:
        config = hf.LlamaConfig(**TINY, intermediate_size=64)
        stand_in_for(recipe, hf.LlamaForCausalLM(config))
    names = run(recipe, is_pruned=False)
    assert names["model"].model.layers[0].mlp.up_proj.weight_format == "dense int4"
    with torch.no_grad():
        expected = names["model"](names["prompt"]).logits
    assert (
        asp.load_exported("chat.pt2")(names["prompt"]).logits - expected
    ).norm() < 0.1 * expected.norm()


def test_the_training_recipe(run):
    assert run(examples_of(RECIPES)[2])["accuracy"] > 0.85


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors_of(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_to_sections_name_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())
        if anchor not in anchors_of(page.parent / file if file else page)
    ]
    assert broken == []
