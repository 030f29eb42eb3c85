"""The text that the summary prints below its table."""

from support import mlp
from torch import nn

import asp


def test_totals_are_the_last_line_without_the_rows():
    summary = asp.prune_model(mlp())
    assert summary.totals() == "Pruned 2 of 2 layers. 50.0% of their weights are zero."
    assert str(summary).splitlines()[-1] == summary.totals()


def test_totals_count_the_dense_layers_too():
    summary = asp.prune_model(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), layers="0")
    assert summary.totals() == "Pruned 1 of 2 layers. 25.0% of the weights in all 2 are zero."


def test_a_model_without_values_has_no_share_of_zeros():
    assert asp.summary(nn.Linear(16, 16, device="meta")).totals() == "Pruned 0 of 1 layers."
