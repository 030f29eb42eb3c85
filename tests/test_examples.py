"""Runs the examples as a user would. Tests marked `models` download pretrained models."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import rows, torchrun

import asp
from asp.hf import SparseAutoModel

ROOT = Path(__file__).parent.parent
TEXT = ROOT / "docs" / "inference.md"
needs_fashion_mnist = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(),
    reason="needs Debian's dataset-fashion-mnist",
)


def run(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_training_under_fsdp_resumes_and_saves_a_sparse_model(tmp_path):
    for steps in (4, 12):
        output = torchrun(ROOT / "examples/train_fsdp.py", TEXT, "--steps", steps, cwd=tmp_path)
    ((step, loss),) = re.findall(r"step (\d+): loss (\S+)", output)
    assert step == "11" and float(loss) < 4.5  # An untrained model has ln(256) = 5.5.
    layers = rows(SparseAutoModel.from_pretrained(tmp_path / "run/model")).values()
    assert [layer["pattern"] for layer in layers if layer["masked"]] == ["2:4"] * 14


@pytest.mark.models
def test_a_language_model_is_pruned_and_served(tmp_path):
    example = ROOT / "examples/serve_language_model.py"
    output = run(example, TEXT, "--windows", 8, cwd=tmp_path, input="The history of\n")
    assert output.startswith("The history of") and len(output.split()) > 10
    model = SparseAutoModel.from_pretrained(tmp_path / "sparse-model")
    assert len(asp.get_masks(model)) == 24


@pytest.mark.models
@needs_fashion_mnist
def test_a_resnet_is_fine_tuned_sparse():
    lines = run(ROOT / "examples/finetune_resnet.py").splitlines()
    (dense,), (sparse, size) = percentages(lines[0]), percentages(lines[-1])
    assert sparse > dense - 2 and sparse > 80 and size < 55


@pytest.mark.models
def test_the_command_prunes_as_the_function_does(tmp_path):
    name, ids = "HuggingFaceTB/SmolLM2-135M", torch.arange(100, 116)[None]
    run("-m", "asp", "prune", name, "--out", tmp_path, "--method", "magnitude")
    model, loaded = map(SparseAutoModel.from_pretrained, (name, tmp_path))
    asp.prune_model(model)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
