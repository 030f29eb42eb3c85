"""The commands with int4."""

import re

import pytest
from support import rows
from tiny_models import byte_tokenizer, tiny

from asp.hf import load_model

FEW = ["--samples", 16, "--sequence-length", 32]


def kernels_in(folder):
    found = rows(load_model(folder))
    return {row["kernel"].partition(" (")[0] for name, row in found.items() if "proj" in name}


@pytest.mark.parametrize(
    ("command", "kernel"),
    [
        (["quantize", "--weights"], "dense int4"),
        (["prune", "--method", "magnitude", "--quantize"], "sparse 2:4 int4"),
    ],
)
def test_a_language_model_needs_no_data(run, llama, tmp_path, command, kernel):
    printed = run(*command, "INT4", llama, "--out", out := tmp_path / "out", *FEW)
    assert "samples that the model generated" in printed and "Quantized 15 of 15" in printed
    assert kernels_in(out) == {kernel} and " int4 " in run("inspect", out)
    run("decompress", out, tmp_path / "plain")
    assert re.search(r"Agreement: (9\d|100)", run("compare", tmp_path / "plain", out, *FEW))


def test_a_budget_keeps_layers_in_int8(run, llama, texts, tmp_path):
    flags = ["--weights", "int4", "--calibration", texts, *FEW, "--max-divergence", 0.0015]
    printed = run("quantize", llama, "--out", tmp_path / "out", *flags)
    assert "int8, because it is too fragile for max_divergence=0.0015" in printed
    assert kernels_in(tmp_path / "out") == {"dense int4", "dense int8"}
    assert float(re.search(r"^divergence.* ([\d.e-]+)$", printed, re.MULTILINE)[1]) < 0.002


@pytest.mark.parametrize(
    "command", [["quantize", "--weights"], ["prune", "--quantize"], ["export", "--quantize"]]
)
def test_bad_input_is_refused_with_the_remedy(run, llama, tmp_path, command):
    run("quantize", llama, "--out", tmp_path / "int8", *FEW)
    for part in tiny("bert"), byte_tokenizer():
        part.save_pretrained(tmp_path / "bert")
    for source, cause in ("int8", "a second time. Start from"), ("bert", "with --calibration"):
        assert cause in run(
            *command, "int4", tmp_path / source, "--out", tmp_path / "out", fails=True
        )
        assert not (tmp_path / "out").exists()
