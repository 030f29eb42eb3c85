import math

import pytest
import torch
from torch import fx, nn

from asp.graph.symbolic import parameter_nodes


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.builtin = nn.Parameter(torch.ones(4, 4)), nn.Linear(4, 4)
        self.register_buffer("offset", torch.ones(4))

    def forward(self, x, *, scale):
        self.last = x / math.sqrt(x.size(-1)) * scale + self.offset
        return self.builtin(torch.matmul(self.last, self.weight))


def test_custom_code_is_traced_and_torchs_layers_are_not():
    model = Custom()
    users = {parameter: list(node.users) for node, parameter in parameter_nodes(model).items()}
    assert [user.target for user in users[model.weight]] == [torch.matmul]
    assert users[model.builtin.weight] == []


def test_no_proxy_reaches_the_model_or_its_hooks():
    model, calls = Custom(), []
    model.builtin.register_forward_pre_hook(lambda *_: calls.append("pre"))
    model.builtin.register_forward_hook(lambda *_: calls.append("post"))
    parameter_nodes(model)
    assert not calls and not hasattr(model, "last") and type(model.weight) is nn.Parameter


def test_other_models_run_normally_during_a_trace():
    outputs = []

    class Caller(nn.Linear):
        def forward(self, x):
            outputs.append(other(torch.ones(4)))
            return x

    other = nn.Linear(4, 4)
    parameter_nodes(Caller(4, 4))
    assert type(outputs[0]) is torch.Tensor


def test_a_branch_on_the_input_raises():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.raises(fx.proxy.TraceError):
        parameter_nodes(Branching(4, 4))
