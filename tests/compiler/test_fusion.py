import pytest
import torch
import torch.nn.functional as F
from support import Recorder, pruned
from torch import nn

import asp

PLANS_OUTPUTS = torch.__version__ >= "2.13"  # before, Inductor uses no `out` variant


def remaining_calls(function, x):
    """What is left beside asp's ops and the ATen glue, having checked the result."""
    recorder, own, reference = Recorder(), x.clone(), x.clone()
    with torch.no_grad():
        actual = asp.compile(function, kernels="sparse", backend=recorder)(own)
        torch.testing.assert_close((actual, own), (function(reference), reference))
    assert recorder.asp_ops()
    assert all(each.startswith("asp.packed_") for each in recorder.asp_ops())  # none is Python
    calls = [node for node in recorder.graphs[0].graph.nodes if node.op.startswith("call")]
    names = [getattr(node.target, "__name__", node.target) for node in calls]
    return [name for name in names if "." not in name]


@pytest.fixture(params=["lowered", "packed"])
def prepared(request):
    return pruned if request.param == "lowered" else lambda model: asp.pack(pruned(model))


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU(inplace=True), torch.relu, nn.GELU(), nn.GELU("tanh"), nn.SiLU()],
)
def test_a_linear_takes_its_activation(activation, prepared):
    layer = prepared(nn.Linear(32, 16))
    assert remaining_calls(lambda x: activation(layer(x)), torch.randn(20, 32)) == []


def test_a_result_that_is_used_twice_is_kept():
    layer = pruned(nn.Linear(8, 8))
    assert remaining_calls(lambda x: (y := layer(x), y.relu()), torch.randn(20, 8)) == ["relu"]


@pytest.fixture
def conv(prepared):
    norm = nn.BatchNorm2d(16)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.data.uniform_(0.5, 2)
    return prepared(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), norm)).eval()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_residual_block_is_one_op_for_each_convolution(conv, memory_format):
    def block(x):
        y = conv(F.relu(conv(x), inplace=True))
        y += conv(x)
        return y.relu_()

    assert remaining_calls(block, torch.randn(2, 16, 5, 5).to(memory_format=memory_format)) == []


def test_what_would_change_the_result_is_not_fused(conv):
    x = torch.randn(2, 16, 5, 5)
    assert remaining_calls(lambda x: conv(x) + x.relu_(), x) == ["relu_", "add"]
    assert remaining_calls(lambda x: conv(x) + F.relu(x, True), x) == ["relu", "add"]
    assert remaining_calls(lambda x: x.add_(conv(x)), x) == ["add_"]
    assert remaining_calls(lambda x: conv(x) + x[:1], x) == ["getitem", "add"]
    assert remaining_calls(lambda x: torch.add(conv(x), x, alpha=2), x) == ["add"]
    conv[1].track_running_stats = False
    assert remaining_calls(conv.train(), x) == ["batch_norm"]


def test_inductor_calls_the_kernel_directly_for_any_token_count():
    from torch._inductor.utils import run_and_get_code

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 48), nn.Linear(48, 16, bias=False)
            self.table = nn.Parameter(torch.randn(16, 24))

        def forward(self, x):
            return self.second(self.first(x.mT).relu()) @ self.table

    model = pruned(Mixed())
    compiled = asp.compile(model, kernels="sparse", dynamic=True)
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled, torch.randn(3, 32, 5))
        assert code.count("= torch.ops.asp.packed_linear.two_four(") == 3 * (not PLANS_OUTPUTS)
        assert code.count("torch.ops.asp.packed_linear.two_four_out(") == 3 * PLANS_OUTPUTS
        assert "'relu'" in code
        for tokens in (5, 70):
            x = torch.randn(3, 32, tokens)
            torch.testing.assert_close(compiled(x), model(x))
        model.first.weight.add_(1)
        with pytest.warns(UserWarning, match="lost its 2:4 pattern"):
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
