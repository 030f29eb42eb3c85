"""The budgets of `asp prune`, which are checked on the model that it saves."""

import re

import pytest
import torch
import transformers as hf
from tiny_models import byte_tokenizer

import asp
from asp.hf import load_model
from asp.pruning.budget import BudgetCheck

FEW = ["--samples", 16, "--sequence-length", 32]
pytestmark = pytest.mark.filterwarnings("ignore:.*calibration")  # These are few samples.


def patterns_in(folder):
    layers = asp.summary(load_model(folder)).to_dict()["layers"]
    return [layer["pattern"] for layer in layers if "head" not in layer["name"]]


def agreements_in(output):
    """Return the agreements of the attempts that fit the budget, and that of the final report."""
    attempts = re.findall(r"an agreement of ([\d.]+)%.* It fits", output)
    final = re.search(r"^Accuracy cost.*\nAgreement: ([\d.]+)%", output, re.MULTILINE)[1]
    return list(map(float, attempts)), float(final)


@pytest.fixture
def embedder(tmp_path):
    """A sentence embedder with one layer that pruning ruins."""
    import sentence_transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = hf.BertModel(hf.BertConfig(vocab_size=260, num_hidden_layers=2, **sizes))
    for layer in model.encoder.layer[1].intermediate, model.encoder.layer[1].output:
        layer.dense.weight.data.sign_()
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.bos_token, None
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "encoder")
    whole = sentence_transformers.SentenceTransformer(str(tmp_path / "encoder"), device="cpu")
    whole.save(str(tmp_path / "embedder"), create_model_card=False)
    return tmp_path / "embedder"


def test_the_default_backs_off_and_a_named_pattern_is_obeyed(run, embedder, texts, tmp_path):
    flags = ["--out", tmp_path / "out", "--calibration", texts, *FEW]
    printed = run("prune", embedder, *flags)
    assert "min_agreement=0.85, the default budget for this embedder" in printed
    assert agreements_in(printed)[1] >= 85 and {"2:4"} < set(patterns_in(tmp_path / "out"))
    printed = run("prune", embedder, *flags, "--pattern", "2:4")
    assert "budget" not in printed and set(patterns_in(tmp_path / "out")) == {"2:4"}


@pytest.mark.parametrize("later", [[], ["--quantize", "int8"], ["--distill-steps", 8]])
def test_the_saved_model_is_the_one_that_was_checked(run, llama, texts, tmp_path, later):
    flags = ["--out", tmp_path / "out", "--calibration", texts, *FEW, *later]
    printed = run("prune", llama, *flags, "--pattern", "4:16", "--min-agreement", 0.7)
    attempts, final = agreements_in(printed)
    assert final >= 70 and final == attempts[-1]
    assert len(set(patterns_in(tmp_path / "out"))) > 1
    assert ("Distilled for 8 steps" in printed) == ("--distill-steps" in later)


def test_a_budget_counts_the_error_of_quantizing(run, llama, texts, tmp_path):
    def divergence(*arguments):
        return float(re.search(r"^divergence.* ([\d.e-]+)$", run(*arguments), re.MULTILINE)[1])

    data = ["--calibration", texts, *FEW]
    alone = divergence("quantize", llama, "--out", tmp_path / "dense", *data)
    flags = ["--out", tmp_path / "out", *data, "--quantize", "int8", "--max-divergence"]
    assert "quantizing alone" in run("prune", llama, *flags, alone / 2, fails=True)
    assert alone < divergence("prune", llama, *flags, 0.02) <= 0.02


def test_if_nothing_can_be_pruned_it_points_to_quantize(run, llama, texts, tmp_path):
    flags = ["--out", tmp_path / "out", "--calibration", texts, *FEW, "--max-divergence", 1e-9]
    assert "`asp quantize`" in run("prune", llama, *flags, fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--min-agreement", 95], "a number from 0 to 1"),
        (["--min-agreement", "nan"], "a number from 0 to 1"),
        (["--min-agreement", 0.9, "--max-divergence", 0.1], "not allowed with"),
        (["--min-agreement", 0.9, "--method", "magnitude"], "needs a calibrated method"),
        (["--min-agreement", 0.999], "too few tokens"),
    ],
)
def test_a_bad_budget_fails_before_any_pruning(run, llama, texts, monkeypatch, flags, cause):
    monkeypatch.setattr("asp.pruning.pattern_search.solve", None)
    flags = ["--out", llama / "out", "--calibration", texts, *FEW, *flags]
    assert cause in run("prune", llama, *flags, fails=True)


def test_compare_leads_with_the_agreement(run, llama, texts, tmp_path):
    run("quantize", llama, "--out", tmp_path / "out")
    printed = run("compare", tmp_path / "out", llama, "--eval", texts, *FEW)
    assert re.search(r"\nAgreement: 9\d\.\d% of the tokens .*standard error", printed)


def test_generated_samples_are_held_out_even_with_eval_data(run, llama, texts, monkeypatch):
    checked, trained = [], []
    monkeypatch.setattr(asp, "distill", lambda _, __, data, **___: trained.extend(data) or [])
    start = BudgetCheck.__init__

    def note(check, dense, held_out, budget):
        checked.extend(batch.kwargs["input_ids"].tolist() for batch in held_out)
        start(check, dense, held_out, budget)

    monkeypatch.setattr(BudgetCheck, "__init__", note)
    flags = ["--eval", texts, "--distill", "--max-divergence", 9, *FEW]
    assert f"measured on {str(texts)!r}" in run("prune", llama, "--out", llama / "out", *flags)
    assert checked and trained and not any(x["input_ids"].tolist() in checked for x in trained)
