"""int4 weights stay readable."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import rows
from torch import nn

import asp

GOLDEN = Path(__file__).parent / "golden" / "int4"


def build():
    """The golden files hold this model, so it must not change."""
    linears = {name: nn.Linear(48, 20) for name in ("dense", "two_four", "eight_sixteen")}
    return nn.ModuleDict({**linears, "convolution": nn.Conv2d(12, 18, 2)})


def from_state_dict():
    model = asp.quantize(build())
    model.load_state_dict(load_file(GOLDEN / "state_dict.safetensors"))
    return model


@torch.no_grad()
@pytest.mark.parametrize(
    "load",
    [
        lambda: asp.load_compressed(build(), GOLDEN / "checkpoint"),
        lambda: torch.load(GOLDEN / "model.pickle", weights_only=False),
        from_state_dict,
    ],
)
def test_the_golden_files_open(load, instruction_set):
    model, expected = load(), load_file(GOLDEN / "expected.safetensors")
    kernels = [row["kernel"].partition(" (")[0] for row in rows(model).values()]
    assert kernels == ["dense int4", "sparse 2:4 int4"] * 2
    for name in ("dense", "two_four", "eight_sixteen"):
        y = model[name](torch.eye(48)) - expected[f"{name}.bias"]
        torch.testing.assert_close(y, expected[f"{name}.weight"].T, rtol=1e-5, atol=1e-6)
    masks = asp.get_masks(asp.unpack(model))
    found = dict(model.named_parameters()) | {f"{name}.mask": mask for name, mask in masks.items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
