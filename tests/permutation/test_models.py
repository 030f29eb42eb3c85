import copy
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import Call, assert_same_state, batch, mlp, pruned, snapshot, train
from tiny_models import inputs_for, logits, tiny
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import asp
from asp.pruning import permute


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(permute, "_MIN_WORK", 1e7)


def magnitude_kept(model, x=None):
    twin = pruned(copy.deepcopy(model), example_inputs=x)
    return sum(twin.get_parameter(name).abs().sum() for name in asp.get_masks(twin))


def reordered(model, x):
    """The parameters that move, having checked the outputs on another input."""
    other, before = torch.randn_like(x), snapshot(model.eval())
    expected = model(other)
    asp.permute_channels(model, x)
    torch.testing.assert_close(
        model(other), expected, atol=1e-4 * expected.abs().max().item(), rtol=0
    )
    return "".join(
        name for name, each in model.state_dict().items() if not torch.equal(each, before[name])
    )


def attention(x, a, b):
    q, k, v = (each.view(2, 5, 2, 8).transpose(1, 2) for each in F.linear(x, a).chunk(3, dim=-1))
    return F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), b)


def gated(x, a, b):
    gate, up = F.linear(x, a).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, b)


SQUARE, ROWS, IMAGES = (16, 16), (2, 5, 16), (2, 4, 6, 6)
MOVABLE = {
    "residual and norm": (
        lambda x, a, b, c, d: F.linear(F.layer_norm((h := x @ a) + (h @ b).relu(), [16], c), d),
        ROWS,
        [SQUARE, SQUARE, (16,), SQUARE],
    ),
    "concatenation": (
        lambda x, a, b, c: torch.cat([x @ a, x, x @ b], dim=-1) @ c,
        ROWS,
        [SQUARE, (16, 8), (40, 8)],
    ),
    "fused gate": (gated, ROWS, [(32, 16), SQUARE]),
    "fused attention": (attention, ROWS, [(48, 16), SQUARE]),
    "depthwise": (
        lambda x, a, b, c: F.conv2d(F.conv2d(F.conv2d(x, a), b, groups=16), c),
        IMAGES,
        [(16, 4, 1, 1), (16, 1, 3, 3), (8, 16, 1, 1)],
    ),
    "grouped": (
        lambda x, a, b: F.conv2d(F.conv2d(x, a), b, groups=2),
        IMAGES,
        [(16, 4, 1, 1), (8, 8, 3, 3)],
    ),
    "group norm, pooling": (
        lambda x, a, b, c: F.linear(
            F.adaptive_avg_pool2d(F.group_norm(F.conv2d(x, a), 2, b), 1).flatten(1), c
        ),
        IMAGES,
        [(16, 4, 3, 3), (16,), (8, 16)],
    ),
    "transposed": (
        lambda x, a, b: F.conv_transpose2d(F.conv_transpose2d(x, a), b),
        IMAGES,
        [(4, 16, 2, 2), (16, 4, 2, 2)],
    ),
}


@pytest.mark.parametrize("name", MOVABLE)
def test_channels_move_through(name):
    function, shape, shapes = MOVABLE[name]
    model = Call(function, *shapes)
    before = magnitude_kept(model, x := torch.randn(shape))
    assert reordered(model, x) == model.names
    assert magnitude_kept(model, x) > before


@pytest.mark.parametrize(
    "between",
    [
        lambda h: h.cumsum(-1),
        lambda h: h.roll(1, -1),
        lambda h: h * torch.arange(16),
        lambda h: h + h[..., :1],
        lambda h: h + h.flip(-1),
        lambda h: F.pad(h, (1, -1)),
        lambda h: F.avg_pool1d(h, 3, 1, 1),
        lambda h: h.view(2, 8, 10).softmax(-1).view(2, 5, 16),
        lambda h: h * h.argmax(-1, keepdim=True),
        lambda h: h.masked_fill(torch.arange(16) < 3, 0),
    ],
)
def test_an_op_that_depends_on_the_order_pins_its_channels_alone(between):
    model = Call(lambda x, a, b, c: (between(x @ a) @ b).relu() @ c, SQUARE, SQUARE, SQUARE)
    assert reordered(model, torch.randn(ROWS)) == "bc"


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_hugging_face_models_compute_the_same_and_keep_more(name):
    model, dense = tiny(name).train(), tiny(name)
    asp.permute_channels(model, inputs_for(model, seed=1))
    assert model.training
    torch.testing.assert_close(logits(model.eval()), logits(dense), atol=1e-5, rtol=1e-4)
    assert magnitude_kept(model) > magnitude_kept(dense)
    pairs = zip(model.parameters(), dense.parameters(), strict=True)
    assert all(not torch.equal(*pair) for pair in pairs if pair[0].dim() == 2 and len(pair[0]) > 2)


def test_batch_norm_statistics_follow():
    model = nn.Sequential(
        nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU(True), nn.Conv2d(16, 8, 3)
    )
    model(torch.randn(IMAGES))
    assert "running_var" in reordered(model, torch.randn(IMAGES))


def test_a_branch_that_was_not_traced_pins_channels_of_its_size():
    model = Call(
        lambda x, a, b, c, d: ((x @ a).relu() @ b).relu() @ c, (16, 24), (24, 32), (32, 8), (24, 3)
    )
    assert reordered(model, torch.randn(ROWS)) == "bc"


def test_a_pruned_model_keeps_its_masks():
    model = pruned(mlp())
    before = snapshot(model)
    with pytest.warns(UserWarning, match="no channel of Sequential was reordered"):
        asp.permute_channels(model, batch()[0])
    assert_same_state(model, before)


def test_a_live_optimizer_carries_on():
    outputs = []
    for is_permuted in (False, True):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        train(model, optimizer, 3)
        if is_permuted:
            asp.permute_channels(model, batch()[0])
        optimizer.step()  # on the old gradients
        train(model, optimizer, 3)
        outputs.append(model(batch()[0]))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("cls", [torch.optim.Adafactor, torch.optim.LBFGS])
def test_state_that_cannot_follow_is_refused(cls):
    model = mlp()
    train(model, optimizer := cls(model.parameters()), 1)
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"a live {type(optimizer).__name__}"):
        asp.permute_channels(model, batch()[0])
    assert_same_state(model, before)


def test_a_dependency_that_the_graph_hides_is_caught_and_undone():
    def unseen(h):
        with _disable_current_modes():
            return h.clone()

    model = Call(lambda x, a, b: (h := x @ a) @ b + unseen(h), SQUARE, SQUARE)
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="so it was undone"):
        asp.permute_channels(model, torch.randn(ROWS))
    assert_same_state(model, before)


def test_prune_model_permutes_by_magnitude_or_by_calibrated_score():
    x = torch.randn(64, 16)
    plain, moved = pruned(mlp()), pruned(mlp(), permute=True, example_inputs=x)
    assert moved[2].weight.abs().sum() > plain[2].weight.abs().sum()

    def dense():
        model = mlp()
        model[0].weight.data[:8] *= 30  # two whole groups of loud channels
        return model

    errors = [
        (
            pruned(dense(), method="wanda", calibration=[x], permute=each, layers="2")(x)
            - dense()(x)
        ).norm()
        for each in (False, True)
    ]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("kind", ["buffer", "attribute", "unsaved"])
def test_what_no_checkpoint_holds_keeps_its_order(kind):
    def build():
        model = Call(None, *[SQUARE] * 3)
        if kind == "attribute":
            model.table = torch.arange(16.0).sin()
        else:
            model.register_buffer("table", torch.arange(16.0).sin(), persistent=kind == "unsaved")
            model._keys_to_ignore_on_save = ["table"]
        model.forward = types.MethodType(
            lambda self, x: ((x @ self.a + self.table) @ self.b).relu() @ self.c, model
        )
        return model

    assert reordered(model := build(), torch.randn(ROWS)) == "bc"
    assert torch.equal(model.table, build().table)


def test_a_vision_language_model_takes_its_images():
    text = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={**text, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        text_config={**text, "num_hidden_layers": 1, "vocab_size": 32},
        image_token_index=1,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    ids = torch.tensor([[5, 1, 1, 1, 1, 7, 9]])
    traced, other = ({"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 8)} for _ in "ab")
    expected, before = model(**other).logits, magnitude_kept(model)
    asp.permute_channels(model, traced)
    torch.testing.assert_close(model(**other).logits, expected)
    assert magnitude_kept(model) > before


def test_the_check_allows_for_shorter_products(monkeypatch):
    before = [torch.randn(99)]
    after = [before[0] * 1.004]
    with pytest.raises(RuntimeError, match="undone"):
        permute._check_outputs_unchanged(mlp(), before, after)
    monkeypatch.setattr(torch.backends.mkldnn, "conv", types.SimpleNamespace(fp32_precision="tf32"))
    permute._check_outputs_unchanged(mlp(), before, after)


def test_a_hook_that_changes_an_output_is_part_of_the_model():
    model, x, scale = (
        Call(lambda x, a, b: x @ a @ b, SQUARE, SQUARE),
        torch.randn(ROWS),
        torch.rand(16),
    )
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), model)
    model[1].register_forward_hook(lambda module, args, output: output * scale)
    expected = model(x)
    asp.permute_channels(model, x)
    torch.testing.assert_close(model(x), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:no channel")
def test_a_plain_tensor_on_a_branch_not_taken_keeps_its_channels():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    model.table = torch.randn(32)
    assert reordered(model, torch.randn(ROWS)) == ""


@pytest.mark.filterwarnings("ignore:Sequential could not be captured")
def test_a_branch_on_listed_values_is_refused():
    model = nn.Sequential(
        nn.Linear(16, 16), Call(lambda x: x.roll(int(x.max().tolist() > 50), 1)), nn.Linear(16, 16)
    )
    with pytest.raises(ValueError, match="depends on the values"):
        asp.permute_channels(model, torch.randn(ROWS))
