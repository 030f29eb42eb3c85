"""A checkpoint names the format of each quantized weight, and is never read as another one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same_state, pruned, snapshot
from torch import nn

import asp
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.writer import writing
from asp.folders import convert
from asp.formats import table
from asp.formats.int8 import Int8
from asp.inference.packing import Packing
from asp.masks.pattern import NM

GOLDEN = Path(__file__).parent / "golden" / "int8"


def build():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


def metadata_of(file):
    with safe_open(file, "pt") as handle:
        return handle.metadata()


def test_only_a_shard_with_quantized_weights_has_version_5(tmp_path):
    asp.save_compressed(asp.quantize(pruned(build()), layers="0"), tmp_path, max_shard_size=4000)
    first, *others = map(metadata_of, sorted(tmp_path.glob("*.safetensors")))
    assert (first["asp_version"], {other["asp_version"] for other in others}) == ("5", {"3"})
    assert json.loads(first["asp_notes"])["quantized"] == {
        "0.weight": {"format": "2:4 int8", "version": 1, "input_dim": 1, "experts": 0}
    }
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.is_quantized
    assert [checkpoint.tensors[f"{layer}.weight"].number_format for layer in "01"] == ["int8", None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "3:4 int3"}, "'3:4 int3' is unknown.*Upgrade asp"),
        ({"format": None}, "'None' is unknown"),
        ({"version": 2}, "'2:4 int8' has version 2.*Upgrade asp"),
        ({"format": "dense int8"}, "'0.weight' is damaged"),
        ({"format": "2:4"}, "'0.weight' is damaged"),
    ],
)
def test_an_unknown_or_wrong_format_is_refused(tmp_path, change, message):
    asp.save_compressed(asp.quantize(pruned(build())), tmp_path)
    metadata = metadata_of(file := tmp_path / "model.safetensors")
    notes = json.loads(metadata["asp_notes"])
    notes["quantized"]["0.weight"].update(change)
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors, file, metadata | {"asp_notes": json.dumps(notes)})
    before = snapshot(model := build())
    with pytest.raises(ValueError, match=message):
        asp.load_compressed(model, tmp_path)
    assert_same_state(model, before)


def test_a_new_format_needs_only_its_row(tmp_path, monkeypatch):
    # It has the tensor names of 8:16, and borrows that format's ops, which are never called.
    format = Int8("eight_sixteen_int8", NM(12, 16))
    for formats in (table.FORMATS, table.WITH_KERNELS, table.QUANTIZED):
        monkeypatch.setitem(formats, format.name, format)
    dense = pruned(nn.Linear(64, 32), 12, 16).weight.detach()
    packed = format.pack(dense)
    with writing(tmp_path / "first", {}, 10**6) as writer:
        writer.add_quantized("weight", Packing((32, 64), (32, 64), 1, NM(12, 16), None), packed)
    convert.compress(tmp_path / "first", tmp_path / "second", 10**6)

    stored = Checkpoint(tmp_path / "second").tensors["weight"]
    assert stored.format == "12:16 int8"
    assert torch.equal(stored.read(), format.unpack(packed))
    assert torch.equal(stored.kept(), dense != 0)


def test_an_older_checkpoint_gets_its_format_names_from_its_tensors():
    old, new = (Checkpoint(GOLDEN / name).notes for name in ("checkpoint", "checkpoint_v5"))
    assert old == new
    assert {note.format for note in old.quantized.values()} == {
        "2:4 int8",
        "8:16 int8",
        "dense int8",
    }


@pytest.mark.parametrize("suffix", ["_asp_codes", "_asp_shifts", "_asp_indices_2bit"])
def test_an_older_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, suffix):
    file = Path(shutil.copy(GOLDEN / "checkpoint" / "model.safetensors", tmp_path))
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    del tensors["two_four.weight" + suffix]
    save_file(tensors, file, metadata_of(file))
    with pytest.raises(ValueError, match=r"damaged.*two_four\.weight|two_four\.weight' is damaged"):
        Checkpoint(tmp_path)
