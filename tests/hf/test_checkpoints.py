import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import assert_same_state, pruned, rows, snapshot
from tiny_models import BUILDERS, logits, samples, tiny

import asp
from asp.hf import SparseAutoModel, SparseAutoModelForCausalLM


def saved(name, folder, **options):
    model = pruned(tiny(name))
    asp.save_compressed(model, folder, **options)
    return model


def on_meta(name):
    with torch.device("meta"):
        return tiny(name)


LOADERS = {
    "asp.hf": lambda name, folder: SparseAutoModel.from_pretrained(folder),
    "transformers": lambda name, folder: type(tiny(name)).from_pretrained(folder),
    "load_compressed": lambda name, folder: asp.load_compressed(tiny(name, seed=1), folder),
    "onto meta": lambda name, folder: asp.load_compressed(on_meta(name), folder),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", BUILDERS)
def test_weights_and_masks_come_back(tmp_path, name, loader):
    model = saved(name, tmp_path, max_shard_size="100KB")
    loaded = LOADERS[loader](name, tmp_path)
    assert type(loaded) is type(model)
    assert_same_state(loaded, snapshot(model))
    torch.testing.assert_close(asp.get_masks(loaded), asp.get_masks(model))
    assert torch.equal(logits(loaded), logits(model))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # the ties
    assert not hasattr(loaded.config, "quantization_config")


@pytest.mark.parametrize("name", BUILDERS)
def test_the_keys_are_those_of_save_pretrained(tmp_path, name):
    saved(name, tmp_path / "small").save_pretrained(tmp_path / "plain")
    small, plain = (load_file(tmp_path / each / "model.safetensors") for each in ("small", "plain"))
    assert {key for key in small if "_asp_" not in key} == set(plain)


def test_experts_are_pruned_along_their_inputs_and_stored_compressed(tmp_path):
    model = saved("mixtral", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert sum("experts" in key and key.endswith("bitmask") for key in stored) == 2 * 3 * 3
    assert all(map(asp.check_sparsity, model.model.layers[0].mlp.experts.down_proj))


def test_experts_of_which_only_some_are_compressed(tmp_path):
    model = pruned(tiny("mixtral"), with_mask=False)
    model.model.layers[0].mlp.experts.gate_up_proj.data[1].normal_()
    asp.save_compressed(model, tmp_path)
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), snapshot(model))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_packed_load_computes_the_same_and_saves_again(tmp_path, name):
    model = saved(name, tmp_path)
    packed = SparseAutoModel.from_pretrained(tmp_path, packed=True)
    assert any(row["kernel_reason"] == "packed" for row in rows(packed).values())
    torch.testing.assert_close(logits(packed), logits(model))
    with pytest.raises(ValueError, match=r"asp\.unpack"):
        packed.save_pretrained(tmp_path / "plain")
    packed.save_compressed(tmp_path)
    again = SparseAutoModel.from_pretrained(tmp_path)
    assert_same_state(again, snapshot(model))
    torch.testing.assert_close(asp.get_masks(again), asp.get_masks(model))


def test_without_asp_transformers_raises_and_returns_no_random_weights(tmp_path):
    for name in BUILDERS:
        saved(name, tmp_path / type(tiny(name)).__name__)
    script = """
import pathlib, sys, transformers
for folder in pathlib.Path(sys.argv[1]).iterdir():
    try:
        getattr(transformers, folder.name).from_pretrained(folder)
    except RuntimeError:
        print("raised")
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.split() == ["raised"] * len(BUILDERS), done.stderr


@pytest.mark.parametrize("auto", [SparseAutoModelForCausalLM, transformers.AutoModelForCausalLM])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"dtype": torch.float32}, torch.float32),
        ({"torch_dtype": "float16"}, torch.float16),
        ({"dtype": "auto", "device_map": "auto"}, torch.bfloat16),
        ({"device_map": "cpu", "attn_implementation": "eager", "use_cache": False}, torch.bfloat16),
    ],
)
def test_the_usual_options(tmp_path, auto, options, dtype):
    model = pruned(tiny("llama").to(torch.bfloat16))
    model.generation_config.max_new_tokens = 7
    asp.save_compressed(model, tmp_path / "inner")
    loaded = auto.from_pretrained(tmp_path, subfolder="inner", **options)
    assert_same_state(loaded, snapshot(model.to(dtype)))
    assert loaded.generation_config.max_new_tokens == 7
    assert loaded.config.use_cache == options.get("use_cache", True)
    assert loaded.config._attn_implementation == options.get("attn_implementation", "sdpa")


def test_layers_offloaded_to_disk(tmp_path):
    model = saved("llama", tmp_path)
    places = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.layers": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    with pytest.warns(UserWarning, match="no masks"):
        loaded = SparseAutoModel.from_pretrained(
            tmp_path, device_map=places, offload_folder=tmp_path / "offload"
        )
    assert torch.equal(logits(loaded), logits(model))


def test_another_head_on_the_same_body(tmp_path):
    model = saved("bert", tmp_path)
    body = transformers.AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(asp.get_masks(body.encoder), asp.get_masks(model.bert.encoder))


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
def test_the_figures_are_inferred_from_the_weights(tmp_path, name):
    model = tiny(name)
    model.save_pretrained(tmp_path)
    loaded = SparseAutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.sparsity_config is None and asp.get_masks(loaded) == {}

    asp.prune_model(loaded, with_mask=False)
    loaded.save_pretrained(tmp_path, save_compressed=True)
    entries = torch.cat([each.flatten() for each in loaded.parameters()])
    expected = {
        "format": "asp-bitmask",
        "global_sparsity": pytest.approx(100 * (entries == 0).double().mean().item()),
        "sparsity_structure": "2:4",
    }
    written = json.loads((tmp_path / "config.json").read_text())
    assert written["quantization_config"]["sparsity_config"] == expected
    again = SparseAutoModelForCausalLM.from_pretrained(tmp_path, with_mask=False)
    assert loaded.sparsity_config == again.sparsity_config == expected
    assert again.sparsity_config.sparsity_structure == "2:4"
    assert asp.get_masks(again) == {}


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_saves_its_own_weights(tmp_path, duplicate):
    saved("llama", tmp_path)
    original = SparseAutoModel.from_pretrained(tmp_path)
    twin = duplicate(original)
    assert twin.sparsity_config == original.sparsity_config
    twin.model.norm.weight.data.fill_(3)
    twin.save_compressed(tmp_path / "small")
    twin.save_pretrained(tmp_path / "plain")
    for folder in ("small", "plain"):
        assert_same_state(SparseAutoModel.from_pretrained(tmp_path / folder), snapshot(twin))
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["compressed", "dense", "sharded", "bare", "pickled"])
def test_a_config_saved_by_a_windows_editor(tmp_path, encoding, kind):
    model = saved("llama", tmp_path / "first" if kind != "compressed" else tmp_path)
    if kind != "compressed":
        model.save_pretrained(tmp_path, max_shard_size="20KB" if kind == "sharded" else "1GB")
    if kind == "bare":
        (tmp_path / "generation_config.json").unlink()
    if kind == "pickled":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    loaded = SparseAutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(loaded, snapshot(model))
    assert loaded.name_or_path == str(tmp_path)


def test_a_config_out_of_proportion_to_the_weights_allocates_nothing(tmp_path):
    saved("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "vocab_size": 2**40}))
    with pytest.raises(ValueError, match=r"model.safetensors: 'model.embed_tokens.weight' has"):
        SparseAutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("sample", "twin"), samples())
def test_other_writers_checkpoints_equal_their_dense_twins(sample, twin, packed):
    loaded = SparseAutoModelForCausalLM.from_pretrained(sample, packed=packed)
    expected = transformers.AutoModelForCausalLM.from_pretrained(twin)
    assert_same_state(asp.unpack(loaded), snapshot(expected))
    assert 40 < loaded.sparsity_config.global_sparsity < 60
    structure = "2:4" if "24" in sample.name else "unstructured"
    assert loaded.sparsity_config.sparsity_structure == structure
    assert rows(loaded)["model.layers.0.self_attn.q_proj.weight"]["pattern"] == structure
    assert len(list(loaded.parameters())) == len(list(expected.parameters()))


def test_a_config_with_a_byte_order_mark_opens_from_a_subfolder(tmp_path):
    model = saved("llama", tmp_path / "inner")
    config = tmp_path / "inner" / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert_same_state(SparseAutoModel.from_pretrained(tmp_path, subfolder="inner"), snapshot(model))
