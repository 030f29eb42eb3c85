import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import Call, Recorder, mlp, pruned, rows, runs_sparse
from torch import nn
from torch.utils.checkpoint import checkpoint

import asp
from asp._compat.dynamo import TAKES_RECOMPILE_LIMIT


def forced(model, backend="aot_eager", **options):
    return asp.compile(model, kernels="sparse", backend=backend, fullgraph=True, **options)


def assert_same_outputs_and_gradients(model, x, **options):
    results = []
    for run in (model, forced(model, **options)):
        x = x.detach().requires_grad_()
        y = run(x)
        results.append((y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])))
        with torch.no_grad():
            results[-1] += (run(x),)
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
    assert results[1][0].stride() == results[0][0].stride() or not results[0][0].numel()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.linear(x, w), [(7, 12)]),
        (lambda x, w, b: F.linear(input=x, weight=w, bias=b), [(7, 12), (7,)]),
        (lambda x, w, b: F.linear(x, w, b), [(7, 12), ()]),
        (lambda x, w: x @ w, [(12, 7)]),
        (lambda x, w: x[0] @ w, [(12, 7)]),
        (lambda x, w: x.expand(2, 5, 12).matmul(w.T), [(7, 12)]),
        (lambda x, w: torch.mm(x, w.t()), [(7, 12)]),
        (lambda x, w: w @ x.T, [(7, 12)]),
        (lambda x, w: w @ x[0], [(7, 12)]),
        (lambda x, w: w @ x.T.repeat(3, 1, 1), [(7, 12)]),
        (lambda x, w, b: torch.addmm(b, x, w), [(12, 7), (7,)]),
        (lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=-2), [(12, 7), (5, 1)]),
        (lambda x, w, b: b.addmm(w, x.T), [(5, 12), (5,)]),
        (lambda x, w: F.linear(x, w.to(x.dtype)), [(7, 12)]),
        (lambda x, w: F.linear(x, w) * F.linear(x, w[3:4]), [(7, 12)]),
    ],
)
def test_each_spelling_of_a_product(function, shapes):
    x = torch.randn(5, 12)
    model = pruned(Call(function, *shapes), example_inputs=x)
    assert_same_outputs_and_gradients(model, x)
    assert runs_sparse(model) == ["a"]


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: torch.randn(10),
        lambda: torch.randn(2, 3, 17, 10),
        lambda: torch.randn(10, 70).T,
        lambda: torch.randn(4, 6, 20)[:, 1:, ::2].transpose(0, 1),
        lambda: torch.randn(1, 10).expand(20, 10),
        lambda: torch.randn(3, 0, 10),
    ],
)
def test_any_input_and_a_ragged_weight(make_input):
    model = pruned(nn.Sequential(nn.Linear(10, 19)), layers="0")
    assert_same_outputs_and_gradients(model, make_input())


@pytest.mark.parametrize(
    "options", [{"n": 1}, {"n": 3}, {"n": 4, "m": 8}, {"sparsity": 0.9}, {"sparsity": 0.1}]
)
def test_other_patterns_have_a_kernel_of_their_own(options):
    model = pruned(mlp(), **options)
    assert_same_outputs_and_gradients(model, torch.randn(20, 16))
    assert rows(model)["0.weight"]["kernel"].startswith("sparse general")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("by_autocast", [False, True])
def test_16_bit_weights_and_autocast(dtype, by_autocast):
    model, x = pruned(nn.Linear(16, 8)), torch.randn(5, 16)
    if not by_autocast:
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=by_autocast):
        outputs = [run(x) for run in (model, forced(model))]
    gradients = [torch.autograd.grad(y.sum(), list(model.parameters())) for y in outputs]
    torch.testing.assert_close(
        (outputs[1], gradients[1]), (outputs[0], gradients[0]), atol=0.02, rtol=0.02
    )
    assert runs_sparse(model) == ["weight"]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape", "memory_format"),
    [
        (lambda: nn.Conv2d(8, 6, 1), (2, 8, 5, 7), torch.contiguous_format),
        (lambda: nn.Conv2d(8, 6, 3, 2, 1, bias=False), (2, 8, 9, 7), torch.channels_last),
        (lambda: nn.Conv2d(8, 6, (2, 3), padding="same", dilation=(1, 2)), (2, 8, 5, 7), None),
        (lambda: nn.Conv2d(8, 6, 3, padding=1, padding_mode="reflect"), (8, 5, 7), None),
        (lambda: nn.Conv1d(8, 6, 3, 2, 2, 2), (2, 8, 30), None),
        (lambda: nn.Conv1d(8, 6, 4, padding="same"), (8, 30), None),
        (lambda: nn.Conv1d(8, 6, 2, padding="valid"), (1, 8, 9), None),
    ],
)
def test_convolutions(make, shape, memory_format):
    model, x = pruned(make()), torch.randn(shape)
    assert_same_outputs_and_gradients(
        model, x.to(memory_format=memory_format or torch.contiguous_format)
    )
    assert runs_sparse(model) == ["weight"]


def test_one_dynamic_graph_serves_every_token_count_through_inductor(packings):
    model = pruned(nn.Sequential(mlp(), transformers.pytorch_utils.Conv1D(5, 8)))
    compiled = forced(model, "inductor", dynamic=True)
    with torch.no_grad():
        compiled(torch.randn(2, 3, 16))
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in (torch.randn(3, 2, 16), torch.randn(5, 77, 16)):
                torch.testing.assert_close(compiled(x), model(x))
    assert len(runs_sparse(model)) == len(packings) == 3


def test_a_large_dense_head_reads_its_weight_in_inductors_loop_for_one_token():
    model = pruned(nn.Sequential(nn.Linear(16, 512), nn.Linear(512, 8200)), layers="0")
    compiled, x = forced(model, "inductor"), torch.randn(1, 1, 16)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        with torch.profiler.profile() as profile:
            compiled(x)
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}
    assert runs_sparse(model) == ["0.weight"]


def test_the_backend_is_registered_by_name():
    model, x = mlp(), torch.randn(2, 16)
    with torch.no_grad():
        compiled = torch.compile(pruned(model), backend="asp", options={"epilogue_fusion": False})
        torch.testing.assert_close(compiled(x), model(x))
    assert rows(model)["0.weight"]["kernel"] == "dense"


def test_activation_checkpointing():
    model = pruned(nn.Sequential(mlp()))
    model.forward = lambda x: checkpoint(model[0], x, use_reentrant=False)
    assert_same_outputs_and_gradients(model, torch.randn(5, 16))
    assert len(runs_sparse(model)) == 2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("norm_first", "mask"), [(False, None), (True, "padding"), (False, "causal"), (True, "both")]
)
def test_torchs_encoder_layer(training, norm_first, mask):
    model = nn.TransformerEncoderLayer(
        16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=norm_first
    )
    x, options = torch.randn(2, 5, 16), {}
    if mask in ("padding", "both"):
        options["src_key_padding_mask"] = torch.arange(5) >= torch.tensor([[5], [3]])
    if mask in ("causal", "both"):
        options["src_mask"] = torch.ones(5, 5).triu(1).bool()
    with torch.set_grad_enabled(training):
        # Before 2.13, torch cannot trace its own fused layer with dynamic shapes.
        dynamic = mask == "padding" and (training or torch.__version__ >= "2.13")
        compiled = forced(pruned(model.train(training)), dynamic=dynamic)
        torch.testing.assert_close(compiled(x, **options), model(x, **options))
    assert len(runs_sparse(model)) == 4


@pytest.mark.parametrize("is_cross", [False, True])
def test_torchs_attention_with_its_weights_and_gradients(is_cross):
    attention = pruned(nn.MultiheadAttention(16, 2, batch_first=True)).eval()
    memory = torch.randn(2, 7, 16)
    model = nn.Sequential(attention)

    def forward(x):
        output, weights = attention(x, *[memory if is_cross else x] * 2)
        return torch.cat([output, weights], dim=-1)

    model.forward = forward
    assert_same_outputs_and_gradients(model, torch.randn(2, 5, 16))
    assert len(runs_sparse(model)) == 2


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_generate_runs_sparse_and_leaves_the_model_alone(kind):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 32}
    extra = (
        {"intermediate_size": 32}
        if kind == "llama"
        else {"d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    )
    auto = (
        transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModelForSeq2SeqLM
    )
    model = pruned(
        auto.from_config(transformers.AutoConfig.for_model(kind, **sizes, **extra))
    ).eval()
    prompt, options = torch.tensor([[3, 5, 7]]), {"max_new_tokens": 3, "min_new_tokens": 3}
    compiled = copy.deepcopy(asp.compile(model, kernels="sparse", backend="eager"))
    assert torch.equal(compiled.generate(prompt, **options), model.generate(prompt, **options))
    assert runs_sparse(compiled) == list(asp.get_masks(model))
    assert "forward" not in vars(compiled._orig_mod)


@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (lambda: nn.Conv2d(8, 8, 1, groups=2), (1, 8, 2, 2), "grouped"),
        (lambda: nn.ConvTranspose2d(8, 8, 1), (1, 8, 2, 2), "transposed"),
        (lambda: nn.Conv3d(8, 8, 1), (1, 8, 2, 2, 2), "3D"),
        (lambda: nn.Linear(8, 8).double(), (1, 8), "float64"),
        (lambda: Call(lambda x, w: torch.einsum("bi,oi->bo", x, w), (8, 8)), (1, 8), "einsum"),
    ],
)
def test_a_layer_without_a_kernel_raises_if_forced_and_is_explained_if_not(make, shape, reason):
    asp.add_supported_layer(Call, weights={"a": 1})
    model = pruned(make())
    x = torch.randn(shape).to(next(model.parameters()).dtype)
    with pytest.raises(RuntimeError, match=f"cannot run sparse: .*{reason}"):
        forced(model)(x)
    torch.testing.assert_close(asp.compile(model, backend="eager")(x), model(x))
    (row,) = rows(model).values()
    assert row["kernel"] == "dense"
    assert reason in row["kernel_reason"]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return None, None


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda layer, x: torch.func.grad(lambda x: layer(x).sum())(x), "torch.func"),
        (lambda layer, x: torch.func.jvp(layer, (x,), (x,)), "torch.func"),
        (lambda layer, x: torch.cond(x.sum() > 0, lambda x: layer(x), torch.sin, (x,)), "cond"),
        (lambda layer, x: Product.apply(x, layer.weight), "autograd_function"),
        (lambda layer, x: F.linear(x, layer.weight * 2), "changes the weight"),
    ],
)
def test_unusual_uses_stay_dense_with_the_reason(use, reason):
    layer, x = pruned(nn.Linear(8, 8)), torch.rand(4, 8)
    actual = asp.compile(lambda x: use(layer, x), backend="aot_eager")(x)
    torch.testing.assert_close(actual, use(layer, x))
    assert reason in rows(layer)["weight"]["kernel_reason"]


def test_a_jagged_input_stays_dense():
    layer = pruned(nn.Linear(8, 8))
    x = torch.nested.nested_tensor([torch.rand(2, 8), torch.rand(3, 8)], layout=torch.jagged)
    torch.testing.assert_close(asp.compile(layer, backend="eager")(x).values(), layer(x).values())
    assert "nested" in rows(layer)["weight"]["kernel_reason"]


@pytest.mark.skipif(not TAKES_RECOMPILE_LIMIT, reason="this torch has one limit for all")
def test_many_models_of_one_class_all_run_sparse():
    for width in range(4, 52, 4):
        model = pruned(mlp(width=width))
        asp.compile(model, kernels="sparse", backend="eager")(torch.ones(16))
        assert len(runs_sparse(model)) == 2


def test_dense_turns_the_kernels_off():
    model, recorder = pruned(mlp()), Recorder()
    asp.compile(model, kernels="dense", backend=recorder)(torch.ones(16))
    assert recorder.asp_ops() == []
    assert "turned off" in rows(model)["0.weight"]["kernel_reason"]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"'fast'.*'sparse'"):
        asp.compile(mlp(), kernels="fast")
    with pytest.raises(TypeError, match="got str"):
        asp.compile("model")
