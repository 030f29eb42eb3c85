import collections
import dataclasses
import functools
import math
import threading
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import Call, assert_same_state, pruned, rows, snapshot
from torch import nn

import asp


class MyLinear(nn.Linear):
    pass


def is_two_of_four_along(weight, dim):
    return bool(((weight != 0).movedim(dim, -1).reshape(-1, 4).sum(dim=1) == 2).all())


@pytest.mark.parametrize("algo", [asp.MASK_1D, asp.MASK_2D_BEST])
@pytest.mark.parametrize(
    ("make", "input_dim"),
    [
        (lambda: MyLinear(8, 12), 1),
        (lambda: nn.Conv1d(8, 12, 3), 1),
        (lambda: nn.Conv2d(8, 12, 3), 1),
        (lambda: nn.Conv2d(8, 12, 3).to(memory_format=torch.channels_last), 1),
        (lambda: nn.Conv3d(8, 12, 2), 1),
        (lambda: nn.Conv2d(16, 8, 3, groups=2), 1),
        (lambda: nn.ConvTranspose1d(8, 12, 3), 0),
        (lambda: nn.ConvTranspose2d(16, 8, 3, groups=2), 0),
        (lambda: nn.ConvTranspose3d(8, 4, 2), 0),
        (lambda: transformers.pytorch_utils.Conv1D(12, 8), 0),
    ],
)
def test_groups_run_along_the_inputs(make, input_dim, algo):
    layer = pruned(make(), algo=algo)
    assert is_two_of_four_along(layer.weight, input_dim)
    assert is_two_of_four_along(layer.weight, 1 - input_dim) == (algo is asp.MASK_2D_BEST)


def test_attention_projections_packed_or_separate():
    assert list(asp.get_masks(pruned(nn.MultiheadAttention(8, 2)))) == [
        "in_proj_weight",
        "out_proj.weight",
    ]
    assert len(asp.get_masks(pruned(nn.MultiheadAttention(8, 2, kdim=4, vdim=12)))) == 4


@pytest.mark.parametrize("with_inputs", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "input_dim"),
    [
        (lambda x, w: F.linear(x, w), (12, 8), 1),
        (lambda x, w: F.linear(x, weight=w.to(torch.float32)), (12, 8), 1),
        (lambda x, w: x @ w, (8, 12), 0),
        (lambda x, w: x @ w.T, (12, 8), 1),
        (lambda x, w: x.mm(w.transpose(0, 1)), (12, 8), 1),
        (lambda x, w: torch.matmul(w, x.t()), (12, 8), 1),
        (lambda x, w: torch.addmm(x[:, :1], x, w), (8, 12), 0),
        (lambda x, w: F.conv1d(x[..., None], w), (12, 8, 1), 1),
        (lambda x, w: F.conv_transpose1d(x[..., None], w), (8, 12, 1), 0),
    ],
)
def test_the_graph_finds_bare_weights_and_their_input_dimension(
    function, shape, input_dim, with_inputs
):
    model = pruned(Call(function, shape), example_inputs=torch.ones(3, 8) if with_inputs else None)
    assert is_two_of_four_along(model.a, input_dim)
    assert rows(model)["a"]["found_by"] == "graph"


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_example_inputs_find_what_symbolic_tracing_cannot(wrap):
    model = Call(lambda x, w: F.linear(x, w) if x.dim() == 2 else x, (8, 8))
    with pytest.raises(ValueError, match="example_inputs"):
        asp.prune_model(model)
    assert rows(pruned(model, example_inputs=wrap(torch.ones(3, 8))))["a"]["density"] == 0.5


def test_a_model_that_cannot_be_captured_is_pruned_by_the_registry_and_says_so():
    model = nn.Sequential(nn.Linear(8, 8), Call(lambda x, w: x @ w if x.sum() > 0 else x, (8, 8)))
    with pytest.warns(UserWarning, match="could not be captured"):
        summary = asp.prune_model(model, example_inputs=torch.ones(3, 8))
    assert list(asp.get_masks(model)) == ["0.weight"]
    assert "Not seen in a linear or convolution: '1.a'" in str(summary)


@pytest.mark.parametrize("example_inputs", [None, torch.ones(3, 8)])
def test_tracing_leaves_nothing_behind(example_inputs):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm, self.seen = nn.Linear(8, 8), nn.BatchNorm1d(8), []
            self.w = nn.Parameter(torch.randn(8, 8))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls.add_(1)
            self.seen.append(1)
            return self.norm(self.fc(x)) @ self.w + torch.randn(8)

    model, hooked = Restless(), []
    model.fc.register_forward_hook(lambda *_: hooked.append(1))
    attributes, random_state = set(vars(model)), torch.get_rng_state()
    assert set(asp.get_masks(pruned(model, example_inputs=example_inputs))) == {"w", "fc.weight"}
    assert set(vars(model)) - attributes == {"_asp"}
    assert (model.calls, model.norm.num_batches_tracked, model.seen, hooked) == (0, 0, [], [])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_shared_weight_has_one_mask_and_stays_shared():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert list(asp.get_masks(pruned(model))) == ["0.weight"]
    assert model[1].weight is model[0].weight
    assert list(asp.get_masks(model[1])) == ["weight"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.weight_norm,
    ],
)
def test_a_computed_weight_is_skipped_with_the_reason(reparametrize):
    model = nn.Sequential(reparametrize(nn.Linear(8, 8)), nn.Linear(8, 8))
    before = snapshot(model[0])
    assert "parametrization" in rows(pruned(model))["0.weight"]["skipped"]
    assert_same_state(model[0], before)


def test_default_skips_have_reasons_and_layers_overrides_them():
    model = nn.ModuleDict(
        {
            "stem": nn.Conv2d(3, 8, 3),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8),
            "up": nn.ConvTranspose2d(12, 8, 3, groups=2),
            "embedding": nn.Embedding(8, 8),
            "tied": nn.Linear(8, 8),
            "lm_head": nn.Linear(8, 8),
            "lora_A": nn.ModuleDict({"default": nn.Linear(8, 4)}),
            "moe": nn.ModuleDict({"gate": nn.Linear(8, 4), "experts": nn.Linear(8, 8)}),
            "gate": nn.Linear(8, 8),
        }
    )
    model.tied.weight = model.embedding.weight
    assert {name: row["skipped"] for name, row in rows(pruned(model)).items()} == {
        "stem.weight": "its input dimension (3) is not divisible by 4",
        "depthwise.weight": "its input dimension (1) is too small for 2:4",
        "up.weight": "its input dimension (6) is not divisible by 4",
        "embedding.weight": "tied to an embedding",
        "lm_head.weight": "a language model's output head",
        "lora_A.default.weight": "a LoRA adapter",
        "moe.gate.weight": "a mixture-of-experts router",
        "moe.experts.weight": None,
        "gate.weight": None,
    }
    after = rows(pruned(model, layers=["stem", "lm_head"]))
    assert after["stem.weight"]["density"] == pytest.approx(2 / 3)
    assert after["lm_head.weight"]["density"] == 0.5
    assert after["moe.gate.weight"]["skipped"] == "a mixture-of-experts router"


@pytest.mark.parametrize("with_inputs", [False, True])
@pytest.mark.parametrize(("kind", "count"), [("gpt2", 4), ("llama", 7), ("distilbert", 7)])
def test_transformers_blocks_are_pruned_and_their_heads_are_not(kind, count, with_inputs):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=32)
    auto = (
        transformers.AutoModelForMaskedLM
        if kind == "distilbert"
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config)
    inputs = {"input_ids": torch.ones(1, 4, dtype=torch.long)} if with_inputs else None
    assert len(asp.get_masks(pruned(model, example_inputs=inputs))) == count
    assert not asp.check_sparsity(model.get_output_embeddings().weight)


@pytest.mark.parametrize("example_inputs", [None, torch.ones(3, 8)])
def test_tracing_leaves_nested_state_and_weights_alone(example_inputs):
    class Memory:
        last = None

    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.gain = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.ones(8))
            self.state = types.SimpleNamespace(last=0, slots=({"all": []}, Memory()))

        def forward(self, x):
            self.gain.data.mul_(2)
            self.state.last = self.state.slots[1].last = x @ self.w / math.sqrt(x.size(-1))
            self.state.slots[0]["all"].append(x)
            return self.state.last

    model = pruned(Streaming(), example_inputs=example_inputs)
    assert list(asp.get_masks(model)) == ["w"] and (model.gain == 1).all()
    assert (model.state.last, model.state.slots[0], model.state.slots[1].last) == (
        0,
        {"all": []},
        None,
    )


@pytest.mark.parametrize("example_inputs", [None, torch.ones(3, 8)])
def test_other_threads_run_their_models_during_a_trace(example_inputs):
    other, x, seen = nn.Sequential(nn.Linear(8, 8)), torch.ones(8), []

    def meanwhile():
        seen.append((other(x).tolist(), torch.compiler.is_compiling(), nn.Module.__call__))

    def forward(x, w):
        (thread := threading.Thread(target=meanwhile)).start()
        thread.join()
        return x @ w

    pruned(Call(forward, (8, 8)), example_inputs=example_inputs)
    meanwhile()
    assert len(seen) == 2 and seen[0] == seen[1]


def test_fixed_formulas_and_tiny_heads_are_skipped_unless_they_are_all():
    def build():
        sizes = {"body": 256, "head": 2, "classes": 3, "digits": 10}
        layers = nn.ModuleDict({name: nn.Linear(512, size) for name, size in sizes.items()})
        layers["bins"], layers["cosines"] = nn.Conv2d(16, 1, 1), nn.Linear(64, 64)
        places = torch.arange(64.0).double()
        layers.bins.weight.data.copy_(places[:16].view(1, 16, 1, 1))
        layers.cosines.weight.data.copy_((places[:, None] * (places + 0.5) * math.pi / 64).cos())
        layers.cosines.requires_grad_(False)
        layers["more"] = nn.Linear(512, 256)
        return layers

    for model in (build(), build().requires_grad_(False)):
        assert list(asp.get_masks(pruned(model))) == ["body.weight", "digits.weight", "more.weight"]
        assert rows(model)["cosines.weight"]["skipped"].startswith("a fixed formula")
        assert rows(model)["head.weight"]["skipped"].startswith("a tiny head")
    assert "head.weight" in asp.get_masks(pruned(model, layers="head"))
    assert rows(pruned(model))["head.weight"]["skipped"] is None
    assert asp.get_masks(pruned(build().head))


def test_a_tiny_head_that_is_named_or_pruned_already_gets_its_mask():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    assert len(asp.get_masks(pruned(model, distribution={"0": 0.5, "1": 0.5}))) == 2
    asp.remove_masks(model)
    assert len(asp.get_masks(pruned(model, sparsity=0.5, method="from_zeros"))) == 2


def test_frozen_weights_that_were_int8_are_no_formula():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 512)).requires_grad_(False)
    model[0].weight.copy_(torch.randint(-127, 128, (256, 256)) * 0.003)
    assert len(asp.get_masks(pruned(model))) == 2


def test_tracing_leaves_slots_named_tuples_and_a_decorated_forward_alone():
    class Streaming(nn.Linear):
        def forward(self, x):
            self.slots.last = self.named.held[0] = self.last = x @ self.weight
            return self.last

    model = Streaming(8, 8)
    model.last, model.named = 0, collections.namedtuple("Named", "held")([0])
    model.slots = dataclasses.make_dataclass("Slots", ["last"], slots=True)(0)
    model.forward = torch.autocast("cpu")(model.forward)
    asp.prune_model(nn.Sequential(model))
    assert (model.last, model.named.held, model.slots.last) == (0, [0], 0)


def test_a_table_that_a_trace_cached_serves_training():
    table = functools.cache(lambda: torch.arange(8.0).sin()[None])
    model = pruned(Call(lambda x, w: x @ w * table(), (8, 8)), example_inputs=torch.ones(3, 8))
    model(torch.ones(3, 8)).sum().backward()
    torch.testing.assert_close(next(model.parameters()).grad, 3 * table().expand(8, 8))
