import json

import accelerate
import pytest
import torch
from tiny_models import byte_tokenizer, tiny

import asp.hf
from asp.cli.main import main


@pytest.fixture
def model():
    model = tiny("llama")
    model.resize_token_embeddings(260, mean_resizing=False)  # more than the tokenizer has
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0)
    return model


def written(model, tokenizer, **options):
    batches = asp.hf.generate_calibration(model, tokenizer, **options)
    return torch.cat([each["input_ids"] for each in batches])


def test_it_samples_the_models_own_distribution_by_its_seed(model):
    (tokenizer := byte_tokenizer()).chat_template = None
    model.lm_head.weight.data *= 8
    state, ids = torch.get_rng_state(), written(model, tokenizer, samples=1500, length=2)
    assert torch.equal(torch.get_rng_state(), state) and model.generation_config.top_k == 1
    assert ids.shape == (1500, 2) and ids[:, 0].eq(tokenizer.bos_token_id).all()
    expected = model(ids[:1, :1]).logits[0, 0, :257].softmax(0)
    torch.testing.assert_close(
        ids[:, 1].bincount(minlength=257) / 1500, expected, atol=0.04, rtol=0
    )
    first, again, other = (
        written(model, tokenizer, samples=3, length=60, seed=s) for s in (1, 1, 2)
    )
    assert first.shape == (3, 60) and torch.equal(first, again) and not torch.equal(first, other)


def test_a_chat_model_starts_with_the_users_turn(model):
    ids = written(model, tokenizer := byte_tokenizer(), samples=2, length=20)
    assert all(tokenizer.decode(each).startswith('<s>"user"') for each in ids)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"samples": 0}, "samples"), ({"length": 65}, "64 positions"), ({"length": 3}, "opening")],
)
def test_bad_options(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        written(model, byte_tokenizer(), **options)
    with pytest.raises(ValueError, match="causal"):
        written(tiny("bert"), byte_tokenizer())


def test_the_command_prunes_within_a_budget_on_its_own_text_and_compares(model, tmp_path, capsys):
    dense, out, windows = str(tmp_path / "dense"), str(tmp_path / "out"), ["--samples", "12"]
    model.save_pretrained(dense), byte_tokenizer().save_pretrained(dense)
    divergences = []
    for _ in range(2):
        budget = ["--max-divergence", str(divergences[0] / 2)] if divergences else []
        assert main(["prune", dense, "--out", out, "--self-calibrate", *windows, *budget]) == 0
        assert ("max_divergence" in capsys.readouterr().out) == bool(budget)
        assert main(["compare", out, dense, "--json", *windows]) == 0
        divergences.append(json.loads(capsys.readouterr().out)["divergence"])
    assert 0 < divergences[1] < 0.6 * divergences[0]
    assert main(["prune", dense, "--out", out, "--method", "magnitude", *budget]) == 1
    assert "--max-divergence needs" in capsys.readouterr().err


def test_an_offloaded_model_writes_the_same(model, tmp_path):
    expected = written(model, byte_tokenizer(), samples=2, length=16)
    accelerate.disk_offload(model, tmp_path, "cpu")
    assert torch.equal(written(model, byte_tokenizer(), samples=2, length=16), expected)
