"""Quantized models on disk."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same_state, pruned, rows, snapshot
from tiny_models import BUILDERS
from torch import nn

import asp
import asp.hf
from asp.cli.main import main

GOLDEN = Path(__file__).parent / "golden" / "int8"
# Python 3.10's transformers is handed a dense copy, and checks no shapes in it.
IS_OLD = not hasattr(hf.quantizers.HfQuantizer, "get_load_operations")


def build():
    """The golden files hold this model, so it must not change."""
    return nn.ModuleDict(
        {
            "two_four": nn.Linear(48, 20),
            "eight_sixteen": nn.Conv1d(16, 18, 3),
            "unstructured": nn.Linear(40, 17, bias=False),
            "table": nn.Embedding(21, 40),
            "head": nn.Linear(40, 21),
        }
    )


def tied():
    model = build()
    model.head.weight = model.table.weight
    return model


def quantized():
    model = tied()
    for layer in (model.two_four, model.unstructured):
        layer.weight.data = torch.randn_like(layer.weight) ** 5  # kept entries round to zero
    asp.prune_model(model.two_four)
    asp.prune_model(model.eight_sixteen, 8, 16)
    asp.prune_model(model.unstructured, sparsity=0.3)
    asp.quantize(model.two_four, calibration=[torch.randn(9, 48) * torch.rand(48).mul(6).exp()])
    return asp.quantize(model)


def contents(model):
    """Unpacks it."""
    masks = asp.get_masks(asp.unpack(model))
    weights = {name: each.detach() for name, each in model.named_parameters()}
    return weights | {f"{name}.mask": mask for name, mask in masks.items()}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("packed", [False, True])
def test_it_reloads_as_it_was(tmp_path, device, packed):
    asp.save_compressed(model := quantized(), tmp_path, max_shard_size=1000)
    with torch.device(device):
        fresh = tied()
    assert_same_state(asp.load_compressed(fresh, tmp_path, packed=packed), snapshot(model))
    assert fresh.table.weight_codes is fresh.head.weight_codes
    torch.testing.assert_close(contents(fresh), contents(model), atol=0, rtol=0)


def from_state_dict():
    model = asp.quantize(pruned(tied(), layers="two_four"))
    model.load_state_dict(load_file(GOLDEN / "state_dict.safetensors"))
    return model


@torch.no_grad()
@pytest.mark.parametrize(
    "load",
    [
        lambda: asp.load_compressed(tied(), GOLDEN / "checkpoint"),
        lambda: asp.load_compressed(tied(), GOLDEN / "checkpoint_v5"),
        lambda: torch.load(GOLDEN / "model.pickle", weights_only=False),
        from_state_dict,
    ],
)
def test_the_golden_files_open(load, instruction_set):
    model, expected = load(), load_file(GOLDEN / "expected.safetensors")
    assert {row["dtype"] for row in rows(model).values()} == {"int8"}
    x = torch.eye(48)
    y = model.two_four(x) - expected["two_four.bias"]
    torch.testing.assert_close(y, expected["two_four.weight"].T, rtol=1e-5, atol=1e-6)
    found = contents(model)
    if load is from_state_dict:  # which has no masks
        expected = {name: each for name, each in expected.items() if name in found}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_layer_that_cannot_hold_int8_gets_floats_and_a_warning(tmp_path):
    asp.save_compressed(model := quantized(), tmp_path)
    fresh = tied()
    asp.set_excluded_layers(fresh, "two_four")
    with pytest.warns(UserWarning, match="1 quantized weights .* as floats. 'two_four.weight'"):
        asp.load_compressed(fresh, tmp_path)
    assert type(fresh.two_four) is nn.Linear
    torch.testing.assert_close(contents(fresh), contents(model), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        *(
            (f"two_four.weight{end}", None)
            for end in ("", "_asp_codes", "_asp_shifts", "_asp_shape")
        ),
        ("two_four.weight_asp_indices_2bit", None),
        ("two_four.weight", lambda each: each[1:]),
        ("two_four.weight_asp_codes", lambda each: each.byte()),
        ("two_four.weight_asp_shifts", lambda each: each[1:]),
        ("two_four.weight_asp_shape", lambda each: each << 40),
        ("unstructured.weight_asp_kept_zeros", lambda each: each + 680),
    ],
)
def test_damage_is_named_and_changes_nothing(tmp_path, key, damage):
    asp.save_compressed(quantized(), tmp_path)
    with safe_open(file := tmp_path / "model.safetensors", "pt") as opened:
        metadata, tensors = opened.metadata(), {k: v.clone() for k, v in load_file(file).items()}
    assert metadata["asp_version"] == "5"
    part = tensors.pop(key)
    save_file(tensors | ({key: damage(part)} if damage else {}), file, metadata)
    before = snapshot(fresh := tied())
    with pytest.raises(ValueError, match=f"'{key.partition('_asp')[0]}' is damaged"):
        asp.load_compressed(fresh, tmp_path)
    assert_same_state(fresh, before)


@torch.no_grad()
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("way", ["auto", "transformers", "into"])
def test_hugging_face_models_reload_as_they_were(tmp_path, name, way):
    model = pruned(BUILDERS[name]().eval().bfloat16())
    x = torch.randn(2, 3, 16, 16).bfloat16() if name == "vit" else torch.randint(96, (2, 7))
    asp.save_compressed(asp.quantize(model, calibration=[x]), tmp_path)
    if way == "into":
        loaded = asp.load_compressed(BUILDERS[name]().eval().bfloat16(), tmp_path)
    else:
        loaded = (asp.hf.SparseAutoModel if way == "auto" else type(model)).from_pretrained(
            tmp_path
        )
    assert_same_state(loaded, snapshot(model))
    for key, buffer in model.named_buffers():  # loading computes the rotary ones in float32
        loaded.get_buffer(key).data = buffer if "inv_freq" in key else loaded.get_buffer(key)
    assert torch.equal(loaded(x).logits, model(x).logits)


@torch.no_grad()
def test_offloading_gives_the_weights_or_an_error(tmp_path):
    model, ids = asp.quantize(BUILDERS["llama"]().eval()), torch.randint(96, (2, 7))
    asp.save_compressed(model, tmp_path)
    on_cpu = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    device_map = {**dict.fromkeys(on_cpu, "cpu"), "model.layers": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path / "offloaded"}
    with pytest.warns(UserWarning, match="loaded as floats"):
        if IS_OLD:
            own = type(model).from_pretrained(tmp_path, **options)
            torch.testing.assert_close(own(ids).logits, model(ids).logits, atol=0.02, rtol=0)
        else:
            with pytest.raises(ValueError, match="cannot offload or rename quantized"):
                type(model).from_pretrained(tmp_path, **options)
        loaded = asp.hf.SparseAutoModel.from_pretrained(tmp_path, **options)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=0.02, rtol=0)


@pytest.mark.parametrize("loader", [hf.ViTForImageClassification, asp.hf.SparseAutoModel])
def test_a_head_of_another_size_stays_new(tmp_path, loader):
    config = BUILDERS["vit"]().config
    config.num_labels = 40
    asp.save_compressed(asp.quantize(hf.ViTForImageClassification(config)), tmp_path)
    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    if IS_OLD and loader is hf.ViTForImageClassification:
        with pytest.raises(ValueError, match=r"stored as \[40, 64\].*SparseAutoModel"):
            loader.from_pretrained(tmp_path, **options)
    else:
        loaded = loader.from_pretrained(tmp_path, **options)
        assert loaded(torch.randn(1, 3, 16, 16)).logits.shape == (1, 10)


def test_the_commands(tmp_path, capsys):
    dense, small, again, plain = (str(tmp_path / name) for name in "abcd")
    BUILDERS["gpt2"]().save_pretrained(dense)
    main(["prune", dense, "--out", small, "--method", "magnitude", "--quantize", "int8"])
    assert "sparse 2:4 int8" in capsys.readouterr().out
    main(["compress", small, again])
    main(["decompress", again, plain])
    capsys.readouterr()
    main(["inspect", again, "--json"])
    listed = {each["name"]: each for each in json.loads(capsys.readouterr().out)["tensors"]}
    row = listed["transformer.h.0.mlp.c_proj.weight"]
    assert (row["dtype"], row["pattern"], row["shape"]) == ("int8", "2:4", [256, 64])
    assert row["bytes"] * 8 <= 5.3 * 256 * 64
    floats = asp.unpack(asp.hf.SparseAutoModel.from_pretrained(small))
    assert_same_state(hf.AutoModelForCausalLM.from_pretrained(plain), snapshot(floats))
