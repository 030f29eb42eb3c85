"""The golden files of stacked experts: the first stack is in int8, and the second is packed."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import pruned, rows
from torch import nn
from transformers.models.jetmoe.modeling_jetmoe import JetMoeParallelExperts

import asp

GOLDEN = Path(__file__).parent / "golden" / "stacks"


def build():
    """The golden files hold this model, so it must not change."""
    model = nn.ModuleList(JetMoeParallelExperts(2, 32, 36) for _ in range(2))
    for each in model.parameters():
        nn.init.normal_(each)
    return model


def shrunk():
    return asp.pack(asp.quantize(pruned(build()), layers="0"))


def from_state_dict():
    (model := shrunk()).load_state_dict(load_file(GOLDEN / "state_dict.safetensors"))
    return model


@torch.no_grad()
@pytest.mark.parametrize(
    "load",
    [
        lambda: asp.load_compressed(build(), GOLDEN / "checkpoint", packed=True),
        lambda: asp.load_compressed(build(), GOLDEN / "checkpoint_v5", packed=True),
        lambda: torch.load(GOLDEN / "model.pickle", weights_only=False),
        from_state_dict,
    ],
)
def test_the_golden_files_open(load):
    model, expected = load(), load_file(GOLDEN / "expected.safetensors")
    assert [row["dtype"] for row in rows(model).values()] == ["int8", "float32"]
    for stack, weight in zip(model, expected.values(), strict=True):
        y = stack(torch.eye(32).repeat(2, 1), [32, 32])
        torch.testing.assert_close(y, weight.mT.flatten(0, 1))
    torch.testing.assert_close(dict(asp.unpack(model).state_dict()), expected, atol=0, rtol=0)
