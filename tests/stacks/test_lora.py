import copy
import pickle

import peft
import pytest
import torch
from support import assert_on_masks, mlp, pruned, runs_sparse
from tiny_models import inputs_for, logits, tiny
from torch import nn

import asp
from asp.hf import mask_lora

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def adapted(model, targets="all-linear", **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def tune(model, run=lambda model: model(**inputs_for(model)).logits):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02)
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
    model = tune(mask_lora(adapted(base, ["0", "1", "3"], lora_bias=True)), lambda each: each(x))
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
    loaded = mask_lora(peft.PeftModel.from_pretrained(base(), tmp_path))
    torch.testing.assert_close(logits(loaded), logits(model))
    attention = loaded.base_model.model.model.layers[0].self_attn
    assert attention.q_proj.lora_variant and not attention.v_proj.lora_variant


def test_the_base_runs_sparse_in_a_compiled_step():
    model, x = mask_lora(adapted(pruned(mlp()), ["0"], init_lora_weights=False)), torch.ones(3, 16)
    compiled = asp.compile(model, backend="aot_eager", kernels="sparse", fullgraph=True)
    a = model.base_model.model[0].lora_A.default.weight
    actual, expected = (torch.autograd.grad(each(x).sum(), a) for each in (compiled, model))
    torch.testing.assert_close(actual, expected)
    assert len(runs_sparse(model)) == 2


def merged_early():
    model = adapted(pruned(mlp()), ["0"], init_lora_weights=False)
    model.merge_adapter()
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
