import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import assert_on_masks, assert_same_state, mlp, pruned, runs_sparse, snapshot
from tiny_models import inputs_for, logits, tiny
from torch import nn

import asp
from asp.hf import mask_lora

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
GOLDEN = Path(__file__).parent / "golden" / "masked_adapter_v1"


def adapted(model, targets="all-linear", **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def tune(model, run=lambda model: model(**inputs_for(model)).logits):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(3):
        run(model.train()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_the_pattern_and_the_outputs(name, safe_merge):
    base = pruned(tiny(name))
    masks, before = asp.get_masks(base), logits(base)
    model = tune(mask_lora(adapted(base, lora_dropout=0.1, use_rslora=True)))
    after = logits(model)
    assert not torch.allclose(after, before, atol=1e-3)
    with model.disable_adapter():
        torch.testing.assert_close(logits(model), before)
    model.merge_adapter()
    model.unmerge_adapter()
    torch.testing.assert_close(logits(pickle.loads(pickle.dumps(copy.deepcopy(model)))), after)

    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_on_masks(merged, masks)
    torch.testing.assert_close(asp.get_masks(merged), masks)
    torch.testing.assert_close(logits(merged), after)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions_biases_and_weights_pruned_elsewhere(dtype):
    layers = [nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 4, 1), nn.Flatten(), nn.Linear(36, 4)]
    base, x = pruned(nn.Sequential(*layers).to(dtype)), torch.randn(2, 8, 6, 6, dtype=dtype)
    masks = asp.get_masks(base)
    asp.remove_masks(base)
    model = tune(
        mask_lora(adapted(base, ["0", "1", "3"], lora_bias=True)), lambda module: module(x)
    )
    expected, tolerance = model(x), 1e-5 if dtype is torch.float32 else 2e-2
    merged = model.merge_and_unload()
    assert not any(merged.get_parameter(name)[~mask].any() for name, mask in masks.items())
    torch.testing.assert_close(merged(x), expected, atol=tolerance, rtol=0)


def test_gradients_are_those_of_the_masked_product():
    model = mask_lora(adapted(pruned(mlp()), ["0"], init_lora_weights=False))
    layer, x = model.base_model.model[0], torch.randn(5, 16)
    a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
    weight = layer.weight + asp.get_masks(layer)["base_layer.weight"] * (b @ a) * 2
    actual, expected = (
        torch.autograd.grad(y.square().sum(), (a, b))
        for y in (layer(x), nn.functional.linear(x, weight, layer.bias))
    )
    torch.testing.assert_close(actual, expected)


def test_a_saved_adapter_loads_and_a_dense_layers_stays_plain(tmp_path):
    def base():
        return pruned(tiny("llama"), layers="*.q_proj")

    model = tune(mask_lora(adapted(base(), ["q_proj", "v_proj"])))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path)
    torch.testing.assert_close(logits(loaded), logits(model))
    attention = loaded.base_model.model.model.layers[0].self_attn
    assert attention.q_proj.lora_variant and not attention.v_proj.lora_variant


def test_the_base_runs_sparse_in_a_compiled_step():
    model, x = mask_lora(adapted(pruned(mlp()), ["0"], init_lora_weights=False)), torch.ones(3, 16)
    compiled = asp.compile(model, backend="aot_eager", kernels="sparse", fullgraph=True)
    a = model.base_model.model[0].lora_A.default.weight
    actual, expected = (torch.autograd.grad(module(x).sum(), a) for module in (compiled, model))
    torch.testing.assert_close(actual, expected)
    assert len(runs_sparse(model)) == 2


def merged_early():
    model = adapted(pruned(mlp()), ["0"], init_lora_weights=False)
    layer = model.base_model.model[0]
    layer.weight.data += layer.get_delta_weight("default")
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pruned(mlp()), "get_peft_model"),
        (lambda: adapted(mlp(), ["0"]), "prune_model first"),
        (lambda: adapted(pruned(mlp()), ["0"], use_dora=True), "not plain LoRA"),
        (merged_early, "lost its 2:4 pattern"),
    ],
)
def test_what_cannot_be_masked_raises(build, message):
    with pytest.raises(ValueError, match=message):
        mask_lora(build())


DENSE_ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(target_modules=["0", "2"], use_dora=True),
    "loha": lambda: peft.LoHaConfig(target_modules=["0", "2"], init_weights=False),
}


@pytest.mark.parametrize("kind", DENSE_ADAPTERS)
@pytest.mark.parametrize("is_pruned_first", [True, False])
def test_a_dense_adapter_is_refused_before_any_layer_is_merged(kind, is_pruned_first):
    base, x = pruned(mlp(), layers="2") if is_pruned_first else mlp(), torch.randn(3, 16)
    model = peft.get_peft_model(base, DENSE_ADAPTERS[kind]())
    if not is_pruned_first:
        asp.prune_model(model, layers="*.2.base_layer")
    before, expected = snapshot(model), model(x)
    for merge in (model.merge_and_unload, model.merge_adapter, model.base_model.model[2].merge):
        with pytest.raises(ValueError, match="would fill the zeros"):
            merge()
    assert_same_state(model, before)
    asp.remove_masks(model)
    torch.testing.assert_close(model.merge_and_unload()(x), expected)


def test_adapters_that_leave_the_zeros_alone_still_merge():
    base = pruned(mlp(), layers="2")
    masks = asp.get_masks(base)
    base = adapted(base, ["0"], init_lora_weights=False).merge_and_unload()
    scaling = peft.IA3Config(target_modules=["2"], feedforward_modules=[], init_ia3_weights=False)
    merged = peft.get_peft_model(base, scaling).merge_and_unload()
    assert torch.equal(merged[2].weight != 0, masks["2.weight"])


def test_an_unmerged_adapter_on_torchs_attention_runs():
    layer = pruned(nn.TransformerEncoderLayer(16, 2, 16))
    model = adapted(layer, ["self_attn"], init_lora_weights=False)
    model(torch.randn(3, 2, 16))
    with pytest.raises(ValueError, match="would fill the zeros"):
        model.merge_and_unload()


def test_an_initialization_that_rewrites_the_base_is_refused():
    before = snapshot(base := pruned(mlp(), layers="2"))
    with pytest.raises(ValueError, match="'pissa' rewrites the base weights"):
        adapted(base, ["0", "2"], init_lora_weights="pissa")
    assert_same_state(base, before)
    adapted(base, ["0"], init_lora_weights="pissa")


def by_load_adapter(name):
    def load(base, folder, trained):
        model = adapted(base, ["q_proj"])
        model.load_adapter(folder, name)
        model.set_adapter(name)
        return model

    return load


def by_transformers(base, folder, trained):
    base.load_adapter(folder)
    return base


def by_auto_class(base, folder, trained):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def by_state_dict(base, folder, trained):
    torch.save(trained.state_dict(), file := io.BytesIO())
    model = adapted(tiny("llama", seed=1), ["q_proj"])
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return model


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.parametrize(
    "load",
    [
        by_load_adapter("default"),
        by_load_adapter("second"),
        by_transformers,
        by_auto_class,
        by_state_dict,
    ],
)
def test_an_adapter_loads_as_it_was_trained(load, is_masked, tmp_path):
    (base := pruned(tiny("llama"))).save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    trained = adapted(copy.deepcopy(base), ["q_proj"], init_lora_weights=False)
    trained = (mask_lora(trained) if is_masked else trained).eval()
    trained.save_pretrained(tmp_path / "adapter")
    loaded = load(base, str(tmp_path / "adapter"), trained).eval()
    torch.testing.assert_close(logits(loaded), logits(trained), atol=1e-6, rtol=1e-5)


def test_a_masked_adapter_with_a_bias_survives_two_saves(tmp_path):
    config = peft.LoraConfig(target_modules=["0"], lora_bias=True, init_lora_weights=False)
    model, x = mask_lora(peft.get_peft_model(pruned(mlp()), config)), torch.randn(3, 16)
    assert config.lora_bias and config.init_lora_weights is False
    expected = model(x)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        model = peft.PeftModel.from_pretrained(pruned(mlp()), tmp_path)
    torch.testing.assert_close(model.merge_and_unload()(x), expected)


def test_adapter_version_1_loads_masked_and_only_on_a_sparse_base():
    base, x = pruned(mlp()), torch.eye(16)
    kept, before = base[0].weight != 0, base[0](x)
    change = peft.PeftModel.from_pretrained(base, GOLDEN).base_model.model[0](x) - before
    assert torch.equal(change.T != 0, kept)
    with pytest.raises(ValueError, match="none of its base weights is sparse"):
        peft.PeftModel.from_pretrained(dense := mlp(), GOLDEN)
    assert_same_state(dense, snapshot(mlp()))


def test_a_new_process_neither_misreads_a_masked_adapter_nor_merges_a_dense_one():
    code = """if True:
        import copy, sys, pytest, torch, asp
        asp.prune_model(base := torch.nn.Sequential(torch.nn.Linear(16, 32)))
        import peft
        with pytest.raises(ValueError, match="import asp.hf to load this adapter"):
            peft.PeftModel.from_pretrained(copy.deepcopy(base), sys.argv[1])
        with pytest.raises(ValueError, match="would fill the zeros"):
            peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"])).merge_and_unload()
    """
    subprocess.run([sys.executable, "-c", code, GOLDEN], check=True)
