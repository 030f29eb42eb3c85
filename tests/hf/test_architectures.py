"""A sample of tools/check_architectures.py, and other libraries' folders."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import assert_same_state, mlp, pruned, snapshot
from tiny_models import logits, tiny
from torch import nn

import asp
from asp.hf import SparseAutoModel, quantizer

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_architectures.py"))


@pytest.mark.parametrize(
    "kind", ["granitemoe", "minimax_m3_vl_text", "rwkv", "gpt_neox", "t5", "dinov2"]
)
def test_it_reloads_by_every_loader(kind):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    SWEEP["check"](next(auto for auto, kinds in SWEEP["FAMILIES"].items() if kind in kinds), kind)


@torch.no_grad()
def test_an_rwkv_that_has_rescaled_itself_reloads(tmp_path):
    config = hf.RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1)
    model = pruned(hf.RwkvForCausalLM(config).eval())
    expected = logits(model)
    asp.save_compressed(model, tmp_path)
    torch.testing.assert_close(logits(SparseAutoModel.from_pretrained(tmp_path)), expected)
    asp.save_compressed(wrapper := nn.Sequential(model), tmp_path / "wrapper")
    asp.load_compressed(wrapper, tmp_path / "wrapper")
    torch.testing.assert_close(logits(model), expected)


def test_a_folder_with_pickled_weights_serves_its_library_too(tmp_path):
    model = pruned(nn.ModuleDict({"body": tiny("bert")}))
    model.body.config.save_pretrained(tmp_path)
    torch.save(model.body.state_dict(), tmp_path / "pytorch_model.bin")
    asp.save_compressed(model, tmp_path)
    assert torch.equal(logits(hf.BertForMaskedLM.from_pretrained(tmp_path)), logits(model.body))


def test_transformers_own_load_during_a_save_gets_one_model(tmp_path, monkeypatch):
    new, opened = pruned(tiny("bert", 1)), quantizer._checkpoint_of
    asp.save_compressed(pruned(tiny("bert")), tmp_path)
    monkeypatch.setattr(
        quantizer, "_checkpoint_of", lambda f: (opened(f), asp.save_compressed(new, tmp_path))[0]
    )
    assert_same_state(loaded := hf.BertForMaskedLM.from_pretrained(tmp_path), snapshot(new))
    torch.testing.assert_close(asp.get_masks(loaded), asp.get_masks(new))


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_wrapper_saved_into_its_models_folder_serves_both(tmp_path, name):
    def build(seed):
        return nn.ModuleDict({"body": tiny(name, seed), "head": mlp(seed)})

    model = pruned(build(0))
    tiny(name, 2).save_pretrained(tmp_path)
    asp.save_compressed(model, tmp_path)
    assert torch.equal(logits(type(model.body).from_pretrained(tmp_path)), logits(model.body))
    assert_same_state(loaded := asp.load_compressed(build(1), tmp_path), snapshot(model))
    torch.testing.assert_close(asp.get_masks(loaded), asp.get_masks(model))


def test_another_models_folder_is_not_ruined(tmp_path):
    tiny("bert").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds a bert model"):
        asp.save_compressed(pruned(mlp()), tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert torch.equal(logits(hf.BertForMaskedLM.from_pretrained(tmp_path)), logits(tiny("bert")))


@pytest.mark.parametrize("shrink", [asp.pack, asp.quantize])
def test_its_own_save_refuses_a_packed_model(tmp_path, shrink):
    model = shrink(nn.Sequential(pruned(tiny("bert"))))
    with pytest.raises(ValueError, match=r"could not load a packed model.*save_compressed"):
        model[0].save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    asp.unpack(model)[0].save_pretrained(tmp_path)
    assert "save_pretrained" not in vars(model[0])
    assert torch.equal(logits(hf.BertForMaskedLM.from_pretrained(tmp_path)), logits(model[0]))
