"""Exclusions survive each way in which a transformers model is saved and loaded."""

import json
from pathlib import Path

import pytest
import transformers
from support import pruned, rows
from tiny_models import tiny

import asp
from asp.hf import SparseAutoModelForCausalLM

GOLDEN = Path(__file__).parent / "golden" / "exclusions_v1.json"
EXPECTED = [f"model.layers.{index}.mlp.down_proj.weight" for index in range(2)]


def build():
    model = tiny("llama")
    asp.set_excluded_layers(model, ["*.down_proj"])
    return pruned(model)


def excluded(model):
    return [name for name, row in rows(model).items() if "excluded" in (row["skipped"] or "")]


@pytest.mark.parametrize("save", [asp.save_compressed, lambda m, path: m.save_pretrained(path)])
@pytest.mark.parametrize(
    "load",
    [
        SparseAutoModelForCausalLM.from_pretrained,
        transformers.AutoModelForCausalLM.from_pretrained,
        lambda folder: asp.load_compressed(tiny("llama", seed=1), folder),
    ],
)
def test_they_survive_two_saves_and_can_be_reset(save, load, tmp_path):
    model = build()
    for name in ("first", "second"):
        save(model, tmp_path / name)
        assert "asp_exclusions" not in vars(build().config)
        model = load(tmp_path / name)
    assert excluded(model) == EXPECTED
    asp.reset_excluded_layers(model)
    save(model, tmp_path / "third")
    assert excluded(load(tmp_path / "third")) == []


def test_they_survive_an_undone_change_and_another_head(tmp_path):
    build().save_pretrained(tmp_path)
    encoder = transformers.AutoModel.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="matches nothing"):
        asp.prune_model(encoder, layers="absent")
    asp.quantize(encoder)
    floats = [name for name, row in rows(encoder).items() if row["dtype"] != "int8"]
    assert floats == [name.removeprefix("model.") for name in EXPECTED]


def test_config_version_1_still_loads():
    model = tiny("llama")
    model.config.update(json.loads(GOLDEN.read_text()))
    assert excluded(pruned(model)) == EXPECTED
