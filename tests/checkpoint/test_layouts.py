"""Other writers' layouts, written here from their description."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from asp.checkpoint.reader import Checkpoint
from asp.folders.convert import decompress

WEIGHT = torch.tensor([[0.0, 1, 0, 2, 0, 0, 0, 0, 3, 0, 0, 4], [0] * 12])
BIAS = torch.tensor([0.0, 5])
STATED = {"sparsity_config": {"format": "sparse-bitmask"}}


def parts(stem, dense):
    bits = np.packbits((dense != 0).numpy(), axis=-1, bitorder="little")
    return {
        f"{stem}.compressed": dense[dense != 0],
        f"{stem}.bitmask": torch.from_numpy(bits),
        f"{stem}.shape": torch.tensor(dense.shape),
        f"{stem}.row_offsets": torch.tensor([0, 4] if dense.dim() == 2 else 0),
    }


EVERY_TENSOR = {**parts("q.weight", WEIGHT), **parts("q.bias", BIAS)}
TWO_FOUR = {
    "q.compressed": torch.tensor([[1.0, 2, 0, 0, 3, 4], [0] * 6]),
    "q.bitmask": torch.tensor([[0b00111010, 0b1001], [0b00110011, 0b0011]], dtype=torch.uint8),
    "q.shape": torch.tensor([[2], [12]]),
}


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (EVERY_TENSOR, STATED),
        (EVERY_TENSOR, {"compression_config": STATED}),
        (EVERY_TENSOR, {"quantization_config": {"quant_method": "compressed-tensors", **STATED}}),
        ({**parts("q", WEIGHT), "q.bias": BIAS}, {"quantization_config": STATED}),
        ({**TWO_FOUR, "q.bias": BIAS}, {"quantization_config": STATED}),
    ],
)
def test_each_layout_decompresses(tmp_path, tensors, config):
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "x", **config}))
    decompress(tmp_path, tmp_path, 10**6)
    read = {name: each.values.read() for name, each in Checkpoint(tmp_path).tensors.items()}
    torch.testing.assert_close(read, {"q.weight": WEIGHT, "q.bias": BIAS})
    assert json.loads((tmp_path / "config.json").read_text()) == {"model_type": "x"}


def test_quantization_outlives_decompression(tmp_path):
    save_file(TWO_FOUR, tmp_path / "model.safetensors")
    quantization = {"config_groups": {"group_0": {}}}
    config = {"quantization_config": {**quantization, **STATED}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    decompress(tmp_path, tmp_path, 10**6)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == quantization


def test_a_missing_part_is_named(tmp_path):
    save_file(
        {k: v for k, v in TWO_FOUR.items() if k != "q.bitmask"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"'q.bitmask' is missing"):
        Checkpoint(tmp_path)
