"""Layer names are the same with and without torch's wrappers, at any depth of the model."""

import copy

import pytest
import torch
from support import assert_same_state, batch, mlp, pruned, rows, snapshot
from tiny_models import logits, tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import asp
from asp.hf import SparseAutoModelForCausalLM

WRAPPERS = {
    "compile": lambda module: torch.compile(module, backend="eager"),
    "checkpoint": checkpoint_wrapper,
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def nested(wrap=lambda module: module, seed=0):
    return wrap(nn.Sequential(wrap(mlp(seed)), nn.Linear(8, 8)))


@each_wrapper
def test_names_and_checkpoints_ignore_wrappers(wrap, tmp_path):
    model, plain = nested(wrap), nested()
    for variant in (model, plain):
        asp.set_excluded_layers(variant, "0.2")
        asp.prune_model(variant, method="random", layers=["0", "1.weight"])
    assert rows(model) == rows(plain)
    torch.testing.assert_close(asp.get_masks(model), asp.get_masks(plain))

    asp.save_compressed(model, tmp_path)
    assert_same_state(asp.load_compressed(nested(seed=1), tmp_path), snapshot(plain))
    assert_same_state(asp.load_compressed(nested(wrap, seed=1), tmp_path), snapshot(model))


@each_wrapper
def test_calibration_goes_through_wrapped_blocks(wrap):
    model, plain, batches = nested(wrap), nested(), [batch(size=64)[0]]
    teacher = copy.deepcopy(plain)
    assert asp.sensitivity(model, batches) == asp.sensitivity(plain, batches)
    for variant in (model, plain):
        asp.prune_model(variant, calibration=batches)
        asp.distill(variant, teacher, batches, steps=3)
    torch.testing.assert_close(model(batches[0]), plain(batches[0]))


def test_a_transformer_with_compiled_blocks_saves_under_its_own_keys(tmp_path):
    model = pruned(tiny("llama"))
    expected = logits(model)
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(block, backend="eager")
    asp.save_compressed(model, tmp_path)
    asp.load_compressed(model, tmp_path)
    assert torch.equal(logits(SparseAutoModelForCausalLM.from_pretrained(tmp_path)), expected)
