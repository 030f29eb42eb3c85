"""Models that accelerate has offloaded."""

import copy

import accelerate
import pytest
import torch
import transformers as hf
from support import assert_same_state, snapshot
from tiny_models import inputs_for, logits, tiny

import asp
from asp.hf import SparseAutoModel

DATA = [inputs_for(tiny("llama"), seed) for seed in range(8)]


@pytest.fixture(params=["some blocks", "everything", "to the CPU", "whole blocks at once"])
def model(request, tmp_path):
    folder = tmp_path / "offload"
    if request.param == "to the CPU":
        return accelerate.cpu_offload(tiny("llama"), "cpu")
    if request.param != "some blocks":
        together = None if request.param == "everything" else ["LlamaDecoderLayer"]
        return accelerate.disk_offload(tiny("llama"), folder, "cpu", True, together)
    tiny("llama").save_pretrained(tmp_path / "dense")
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.rotary_emb"], "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "disk"}
    return hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", device_map=places, offload_folder=folder
    )


def offloaded_names(model):
    return [name for name, each in model.named_parameters(remove_duplicate=False) if each.is_meta]


@pytest.mark.parametrize("options", [{}, {"calibration": DATA}])
def test_it_is_pruned_and_saved_as_a_loaded_model_is(model, options, tmp_path):
    logits(model)  # which gives it new placeholders
    expected, names = tiny("llama"), offloaded_names(model)
    asp.prune_model(expected, **options)
    asp.prune_model(model, **options)
    assert names and all(model.get_parameter(each).untyped_storage().filename for each in names)
    torch.testing.assert_close(asp.get_masks(model), asp.get_masks(expected))
    torch.testing.assert_close(logits(model), logits(expected))
    asp.save_compressed(model, tmp_path / "sparse")
    assert_same_state(SparseAutoModel.from_pretrained(tmp_path / "sparse"), snapshot(model))
    torch.testing.assert_close(logits(asp.pack(model)), logits(expected))


def test_a_failure_leaves_it_offloaded(model):
    names = offloaded_names(model)
    with pytest.raises(ValueError, match="no pruning fits"):
        asp.prune_model(model, calibration=DATA * 2, max_divergence=0)
    assert offloaded_names(model) == names
    assert torch.equal(logits(model), logits(tiny("llama")))


def test_it_is_probed_compared_and_learnt_from(model):
    names, dense = offloaded_names(model), tiny("llama")
    assert asp.sensitivity(model, DATA) == pytest.approx(asp.sensitivity(dense, DATA))
    asp.prune_model(student := copy.deepcopy(dense))
    assert asp.compare(model, student, DATA) == asp.compare(dense, student, DATA)
    twin = copy.deepcopy(student)
    assert asp.distill(student, model, DATA, steps=3) == asp.distill(twin, dense, DATA, steps=3)
    assert offloaded_names(model) == names


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_it_is_quantized_as_a_loaded_model_is(model, weights):
    expected = asp.quantize(tiny("llama"), weights, calibration=DATA)
    assert_same_state(asp.quantize(model, weights, calibration=DATA), snapshot(expected))
    assert torch.equal(logits(model), logits(expected))
