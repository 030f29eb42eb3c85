"""Pickles written by released versions. Each holds a `value`, and the results that it gave then."""

import io
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import assert_on_masks, assert_same_state, rows, runs_sparse

import asp
import asp.hf

GOLDEN = Path(__file__).parent / "golden"
NAMES = ["pruned", "packed", "swapped", "training", "attachments"]


def golden(name):
    return torch.load(GOLDEN / f"{name}_v1.pt", weights_only=False)


def asp_paths(file):
    """Return the names in asp that a pickle refers to."""
    with zipfile.ZipFile(file) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    found = (argument for op, argument, _ in pickletools.genops(data) if op.name == "GLOBAL")
    return {path for path in found if path.startswith("asp.")}


@pytest.mark.parametrize("name", ["pruned", "swapped"])
def test_a_model_keeps_its_outputs(name):
    saved = golden(name)
    model = saved["value"]
    torch.testing.assert_close(model(saved["input"]), saved["output"], atol=1e-4, rtol=1e-4)


def test_a_pruned_model_keeps_its_masks_and_exclusions():
    saved = golden("pruned")
    model = saved["value"]
    torch.testing.assert_close(asp.get_masks(model), saved["masks"])
    assert "excluded" in rows(model)["6.weight"]["skipped"]
    optimizer = asp.decorate(torch.optim.SGD(model.parameters(), lr=0.01))
    model(saved["input"]).square().mean().backward()
    optimizer.step()
    assert_on_masks(model, {"0.weight": saved["masks"]["0.weight"]})


def test_a_packed_model_runs_and_unpacks_to_its_weights():
    saved = golden("packed")
    model = saved["value"]
    torch.testing.assert_close(model(saved["input"]), saved["output"], atol=1e-4, rtol=1e-4)
    assert runs_sparse(model) == ["0.weight", "2.weight", "3.linear2.weight", "5.weight"]
    assert_same_state(asp.unpack(model), saved["state"])
    torch.testing.assert_close(asp.get_masks(model), saved["masks"])


@pytest.mark.skipif(torch.__version__[:4] != "2.14", reason="it names Dynamo's internals in 2.14")
def test_a_compiled_model_still_runs_sparse():
    saved = golden("compiled")
    torch.testing.assert_close(saved["value"](saved["input"]), saved["output"])
    assert runs_sparse(saved["value"]) == ["0.weight"]


def test_optimizers_carry_on_with_their_policies():
    saved = golden("training")
    for model, optimizer, expected in saved["value"]:
        for _ in range(3):
            optimizer.zero_grad()
            model(saved["input"]).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(next(model.parameters()), expected)


@pytest.mark.parametrize("name", NAMES)
def test_new_pickles_name_the_paths_that_the_first_release_did(name):
    file = io.BytesIO()
    torch.save(golden(name), file)
    assert asp_paths(file) == asp_paths(GOLDEN / f"{name}_v1.pt") != set()


@pytest.mark.parametrize("first", ["import sys", "import sys, asp"])
def test_a_process_that_has_imported_nothing_else_opens_them(first):
    code = f"{first}, torch; [torch.load(f, weights_only=False) for f in sys.argv[1:]]"
    files = [GOLDEN / f"{name}_v1.pt" for name in reversed(NAMES)]
    subprocess.run([sys.executable, "-c", code, *files], check=True)


def test_the_output_of_an_export_opens_under_its_released_path():
    # What `pickle.dumps(output, 2)` gave for the output of `asp.load_exported(...)(...)`.
    saved = b"\x80\x02casp.serving.structure\nRecord\n)\x81X\x06\x00\x00\x00logitsK\x07s."
    assert pickle.loads(saved).logits == 7
