import random

import pytest
import torch
from torch import nn

import asp
from asp.graph.capture import all_tensors, parameter_nodes, record_forward_pass, split_inputs


class Matmul(nn.Module):
    """Multiplies by its weight if `condition(x)` holds."""

    def __init__(self, condition=lambda x: True):
        super().__init__()
        self.weight, self.condition = nn.Parameter(torch.randn(8, 8)), condition
        self.register_buffer("calls", torch.zeros(()))
        self.offset = torch.ones(8)

    def forward(self, x):
        return x @ self.weight + self.offset if self.condition(x) else x


def used_parameters(model, example_inputs):
    nodes = parameter_nodes(model, example_inputs)
    return [id(parameter) for node, parameter in nodes.items() if node.users]


def test_a_branch_on_shapes_needs_example_inputs_and_a_straight_model_does_not():
    straight, branching = Matmul(), Matmul(lambda x: x.dim() == 2)
    assert used_parameters(straight, None) == [id(straight.weight)]
    assert parameter_nodes(branching, None) == {}
    assert used_parameters(branching, torch.ones(2, 8)) == [id(branching.weight)]


def test_a_failed_recording_warns_the_caller_and_falls_back_to_tracing():
    model = Matmul()
    with pytest.warns(UserWarning, match="could not be captured with example_inputs") as caught:
        asp.prune_model(model, example_inputs=torch.ones(2, 3))
    assert caught[0].filename == __file__
    assert list(asp.get_masks(model)) == ["weight"]


def test_a_recording_repeats_and_changes_no_model_input_or_generator():
    class Meddling(Matmul):
        def forward(self, x):
            self.calls += 1
            self.weight.data = self.weight.data * 2
            return super().forward(x.add_(torch.rand(8)) + random.random())

    model, x = Meddling(), torch.ones(2, 8)
    weight, states = model.weight.clone(), (torch.get_rng_state(), random.getstate())
    first, second = (record_forward_pass(model, (x,), {})[2] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(x, torch.ones(2, 8))
    assert torch.equal(model.weight, weight) and model.calls == 0
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_a_recording_maps_its_nodes_to_the_models_own_tensors():
    model, x = Matmul(), torch.ones(2, 8)
    graph, tensors, output = record_forward_pass(model, (), {"x": x})
    expected = list(map(id, [model.weight, model.calls, model.offset]))
    assert list(map(id, tensors.values())) == list(map(id, all_tensors(model))) == expected
    assert set(tensors) < set(graph.nodes) and torch.equal(output, model(x))


def test_inputs_are_a_tensor_a_sequence_or_a_mapping():
    x = torch.ones(1)
    assert split_inputs(x) == split_inputs([x]) == ((x,), {})
    assert split_inputs({"x": x}) == ((), {"x": x})
    with pytest.raises(TypeError, match=r"batch 3 must be a tensor.*got str"):
        split_inputs("text", "batch 3")
