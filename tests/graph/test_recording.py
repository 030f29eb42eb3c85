import operator

import pytest
import torch
from torch import nn

from asp.graph.recording import DisableFastPaths, Recorder


def record(model, function, *args):
    recorder = Recorder(model)
    with torch.inference_mode(), DisableFastPaths(recorder), recorder:
        output = function(*args)
    return recorder, output


def test_ops_are_recorded_undecomposed_and_with_their_shapes():
    model = nn.Linear(4, 6)
    recorder, output = record(model, lambda x: model(x).chunk(2, dim=1)[1], torch.ones(3, 4))
    item = recorder.node_of(output)
    linear = item.args[0].args[0]
    assert (item.target, item.args[1]) == (operator.getitem, 1)
    assert linear.target is torch.ops.aten.linear.default
    assert linear.args[1] is recorder.node_of(model.weight)
    assert linear.meta["val"].shape == (3, 6) and linear.meta["val"].is_meta


def test_torchs_encoder_layer_leaves_its_fused_kernel():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    recorder, _ = record(model, model, torch.ones(2, 3, 8))
    (user,) = recorder.node_of(model.linear1.weight).users
    assert user.target is torch.ops.aten.linear.default


def test_writes_to_a_parameter_or_its_views_are_dropped():
    model = nn.Linear(4, 4).requires_grad_(False)
    before = model.weight.clone()
    record(model, lambda: (model.weight.mul_(2), model.weight[0].zero_()))
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("read", [bool, torch.Tensor.item, torch.Tensor.tolist])
def test_python_may_read_integer_inputs_but_not_activations(read):
    def first_is_positive(x):
        return read(x.unbind()[0] > 0)

    assert record(nn.ReLU(), first_is_positive, torch.ones(2, dtype=torch.int64))[1]
    with pytest.raises(ValueError, match="depends on the values of its activations"):
        record(nn.ReLU(), first_is_positive, torch.ones(2))


def test_a_constant_that_the_model_caches_can_be_used_in_training():
    _, table = record(nn.ReLU(), lambda: torch.arange(4.0).cos())
    (table * torch.ones(4, requires_grad=True)).sum().backward()
