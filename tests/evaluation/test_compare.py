import collections
import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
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
    expected |= {
        "agreement": expected["top1_agreement"],
        "agreement_standard_error": found.agreement_standard_error,
    }
    assert 0 < found.agreement_standard_error < 0.2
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
    assert asp.distill(model, dense, [wrap(batch)] * 2, steps=1)[0] > 0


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


def with_dense(model):
    return pruned(copy.deepcopy(model.eval())), model


def padded_to(length):
    ids = F.pad(torch.arange(2, 14).view(2, 6), (0, length - 6))
    return {"input_ids": ids, "attention_mask": ids > 0}


def test_padding_does_not_count_in_an_output_of_one_number_for_each_token():
    pair = with_dense(hf.BertForQuestionAnswering(tiny("bert").config))
    short, long = (asp.compare(*pair, [padded_to(length)]).to_dict() for length in (6, 40))
    assert short == pytest.approx(long, rel=1e-3)


def test_an_encoders_padding_hides_none_of_as_many_decoder_tokens():
    config = hf.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    pair, ids = with_dense(hf.T5ForConditionalGeneration(config)), torch.randint(96, (2, 12))
    found = [asp.compare(*pair, [padded_to(n) | {"decoder_input_ids": ids}]) for n in (11, 12)]
    assert found[0].to_dict() == pytest.approx(found[1].to_dict(), rel=1e-3)


def test_labels_are_not_taken_for_an_attention_mask():
    ids = torch.randint(2, 96, (2, 9))
    with pytest.raises(ValueError, match="labels as the attention_mask"):
        asp.prune_model(tiny("llama"), calibration=[(ids, ids.roll(-1, 1))])


def test_a_batch_of_the_users_own_class_is_copied():
    class Graph:
        def __init__(self):
            self.x, self.whole = torch.ones(4, 8), self

    class Writer(nn.Linear):
        def forward(self, graph):
            graph.x = super().forward(graph.x)
            return graph.x

    model, graph = Writer(8, 8), Graph()
    assert asp.compare(model, copy.deepcopy(model), [(graph,)]).divergence == 0
    assert torch.equal(graph.x, torch.ones(4, 8))
