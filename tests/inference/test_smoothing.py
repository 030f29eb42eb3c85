"""How `quantize` uses what it measures about a layer's inputs."""

import copy

import pytest
import torch
from torch import nn

import asp


def error_of(quantized, layer, x):
    with torch.no_grad():
        return (quantized(x) - layer(x)).norm()


def with_outliers(scale, tokens=slice(None)):
    x = torch.randn(600, 256)
    x[tokens, ::64] *= scale
    return x


@pytest.mark.parametrize("tokens", [slice(None), slice(300, 301)])
def test_outliers_are_smoothed_even_if_only_one_token_has_them(tokens):
    layer, x = nn.Linear(256, 128), with_outliers(1000, tokens)
    layer.weight.data[:, ::64] /= 30
    smoothed = asp.quantize(copy.deepcopy(layer), calibration=x.split(100))
    assert error_of(smoothed, layer, x) < error_of(asp.quantize(copy.deepcopy(layer)), layer, x) / 2


@pytest.mark.parametrize(("column_size", "is_smoothed"), [(0, True), (3, False)])
def test_outliers_are_left_if_the_weights_would_lose_more(column_size, is_smoothed):
    layer, x = nn.Linear(1024, 128), torch.randn(600, 1024)
    x[:, 0] = 15
    layer.weight.data[:, 0] = column_size * layer.weight.abs().amax()
    assert bool(asp.quantize(layer, calibration=[x]).weight_shifts.any()) == is_smoothed


def test_layers_that_share_an_input_get_the_same_exponents():
    class Both(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    model = Both([nn.Linear(256, 64), nn.Linear(256, 64)])
    model[0].weight.data[:, ::64] = 0
    model[1].weight.data[:, ::64] *= 8
    asp.quantize(model, calibration=[with_outliers(20)])
    assert model[0].weight_shifts.any()
    assert torch.equal(model[0].weight_shifts, model[1].weight_shifts)


@torch.no_grad()
def test_calibration_removes_the_bias_that_rounding_gives_a_layer_after_a_relu():
    layer, (seen, unseen) = nn.Linear(512, 128), torch.randn(2, 2000, 512).relu()
    plain, calibrated = (
        (asp.quantize(copy.deepcopy(layer), calibration=data)(unseen) - layer(unseen))
        .mean(0)
        .norm()
        for data in (None, [seen])
    )
    assert calibrated < plain / 3
