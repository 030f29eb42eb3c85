"""`quantize` finds a model's outlier channels without being given calibration data."""

import copy

import pytest
import torch
import transformers as hf
from tiny_models import inputs_for, tiny
from torch import nn

import asp


class OwnLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(96, 64), nn.Embedding(16, 64)
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 96)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += torch.rand(()) + 1
        return self.head(self.norm(self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))))


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, features, scale):
        return scale * self.inner(features).logits


def own_model():
    model = OwnLanguageModel()
    return model, model.norm, model.head, torch.randint(96, (4, 16))


def gpt2():
    config = hf.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=96, tie_word_embeddings=False)
    model = hf.GPT2LMHeadModel(config)
    return model, model.transformer.ln_f, model.lm_head, inputs_for(model)


def wrapped_gpt2():
    model, norm, head, inputs = gpt2()
    return Wrapper(model), norm, head, (inputs["input_ids"], 2.0)


def vit():
    model = tiny("vit")
    model.classifier = nn.Linear(64, 32)
    return model, model.vit.layernorm, model.classifier, inputs_for(model)


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 64, 16, 16), nn.BatchNorm2d(64), nn.Conv2d(64, 32, 1))
    return model, model[1], model[2], torch.randn(2, 3, 64, 64)


@pytest.mark.parametrize("build", [gpt2, wrapped_gpt2, own_model, vit, convolutional])
@torch.no_grad()
def test_outliers_cost_no_more_than_with_calibration(build):
    torch.manual_seed(0)
    dense, norm, head, inputs = build()
    norm.bias[:3], head.weight[:, :3] = 200, 0
    bare, calibrated = (
        asp.compare(asp.quantize(copy.deepcopy(dense), calibration=data), dense, [inputs])
        for data in (None, [inputs])
    )
    assert bare.divergence < 2 * calibrated.divergence


def test_the_random_pass_leaves_no_trace():
    model, seen = OwnLanguageModel(), []
    model.register_forward_hook(lambda *_: seen.append(1))
    generator_state = torch.get_rng_state()
    asp.quantize(model)
    assert model.calls == 0 and not seen and model.training
    assert torch.equal(torch.get_rng_state(), generator_state)
