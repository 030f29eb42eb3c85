"""Calls as other libraries' docs show them either work, or name their replacement."""

import inspect
import json
import pickle
import types

import numpy as np
import pytest
import torch
from support import mlp, pruned
from tiny_models import tiny
from torch import nn
from transformers import AutoModelForCausalLM

import asp
from asp.hf import SparseAutoModel


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int32, ">f4"])
def test_paddle_passes_arrays_and_single_rows(dtype):
    row = np.array([8, 1, 0, -7, 0, 0, 2, 3], dtype)[::-1]
    mask = asp.create_mask(row)
    assert isinstance(mask, np.ndarray) and mask.tolist() == [1, 1, 0, 0, 1, 0, 0, 1]
    assert asp.calculate_density(row) == 5 / 8
    assert asp.check_sparsity(row * mask) and not asp.check_sparsity(row)
    assert asp.create_mask(torch.tensor(row.tolist())).tolist() == mask.tolist()


@pytest.mark.parametrize(
    "convert", [torch.Tensor.float, torch.Tensor.byte, lambda t: t.int().numpy()]
)
def test_a_custom_mask_is_zeros_and_ones_of_any_dtype(convert):
    class Custom(nn.Linear):
        pass

    first_two = torch.tensor([True, True, False, False]).repeat(16, 4)
    asp.add_supported_layer(Custom, mask_fn=lambda scores, *, n, m: convert(first_two))
    assert torch.equal(pruned(Custom(16, 16)).weight != 0, first_two)
    asp.add_supported_layer(Custom, mask_fn=lambda scores, *, n, m: first_two * 0.5)
    with pytest.raises(ValueError, match="zeros and ones"):
        asp.prune_model(Custom(16, 16))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: asp.prune_model(mlp(), mask_algo="mask_1d"), "prune_model takes no.*Pass algo="),
        (lambda: asp.create_mask(np.ones(4), func_name="mask_1d"), "Pass algo="),
        (lambda: asp.check_sparsity(np.ones(4), func_name="check_1d"), "Pass algo="),
        (lambda: asp.add_supported_layer(nn.Linear, pruning_func=print), "Pass mask_fn="),
        (lambda: asp.RigL(sparsity=0.9, update={"freq": 10}), r"RigL takes no.*prune_model\("),
        (lambda: asp.SET(sparsity=0.9), r"SET takes no.*prune_model\("),
    ],
)
def test_foreign_arguments_name_their_replacement(call, remedy):
    with pytest.raises(TypeError, match=remedy):
        call()


def test_the_remedy_leaves_the_policy_as_it_is():
    policy = asp.RigL(update={"freq": 10})
    assert pickle.loads(pickle.dumps(policy)) == policy
    assert "drop_fraction" in inspect.signature(asp.RigL).parameters


def test_pruning_again_points_to_srste():
    model = pruned(mlp())
    with pytest.warns(UserWarning, match="moved no mask.*SRSTE") as caught:
        asp.prune_model(model)
    assert caught[0].filename == __file__
    assert asp.prune_model(model, 1, 4).to_dict()["layers"][0]["pattern"] == "1:4"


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
        ({"save_compressed": True, "disable_sparse_compression": True}, "dense_sparsity"),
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
