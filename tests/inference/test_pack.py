import copy
import gc
import io
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import assert_on_masks, assert_same_state, pruned, rows, runs_sparse, snapshot
from torch import nn

import asp

GOLDEN = Path(__file__).parent / "golden"


class MyLinear(nn.Linear):
    def describe(self):
        return "mine"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network(seed=0, **options):
    torch.manual_seed(seed)
    layers = [MyLinear(128, 64), nn.ReLU(inplace=True), transformers.pytorch_utils.Conv1D(48, 64)]
    return pruned(nn.Sequential(*layers), **options).eval()


def packed_twin(model):
    return asp.pack(copy.deepcopy(model))


def through_file(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("options", [{}, {"n": 4, "m": 8}, {"sparsity": 0.9}])
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, through_file])
def test_outputs_stay_and_unpacking_restores_everything(options, duplicate):
    model, x = network(**options), torch.randn(2, 20, 128)
    packed = duplicate(packed_twin(model))
    torch.testing.assert_close(packed(x), model(x))
    assert packed[0].describe() == "mine"
    assert runs_sparse(packed) == ["0.weight", "2.weight"]
    assert [row["density"] for row in rows(packed).values()] == [
        row["density"] for row in rows(model).values()
    ]

    assert asp.unpack(packed) is packed
    assert list(map(type, packed)) == list(map(type, model))
    assert list(packed.state_dict()) == list(model.state_dict())
    assert_same_state(packed, snapshot(model))
    assert_on_masks(model, asp.get_masks(packed))


def test_only_the_packed_weights_are_held():
    layer = pruned(nn.Linear(768, 768, bias=False))
    with torch.no_grad():
        asp.compile(layer, kernels="sparse", backend="eager")(torch.ones(768))
    torch.compiler.reset()
    gc.collect()  # compiling can leave cycles that hold the weight; packing itself must leave none
    dense_bytes, storage = layer.weight.nbytes, weakref.ref(layer.weight.untyped_storage())
    asp.pack(asp.pack(layer))
    assert storage() is None
    assert asp.get_masks(layer) == {}
    assert (
        sum(each.nbytes for each in [*layer.parameters(), *layer.buffers()])
        == dense_bytes * 17 / 32
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(32, 16, 3, 2, 1), (2, 32, 7, 6)),
        (lambda: nn.Conv2d(32, 16, (2, 3), padding="same", bias=False), (32, 7, 6)),
        (lambda: nn.Conv2d(32, 16, 3, padding=1, padding_mode="circular"), (2, 32, 7, 6)),
        (lambda: nn.Conv1d(32, 16, 3, 2, 2, 2), (2, 32, 20)),
        (lambda: nn.Conv1d(32, 16, 2, padding="same"), (32, 20)),
    ],
)
def test_convolutions(make, shape, is_compiled):
    model, x = pruned(make()), torch.randn(shape)
    packed = packed_twin(model).to(memory_format=torch.channels_last)
    run = asp.compile(packed, backend="aot_eager", fullgraph=True) if is_compiled else packed
    torch.testing.assert_close(run(x), model(x))
    assert_same_state(asp.unpack(packed), snapshot(model))


@pytest.mark.parametrize(
    "compile", [lambda model: model, torch.compile, asp.compile(fullgraph=True)]
)
def test_it_runs_with_gradients_on_but_cannot_be_trained(compile):
    model, x = network(), torch.randn(5, 128)
    y = compile(packed_twin(model).train())(x)
    torch.testing.assert_close(y, model(x))
    with pytest.raises(RuntimeError, match=r"cannot be trained.*asp.unpack"):
        y.sum().backward()


def test_it_cannot_be_pruned_or_edited_or_run_in_other_dtypes():
    packed = asp.pack(network())
    with pytest.raises(ValueError, match=r"asp\.unpack"):
        asp.prune_model(packed)
    with pytest.raises(RuntimeError, match=r"asp\.unpack"):
        packed[0].weight.data.mul_(2)
    with pytest.raises(ValueError, match=r"\[2, 127\] does not fit the weight \[64, 128\]"):
        packed(torch.ones(2, 127))
    with pytest.raises(ValueError, match="float64"):
        packed.double()(torch.ones(128).double())


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.__setitem__(slice(32), 0),
        lambda weight: weight.data[3].zero_(),
        lambda weight: weight.T.chunk(2)[0].zero_(),
        lambda weight: setattr(weight, "data", torch.zeros(64, 128)),
        lambda weight: torch.mul(torch.ones(64, 128), 2, out=weight),
        lambda weight: torch._foreach_mul_([torch.ones(3), weight], 2),
        lambda weight: nn.init.kaiming_uniform_(weight),
    ],
)
def test_no_write_to_a_packed_weight_is_lost_in_silence(write):
    model = network()
    weight = packed_twin(model)[0].weight
    assert torch.equal(weight.T[3:9] + 0, model[0].weight.T[3:9])
    with pytest.raises(RuntimeError, match=r"asp\.unpack"):
        write(weight)


@pytest.mark.parametrize("value", [torch.zeros(64, 128), nn.Parameter(torch.zeros(64, 128))])
def test_nor_is_a_new_weight(value):
    with pytest.raises(RuntimeError, match=r"asp\.unpack"):
        packed_twin(network())[0].weight = value


@torch.no_grad()
def test_nor_is_a_write_in_compiled_code():
    model, layer = network(), packed_twin(network())[0]
    read = asp.compile(lambda: layer.weight * 2, backend="aot_eager", fullgraph=True)
    assert torch.equal(read(), model[0].weight * 2)
    with pytest.raises(RuntimeError, match=r"asp\.unpack"):
        asp.compile(lambda: layer.weight[3].mul_(2), backend="aot_eager")()


@pytest.mark.parametrize("calls", ["pack", "pack unpack", "made_late unpack"])
def test_an_optimizer_whose_parameters_were_replaced_refuses_to_step(calls):
    model = asp.pack(network()) if "made_late" in calls else network()
    optimizer = asp.decorate(torch.optim.SGD(model.parameters(), lr=0.1))
    for call in calls.removeprefix("made_late").split():
        getattr(asp, call)(model)
    with pytest.raises(RuntimeError, match="replaced parameters of this optimizer"):
        optimizer.step()
    asp.decorate(torch.optim.SGD(asp.unpack(model).parameters(), lr=0.1)).step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reflect_padding_under_autocast(dtype):
    model = pruned(nn.Conv2d(32, 16, 3, padding=1, padding_mode="reflect").to(dtype))
    x = torch.randn(1, 32, 8, 8).to(dtype)
    with torch.autocast("cpu"):
        torch.testing.assert_close(packed_twin(model)(x), model(x), atol=0.05, rtol=0.05)


def test_a_bias_that_is_no_parameter_and_an_input_by_keyword():
    model, x = network(), torch.randn(3, 64)
    del model[2].bias
    model[2].register_buffer("bias", torch.randn(48))
    torch.testing.assert_close(packed_twin(model)[2](x=x), model[2](x))


def test_kept_zeros_stay_kept_unless_the_masks_were_removed():
    model = network()
    model[0].weight.data[:40] = 0
    restored = asp.get_masks(asp.unpack(packed_twin(model).double()))
    torch.testing.assert_close(restored, asp.get_masks(model))
    asp.remove_masks(asp.pack(model))
    assert asp.get_masks(asp.unpack(model)) == {}


def test_part_of_a_packed_weight_is_not_loaded():
    packed, saved = asp.pack(network()), asp.pack(network(1)).state_dict()
    del saved["0.weight"]
    before = snapshot(packed[0])
    with pytest.raises(RuntimeError, match="not its values"):
        packed.load_state_dict(saved, strict=False)
    assert_same_state(packed[0], before)
    assert "0.weight" in packed.load_state_dict({}, strict=False).missing_keys


def test_16_bits_and_autocast():
    model, x = network(), torch.randn(3, 128)
    with torch.autocast("cpu"):
        torch.testing.assert_close(packed_twin(model)(x), model(x), atol=0.02, rtol=0.02)
    actual = packed_twin(model).bfloat16()(x.bfloat16())
    torch.testing.assert_close(actual, model.bfloat16()(x.bfloat16()), atol=0.01, rtol=0.02)


@pytest.mark.parametrize("saved", [{}, {"sparsity": 0.8}])
@pytest.mark.parametrize("loading", [{}, {"sparsity": 0.9}])
def test_a_state_dict_loads_into_any_packed_twin(saved, loading):
    source, target = network(1, **saved), asp.pack(network(2, **loading))
    target.load_state_dict(through_file(packed_twin(source).state_dict(), weights_only=True))
    x = torch.randn(30, 128)
    torch.testing.assert_close(target(x), source(x))
    assert all(row["valid"] for row in rows(asp.unpack(target)).values())


def test_packed_and_plain_checkpoints_do_not_mix_in_silence():
    with pytest.raises(RuntimeError, match="size mismatch"):
        network().load_state_dict(asp.pack(network()).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="Load it, then pack"):
        asp.pack(network()).load_state_dict(network().state_dict(), strict=False)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("0.weight_indices", lambda tensor: tensor + 64, "damaged"),
        ("0.weight_counts", lambda tensor: tensor + 1, "damaged"),
        ("0.weight_starts", lambda tensor: tensor * 2, "damaged"),
        ("0.weight", lambda tensor: tensor[1:], "damaged"),
        ("0.weight_layout", lambda tensor: tensor + 1, "version 2"),
    ],
)
def test_a_damaged_checkpoint_never_reaches_a_kernel(key, damage, message):
    packed, x = asp.pack(network(sparsity=0.8)), torch.randn(128)
    saved, before = snapshot(packed), packed(x)
    saved[key] = damage(saved[key])
    with pytest.raises(RuntimeError, match=f"0.weight: .*{message}"):
        packed.load_state_dict(saved)
    assert torch.equal(packed(x), before)


def test_layout_version_1_is_what_every_instruction_set_writes_and_reads(instruction_set):
    dense, stored = (
        safetensors.torch.load_file(GOLDEN / f"{name}_v1.safetensors")
        for name in ("dense", "packed")
    )
    model = nn.Sequential(nn.Linear(92, 30), nn.Linear(128, 16), nn.Conv2d(16, 16, 2))
    model.load_state_dict(dense)
    assert_same_state(asp.pack(model), stored)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_state_dict(stored)
    assert_same_state(asp.unpack(model), dense)


def test_what_cannot_be_packed_stays_with_its_reason_and_ties_survive():
    model = nn.Sequential(*(kind(64, 64) for kind in (nn.Linear, nn.Linear, Doubling, nn.Linear)))
    model[1].weight = model[0].weight
    asp.set_excluded_layers(pruned(model), ["3"])
    packed, x = packed_twin(model), torch.randn(64)
    torch.testing.assert_close(packed(x), model(x))
    reasons = [row["kernel_reason"] for row in rows(packed).values()]
    assert reasons[:2] == ["packed", "packed"]
    assert "plain Linear" in reasons[2]
    assert "excluded" in reasons[3]
    assert asp.unpack(packed)[0].weight is packed[1].weight


def test_a_dense_model_or_a_lost_pattern_raises_and_changes_nothing():
    with pytest.raises(ValueError, match=r"nothing to pack.*prune_model"):
        asp.pack(nn.Linear(64, 64))
    model = network()
    nn.init.normal_(model[2].weight)
    with pytest.raises(ValueError, match=r"'2\.weight' has lost"):
        asp.pack(model)
    assert type(model[0]) is MyLinear


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_runs_its_packed_linears():
    model = pruned(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 2)
    ).eval()
    packed, x = packed_twin(model), torch.randn(2, 5, 64)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        torch.testing.assert_close(
            *(each(x, src_key_padding_mask=padding) for each in (packed, model))
        )
        with torch.profiler.profile() as profile:
            packed(x)
    names = [event.name for event in profile.events()]
    assert (names.count("asp::packed_linear"), names.count("asp::unpacked")) == (4, 0)
    assert not asp.unpack(packed).layers[0]._forward_pre_hooks


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_generate(kind, is_compiled):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, d_ff=64, num_decoder_layers=1, decoder_start_token_id=0
    )
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = pruned(auto.from_config(config)).eval()
    packed = (
        asp.compile(packed_twin(model), backend="aot_eager") if is_compiled else packed_twin(model)
    )
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (
        each.generate(torch.tensor([[3, 5, 7]]), **options) for each in (packed, model)
    )
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shrink", [asp.pack, asp.quantize])
@pytest.mark.parametrize("pattern", [{"algo": asp.MASK_2D_BEST}, {"n": 1}, {"sparsity": 0.8}])
def test_a_state_dict_keeps_the_mask_also_where_kept_weights_are_zero(shrink, pattern):
    source = network(1, **pattern)
    source[0].weight.data[0] = 0
    masks, before = asp.get_masks(source), rows(source)
    target = network(2)
    asp.remove_masks(target)
    saved = safetensors.torch.load(safetensors.torch.save(shrink(source).state_dict()))
    shrink(target).load_state_dict(saved)
    torch.testing.assert_close(asp.get_masks(asp.unpack(target)), masks)
    for name, row in rows(target).items():
        assert (row["pattern"], row["algo"]) == (before[name]["pattern"], before[name]["algo"])


def test_mask_version_1_opens_and_a_state_dict_without_it_keeps_a_mask_that_fits():
    saved = safetensors.torch.load_file(GOLDEN / "masked_int8_v1.safetensors")
    expected = saved.pop("expected_mask")
    layer = asp.quantize(nn.Linear(64, 16))
    layer.load_state_dict(saved)
    del saved["weight_mask"]
    layer.load_state_dict(saved)
    assert torch.equal(asp.get_masks(asp.unpack(layer))["weight"], expected)
    assert not torch.equal(layer.weight != 0, expected)
