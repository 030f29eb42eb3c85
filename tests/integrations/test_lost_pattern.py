import pytest
from support import batch, mlp, pruned, rows
from tiny_models import tiny

import asp
from asp.hf import SparseAutoModelForCausalLM

ADVICE = r"has lost its 2:4 pattern.*asp\.apply_masks\(model\)"


@pytest.fixture
def model():
    model = pruned(mlp())
    model.load_state_dict(mlp(1).state_dict())
    return model


def test_the_summary_says_so_and_its_advice_mends_it(model):
    assert not any(row["valid"] for row in rows(model).values())
    assert "asp.apply_masks(model)" in str(asp.summary(model))
    asp.apply_masks(model)
    assert all(row["valid"] for row in rows(model).values())


def test_saving_says_so(model, tmp_path):
    with pytest.warns(UserWarning, match=ADVICE):
        asp.save_compressed(model, tmp_path)


def test_a_plain_save_pretrained_says_so(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = pruned(SparseAutoModelForCausalLM.from_pretrained(tmp_path))
    model.model.layers[1].mlp.up_proj.weight.data.add_(0.1)
    with pytest.warns(UserWarning, match=ADVICE):
        model.save_pretrained(tmp_path / "tuned")


def test_compiling_says_so_even_for_layers_too_small_for_a_kernel(model):
    with pytest.warns(UserWarning, match=ADVICE):
        asp.compile(model)
    with pytest.warns(UserWarning, match=ADVICE):
        asp.compile(lambda x: model(x), backend="eager")(batch()[0])
