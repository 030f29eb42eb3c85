"""The passes on `torch.export`'s graphs."""

import pytest
import torch
from support import pruned
from tiny_models import tiny
from torch import nn

import asp
from asp.compiler.lowering import lower
from asp.compiler.plan import Options


def lowered(model, *example, **options):
    with torch.no_grad():
        module = torch.export.export(model.eval(), example, **options).module()
    lower(module, [], Options("sparse"), is_for_inductor=False)
    module.graph.lint()
    calls = [str(node.target) for node in module.graph.nodes if node.op == "call_function"]
    return module, calls


@pytest.mark.parametrize("packs", [False, True])
@torch.no_grad()
def test_products_are_lowered_and_fused_with_dynamic_shapes(packs):
    layers = [nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Flatten()]
    model = pruned(nn.Sequential(*layers, nn.Linear(64, 32), nn.GELU("tanh"), nn.Linear(32, 16)))
    model[1].running_mean.normal_()
    shapes = ({0: torch.export.Dim("batch")},)
    module, calls = lowered(
        asp.pack(model) if packs else model, torch.randn(2, 16, 4, 4), dynamic_shapes=shapes
    )
    products = [each.split(".")[1] for each in calls if each.startswith("asp.")]
    assert products == ["packed_convolution", "packed_linear", "packed_linear"]
    assert not [each for each in calls if any(n in each for n in ("relu", "gelu", "norm"))]
    x = torch.randn(5, 16, 4, 4)
    torch.testing.assert_close(module(x), model(x))
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), model(x))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_a_language_model(kind):
    model, ids = Logits(pruned(tiny(kind))), torch.tensor([[3, 5, 7]])
    module, calls = lowered(model, ids)
    assert calls.count("asp.packed_linear.two_four") == len(asp.get_masks(model))
    torch.testing.assert_close(module(ids), model(ids), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_torchs_attention_is_opened():
    model = pruned(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    x = torch.randn(2, 5, 16)
    module, calls = lowered(model, x)
    assert calls.count("asp.packed_linear.two_four") == 4
    torch.testing.assert_close(module(x), model(x))
