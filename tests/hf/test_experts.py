"""Mixtures of experts, in each layout that transformers stacks them in."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import assert_same_state, pruned, rows, snapshot
from tiny_models import inputs_for, logits, tiny

import asp
from asp.hf import SparseAutoModel
from asp.inference.stack_views import ExpertMatrices
from asp.layers.experts import stacks_of

SHRUNK = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_architectures.py"))["shrunk"]
LAYOUTS = ["mixtral", "gpt_oss", "llama4_text", "jetmoe", "dbrx"]


def mixture(kind):
    config = SHRUNK(hf.AutoConfig.for_model(kind))
    config.num_hidden_layers, config.initializer_range = 1, 0.1
    if kind == "dbrx":
        config.attn_config.update({"rope_theta": 1e4, "clip_qkv": 8})
        config.ffn_config.update({"hidden_size": 64, "moe_num_experts": 3, "moe_top_k": 2})
    if kind == "jetmoe":
        config.kv_channels, config.num_attention_heads = 16, 8
    if kind == "gpt_oss":
        config.intermediate_size = 36  # an expert's outputs fill no whole panels
    if kind == "llama4_text":
        config.moe_layers = [0]
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    return hf.AutoModelForCausalLM.from_config(config).eval()


def stacks(model):
    found = [f"{n}.{own}" for n, each in model.named_modules() for own in stacks_of(each)]
    assert len(found) >= 2
    return found


@pytest.fixture
def never_unpacked(monkeypatch):
    monkeypatch.setattr(ExpertMatrices, "dense", lambda _: pytest.fail("a stack was unpacked"))


@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_expert_is_calibrated(kind):
    dense, ids = mixture(kind), torch.randint(2, 96, (2, 48, 32))
    plain = pruned(copy.deepcopy(dense), layers=stacks(dense))
    model = pruned(copy.deepcopy(dense), layers=stacks(dense), calibration=[ids[0]])
    found = [rows(model)[name] for name in stacks(model)]
    assert {(row["pattern"], row["fallback"]) for row in found} == {("2:4", None)}
    ours, theirs = (asp.compare(each, dense, [ids[1]]).divergence for each in (model, plain))
    assert ours < 0.9 * theirs


@pytest.mark.parametrize(
    ("kind", "implementation", "options"),
    [
        *((kind, None, {}) for kind in LAYOUTS),
        *((kind, how, {}) for kind in LAYOUTS[:2] for how in ("eager", "batched_mm")),
        ("gpt_oss", None, {"sparsity": 0.9}),
    ],
)
def test_packed_experts_run_on_the_kernels(never_unpacked, kind, implementation, options):
    model = pruned(mixture(kind), **options)
    if implementation:
        model.set_experts_implementation(implementation)
    names, state, masks, expected = (
        stacks(model),
        snapshot(model),
        asp.get_masks(model),
        logits(model),
    )
    classes, order = list(map(type, model.modules())), list(dict(model.named_parameters()))
    torch.testing.assert_close(logits(asp.pack(model)), expected, rtol=1e-4, atol=1e-4)
    assert all(rows(model)[name]["kernel"].startswith("sparse") for name in names)
    assert_same_state(asp.unpack(model), state)
    torch.testing.assert_close(asp.get_masks(model), masks)
    assert list(map(type, model.modules())) == classes
    assert list(dict(model.named_parameters())) == order


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_experts_save_and_load(never_unpacked, tmp_path, kind, weights):
    names = stacks(model := pruned(mixture(kind)))
    # One token leaves some experts without any calibration data.
    floats, batches = copy.deepcopy(model), [torch.tensor([[5]])] if weights == "int4" else None
    expected = logits(asp.quantize(model, weights, calibration=batches, layers=names))
    assert 0 < asp.compare(model, floats, [inputs_for(model)]).divergence < 1e-2
    asp.save_compressed(model, tmp_path)
    for loaded in (
        SparseAutoModel.from_pretrained(tmp_path),
        hf.AutoModelForCausalLM.from_pretrained(tmp_path),
        asp.load_compressed(floats, tmp_path),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(logits(loaded), expected)
        assert all(
            rows(loaded)[name]["kernel"].startswith(f"sparse 2:4 {weights}") for name in names
        )


def test_a_packed_stack_reads_as_its_values_and_refuses_training():
    model = pruned(tiny("mixtral"))
    weight = (experts := model.model.layers[0].mlp.experts).down_proj.detach().clone()
    asp.pack(model)
    assert torch.equal(experts.down_proj[-1].T + 0, weight[-1].T)
    assert torch.equal(experts.down_proj[:, 1], weight[:, 1])
    x = torch.randn(5, 64)
    torch.testing.assert_close(x @ experts.down_proj[1], x @ weight[1])  # along its outputs
    with pytest.raises(RuntimeError, match="unpack"):
        experts.down_proj[0].zero_()
    with pytest.raises(RuntimeError, match="unpack"):
        experts(x, torch.zeros(5, 1, dtype=torch.long), torch.ones(5, 1)).sum().backward()


def test_a_packed_state_dict_loads_also_if_its_stacks_are_not_packed():
    source, target = pruned(tiny("mixtral", 1)), asp.pack(pruned(tiny("mixtral")))
    whole = copy.deepcopy(source)
    asp.set_excluded_layers(source, "*.experts")
    for each in (source, whole):
        target.load_state_dict(asp.pack(each).state_dict())
        torch.testing.assert_close(logits(target), logits(each))


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_packed_experts_compile_into_one_graph(never_unpacked, kind):
    model = asp.quantize(pruned(mixture(kind)))
    fast = asp.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(logits(fast), logits(model), rtol=0, atol=2e-2)
