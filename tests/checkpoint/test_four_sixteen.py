"""4:16 int8 weights stay readable. They are the first with packed layout version 3."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import pruned, rows
from torch import nn

import asp

GOLDEN = Path(__file__).parent / "golden" / "four_sixteen"


def build():
    """The golden files hold this model, so it must not change."""
    return nn.ModuleDict({"linear": nn.Linear(48, 20), "convolution": nn.Conv2d(16, 18, 2)})


def from_state_dict(n, m):
    model = asp.quantize(pruned(build(), n, m))
    model.load_state_dict(load_file(GOLDEN / "state_dict.safetensors"))
    return model


@torch.no_grad()
@pytest.mark.parametrize(
    "load",
    [
        lambda: asp.load_compressed(build(), GOLDEN / "checkpoint"),
        lambda: torch.load(GOLDEN / "model.pickle", weights_only=False),
        lambda: from_state_dict(4, 16),
        lambda: from_state_dict(8, 16),
    ],
)
def test_the_golden_files_open(load, instruction_set):
    model, expected = load(), load_file(GOLDEN / "expected.safetensors")
    assert all(row["kernel"].startswith("sparse 4:16 int8") for row in rows(model).values())
    y = model.linear(torch.eye(48)) - expected["linear.bias"]
    torch.testing.assert_close(y, expected["linear.weight"].T, rtol=1e-5, atol=1e-6)
    masks = asp.get_masks(asp.unpack(model))
    found = dict(model.named_parameters()) | {f"{name}.mask": mask for name, mask in masks.items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_layer_that_is_now_four_sixteen_loads_the_two_four_format():
    """Earlier releases stored a 1:4 weight in the 2:4 format."""
    stored = load_file(GOLDEN.parent / "int8" / "state_dict.safetensors")
    stored = {key[9:]: value for key, value in stored.items() if key.startswith("two_four.")}
    layer = asp.quantize(pruned(nn.Linear(48, 20), 1, 4))
    layer.load_state_dict(stored)
    expected = load_file(GOLDEN.parent / "int8" / "expected.safetensors")["two_four.weight"]
    assert torch.equal(asp.unpack(layer).weight, expected)
