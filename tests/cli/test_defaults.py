"""What `prune` and `quantize` do when they are given no data."""

import contextlib
import io
import re

import pytest
import transformers as hf
from support import assert_same_state, snapshot
from tiny_models import tiny

import asp
from asp.cli.main import main
from asp.hf import generate_calibration, load_model

FEW = ["--samples", 16, "--sequence-length", 32]
pytestmark = pytest.mark.filterwarnings("ignore:.*calibration")  # These are few samples.


def divergence_in(output):
    return float(re.search(r"^divergence.* ([\d.e-]+)$", output, re.MULTILINE)[1])


def test_a_causal_model_calibrates_on_its_own_text(run, llama, tmp_path):
    run("prune", llama, "--out", tmp_path / "out", "--pattern", "2:4", *FEW)
    expected, tokenizer = load_model(llama), hf.AutoTokenizer.from_pretrained(llama)
    batches = generate_calibration(expected, tokenizer, samples=16, length=32)
    asp.prune_model(expected, calibration=batches)
    assert_same_state(load_model(tmp_path / "out"), snapshot(expected))


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("bert", "a file of texts"), ("vit", "a folder of images"), ("llama", "needs a tokenizer")],
)
def test_any_other_model_is_refused_with_the_remedies(run, tmp_path, name, remedy):
    tiny(name).save_pretrained(tmp_path)
    error = run("prune", tmp_path, "--out", tmp_path / "out", fails=True)
    assert remedy in error and "--method magnitude" in error
    assert not (tmp_path / "out").exists()


def test_quantize_saves_dense_int8_and_prints_its_true_cost(run, llama, texts, tmp_path):
    given = ["--eval", texts, *FEW]
    out = run("quantize", llama, "--out", tmp_path / "out", "--exclude", "lm_head", *given)
    assert divergence_in(out) == divergence_in(run("compare", tmp_path / "out", llama, *given)) > 0
    layers = asp.summary(load_model(tmp_path / "out")).to_dict()["layers"]
    assert [layer["name"] for layer in layers if layer["dtype"] != "int8"] == ["lm_head.weight"]
    assert {layer["pattern"] for layer in layers} == {"dense"}


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_without_data_the_cost_of_quantizing_is_labelled_as_from_random_inputs(run, tmp_path, name):
    tiny(name).save_pretrained(tmp_path)
    out = run("quantize", tmp_path, "--out", tmp_path / "out")
    assert "on random inputs" in out and 0 < divergence_in(out) < 0.01


def test_export_calibrates_and_prints_the_cost_as_quantize_does(
    run, llama, texts, tmp_path, monkeypatch
):
    exported = []
    monkeypatch.setattr("asp.cli.export.export_model", lambda opened, _: exported.append(opened))
    data = ["--calibration", texts, *FEW]
    saved = run("quantize", llama, "--out", tmp_path / "out", *data)
    printed = run("export", llama, "--out", tmp_path / "m.pt2", "--quantize", "int8", *data)
    assert "held out" in printed and divergence_in(printed) == divergence_in(saved)
    assert_same_state(exported[0].model, snapshot(load_model(tmp_path / "out")))
    assert "--quantize" in run("export", llama, "--out", tmp_path / "m.pt2", *data, fails=True)


def test_a_character_that_the_console_lacks_is_escaped(llama, texts):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with contextlib.redirect_stdout(console):
        assert main(list(map(str, ["compare", llama, llama, "--eval", texts, *FEW]))) == 0
    assert rb"\u5f88\u597d" in console.buffer.getvalue()
