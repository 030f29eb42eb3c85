"""SparseML's ways of saving a model work, and the model's other files are saved with it."""

import json
import types

import pytest
import torch
from support import pruned
from tiny_models import tiny
from transformers import AutoModelForCausalLM

from asp.hf import SparseAutoModel


@pytest.fixture
def loaded(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "tokenizer.json").write_text("{}")
    return SparseAutoModel.from_pretrained(tmp_path / "source")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({}, "dense_sparsity"),
        ({"skip_compression_stats": True}, None),
        ({"save_compressed": True, "skip_compression_stats": True}, "asp-bitmask"),
        ({"sparsity_config": types.SimpleNamespace(format="sparse_bitmask")}, "asp-bitmask"),
        ({"sparsity_config": {"format": "dense_sparsity"}}, "dense_sparsity"),
    ],
)
def test_sparsemls_ways_to_save(loaded, tmp_path, options, format):
    pruned(loaded).save_pretrained(tmp_path / "out", **options)
    again = SparseAutoModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert (again.sparsity_config or {}).get("format") == format
    assert "sparsity_config" not in loaded.config.to_dict()
    if format == "dense_sparsity":
        assert config_in(tmp_path / "out")["sparsity_config"]["sparsity_structure"] == "2:4"
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(plain.state_dict(), loaded.state_dict(), rtol=0, atol=0)


def test_a_dense_model_is_not_marked_as_compressed(loaded, tmp_path):
    loaded.save_compressed(save_directory=tmp_path / "out")
    assert "sparsity_config" not in json.dumps(config_in(tmp_path / "out"))
    assert loaded.sparsity_config is None
    assert SparseAutoModel.from_pretrained(tmp_path / "out").sparsity_config is None


def test_the_tokenizer_comes_along_unless_one_is_there(loaded, tmp_path):
    pruned(loaded).save_compressed(tmp_path / "out", skip_compression_stats=False)
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"
    (tmp_path / "out" / "tokenizer.json").write_text("mine")
    loaded.save_compressed(tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "mine"


def test_a_processor_that_is_there_stays_too(loaded, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("source", "out"):
        (tmp_path / name / "preprocessor_config.json").write_text(name)
    loaded.save_compressed(tmp_path / "out")
    assert (tmp_path / "out" / "preprocessor_config.json").read_text() == "out"
    assert (tmp_path / "out" / "tokenizer.json").exists()
