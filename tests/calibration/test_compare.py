import collections
import copy
import json

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_state, mlp, pruned, snapshot
from tiny_models import tiny
from torch import nn

import asp


@torch.no_grad()
def test_a_language_model_against_its_formulas_without_the_padding():
    model, dense = pruned(tiny("gpt2")).train(), tiny("gpt2")
    texts = [torch.randint(2, 96, (1, length)) for length in (3, 9, 6)]
    padded = torch.cat([F.pad(each, (0, 9 - each.shape[1])) for each in texts[:2]])
    batches = [{"input_ids": padded, "attention_mask": padded > 0}, texts[2]]
    found = asp.compare(model, dense, iter(batches))
    assert model.training

    ours, theirs = (torch.cat([m.eval()(x).logits[0] for x in texts]) for m in (model, dense))
    losses = [sum(m(x, labels=x).loss * (x.shape[1] - 1) for x in texts) for m in (model, dense)]
    expected = {
        "divergence": F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean"),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean(),
        "perplexity": (losses[0] / 15).exp(),
        "reference_perplexity": (losses[1] / 15).exp(),
    }
    assert json.loads(json.dumps(found.to_dict())) == pytest.approx(
        {name: float(each) for name, each in expected.items()}, rel=1e-3
    )
    assert f"{found.perplexity:.2f}" in str(found) and "KL" in str(found)


class Embedder(nn.Module):
    """It takes one mapping and writes into it, as a SentenceTransformer does."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, features):
        features["tokens"] = self.layers(features["x"])
        features["sentence_embedding"] = (
            features["tokens"] * features["attention_mask"][..., None]
        ).sum(1)
        return features


@pytest.mark.parametrize("wrap", [lambda each: (each,), lambda each: each])
@pytest.mark.parametrize("mapping", [dict, collections.UserDict])
def test_a_model_that_writes_into_its_batch_with_the_mask_inside(mapping, wrap):
    model, dense, x = pruned(Embedder()), Embedder(), torch.randn(5, 4, 16)
    mask = torch.arange(4) < torch.randint(1, 4, (5, 1))
    results = []
    for each in (x, x.masked_fill(~mask[..., None], 9)):
        batch = mapping(x=each, attention_mask=mask)
        results.append(asp.compare(model, dense, [wrap(batch)]).to_dict())
        assert list(batch) == ["x", "attention_mask"]
    assert results[0] == pytest.approx(results[1]) and results[0]["divergence"] > 0.01
    ours, theirs = (each(dict(batch))["sentence_embedding"] for each in (model, dense))
    assert results[0]["cosine"] == pytest.approx(F.cosine_similarity(ours, theirs).mean().item())
    assert min(asp.sensitivity(dense, [wrap(batch)]).values()) > 0
    assert asp.distill(model, dense, [wrap(batch)], steps=1)[0] > 0


def test_the_batch_size_does_not_matter_and_a_quantized_model_is_unchanged():
    dense, x = mlp(width=64), torch.randn(30, 16) * torch.arange(30)[:, None]
    model = asp.quantize(pruned(copy.deepcopy(dense)))
    before, error = snapshot(model), (model(x) - dense(x)).norm() / dense(x).norm()
    for inputs in (x, x.split(7)):
        assert asp.compare(model, dense, inputs).divergence == pytest.approx(
            error.item() ** 2, 1e-4
        )
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("reference", "inputs", "cause"),
    [
        (mlp(), [], "holds no batch"),
        (mlp(), iter([]), "used up"),
        (mlp(), "text", "iterable of batches"),
        (mlp(), [(torch.ones(2, 16), torch.ones(2))], "no labels"),
        (mlp(), [torch.ones(2, 16), torch.full((2, 16), torch.nan)], "batch 1 hold NaN"),
        (mlp()[:1], [torch.ones(2, 16)], r"\[2, 8\].*\[2, 32\]"),
    ],
)
def test_bad_input(reference, inputs, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        asp.compare(mlp(), reference, inputs)
