"""Each test runs on the doubles in cuda_doubles.py, and on a GPU where there is one."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import pruned, rows
from torch import nn

import asp
from asp.backends import autotune, cusparselt
from asp.backends import triton_mask as mask
from asp.ops.sparsify import masked
from asp.training import SemiSparseActivationLinear, SemiSparseLinear, semi_structured_sparsify

KERNEL = cusparselt.KERNEL
DTYPES = [torch.float16, torch.bfloat16]
on_doubles = pytest.mark.parametrize("gpu", ["doubles"], indirect=True)
on_cuda = pytest.mark.parametrize(
    "gpu", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


def assert_near(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).abs().max() <= 0.02 * expected.abs().max()


def sparsely(function, **options):
    return asp.compile(function, **{"kernels": "sparse", "backend": "aot_eager", **options})


def linear(gpu, inputs=64, outputs=48, **options):
    return pruned(nn.Linear(inputs, outputs).to(gpu.device, torch.float16), **options)


def randn(gpu, *shape, dtype=torch.float16):
    return torch.randn(shape).to(gpu.device, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(16, 32, 64), (1, 5, 12), (13, 16, 36)])
def test_any_shape_stride_and_alignment(gpu, dtype, is_flipped, tokens, outputs, inputs):
    def layouts(*shape):
        room = randn(gpu, 1 + 2 * shape[0] * shape[1], dtype=dtype)
        strides = [(shape[1], 1), (1, shape[0]), (2 * shape[1], 1), (2 * shape[1], 2)]
        return [room.as_strided(shape, each, offset) for each in strides for offset in (0, 1)]

    xs = [*layouts(tokens, inputs), randn(gpu, inputs, dtype=dtype).expand(tokens, inputs)]
    weights, biases = layouts(outputs, inputs), layouts(1, outputs)
    for at, x in enumerate(xs):
        weight, bias = weights[at - 1], biases[at - 1][0]
        weight *= asp.create_mask(weight)
        y = cusparselt.multiply(x, cusparselt.compress(weight), outputs, bias, is_flipped)
        assert y.is_contiguous()
        assert_near(y.T if is_flipped else y, F.linear(x, weight.contiguous(), bias))


@torch.no_grad()
def test_inference_compresses_once_and_follows_every_write(gpu):
    model, x = linear(gpu), randn(gpu, 2, 5, 64)
    compiled = sparsely(model)
    compiled(x)
    before = gpu.compress
    assert_near(compiled(x), model(x))
    assert (gpu.compress, rows(model)["weight"]["kernel"]) == (before, KERNEL)
    model.load_state_dict(linear(gpu).state_dict())
    assert_near(compiled(x), model(x))
    model.weight.data.mul_(3)
    assert_near(compiled(x), model(x))
    assert rows(model)["weight"]["kernel"] == KERNEL
    model.weight.data.normal_()
    with pytest.warns(UserWarning, match="lost its 2:4"):
        assert_near(compiled(x), model(x))
    assert rows(model)["weight"]["kernel"] == "dense"


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_1x1_convolution_is_a_linear(gpu, memory_format, stride):
    model = pruned(nn.Conv2d(32, 24, 1, stride), algo=asp.MASK_2D_BEST).to(
        gpu.device, torch.float16
    )
    x = randn(gpu, 2, 32, 5, 7).to(memory_format=memory_format).requires_grad_()
    actual, expected = sparsely(model)(x), model(x)
    assert actual.stride() == expected.stride()
    assert_near(actual, expected)
    grad, wanted = torch.randn_like(actual), [x, *model.parameters()]
    for pair in zip(
        *(torch.autograd.grad(y, wanted, grad) for y in (actual, expected)), strict=True
    ):
        assert_near(*pair)
    assert rows(model)["weight"]["kernel"] == rows(model)["weight"]["input_grad_kernel"] == KERNEL


@pytest.mark.parametrize("algo", [asp.MASK_1D, asp.MASK_2D_BEST])
def test_training_under_autocast(gpu, algo):
    model, x = linear(gpu, algo=algo).float(), randn(gpu, 9, 64).float().requires_grad_()
    optimizer = asp.decorate(torch.optim.SGD(model.parameters(), lr=0.1))
    compiled, kept = sparsely(model, sparse_weight_grad=True), asp.get_masks(model)["weight"]
    for _ in range(3):
        with torch.autocast(gpu.device, torch.bfloat16):
            expected = torch.autograd.grad(model(x).sum(), [x, model.weight])
            actual = torch.autograd.grad(
                compiled(x).sum(), [x, model.weight]
            )  # an expanded gradient
        assert_near(actual[0], expected[0])
        assert_near(actual[1], expected[1] * kept)
        model.weight.grad = actual[1]
        optimizer.step()
    row = rows(model)["weight"]
    assert row["kernel"] == KERNEL
    assert row["input_grad_kernel"] == (KERNEL if algo is asp.MASK_2D_BEST else "dense")


@pytest.mark.parametrize("cls", [SemiSparseLinear, SemiSparseActivationLinear])
@pytest.mark.parametrize("shape", [(32, 64), (3, 7, 36)])
def test_runtime_sparsity(gpu, cls, shape):
    layer = cls(shape[-1], 20).to(gpu.device, torch.float16)
    x = randn(gpu, *shape).requires_grad_()
    operands = [x, layer.weight]
    operands[cls is SemiSparseLinear] = semi_structured_sparsify(operands[cls is SemiSparseLinear])
    actual, expected = sparsely(layer, fullgraph=True)(x), F.linear(*operands, layer.bias)
    assert_near(actual, expected)
    grad, wanted, forward = torch.randn_like(actual), [x, *layer.parameters()], gpu.multiply
    for pair in zip(
        *(torch.autograd.grad(y, wanted, grad) for y in (actual, expected)), strict=True
    ):
        assert_near(*pair)
    assert gpu.multiply > forward > 0


def test_only_what_is_certainly_sparse_reaches_cusparselt(gpu):
    def written(x, weight):
        sparse = semi_structured_sparsify(weight)
        sparse += 1
        return F.linear(x, sparse)

    def transposed(x, weight):
        return x @ semi_structured_sparsify(weight).relu().T

    operands = randn(gpu, 8, 32), randn(gpu, 16, 32)
    assert_near(sparsely(written)(*operands), written(*operands))
    assert gpu.multiply == 0
    assert_near(sparsely(transposed)(*operands), transposed(*operands))
    assert gpu.multiply > 0


@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (lambda: pruned(nn.Linear(64, 48)), (8, 64), "torch.float32 on a GPU"),
        (lambda: pruned(nn.Linear(1024, 1024), 4, 8).half(), (8, 1024), "only 2:4"),
        (lambda: pruned(nn.Conv2d(16, 16, 3)).half(), (1, 16, 5, 5), "only 1x1"),
    ],
)
@torch.no_grad()
def test_what_has_no_kernel_stays_dense_with_the_reason(gpu, make, shape, reason):
    model = make().to(gpu.device)
    x = randn(gpu, *shape, dtype=model.weight.dtype)
    assert_near(sparsely(model, kernels="auto")(x), model(x))
    assert reason in rows(model)["weight"]["kernel_reason"]
    assert gpu.compress == gpu.multiply == 0


@on_doubles
@torch.no_grad()
def test_an_old_card_stays_dense(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(RuntimeError, match=r"this GPU has 7\.5"):
        sparsely(linear(gpu))(randn(gpu, 8, 64))


def _fail(*args, **kwargs):
    raise RuntimeError("CUDA error: operation not supported\nand more")


@pytest.mark.parametrize("reason", ["differs", "not supported"])
@torch.no_grad()
def test_a_wrong_or_failing_product_falls_back(gpu, monkeypatch, reason):
    right = torch._cslt_sparse_mm
    wrong = _fail if reason == "not supported" else lambda *a, **k: right(*a, **k).flip(0)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", wrong)
    model, x = linear(gpu), randn(gpu, 8, 64)
    with pytest.warns(UserWarning, match=reason):
        assert_near(sparsely(model)(x), model(x))
    assert reason in rows(model)["weight"]["kernel_reason"]


@on_doubles
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_refused_shape_runs_dense_and_the_others_sparse(gpu, dynamic):
    gpu.refuses = lambda m, k, n: n > 64 or m == 32
    model = nn.Sequential(linear(gpu, 64, 48), linear(gpu, 48, 32))
    compiled = sparsely(model, dynamic=dynamic)
    with pytest.warns(UserWarning, match="operation not supported"):
        for tokens, kernel in [(16, KERNEL), (200, "dense"), (24, KERNEL)]:
            x = randn(gpu, tokens, 64)
            assert_near(compiled(x), model(x))
            assert [row["kernel"] for row in rows(model).values()] == [kernel, "dense"]
    assert "not supported" in rows(model)["1.weight"]["kernel_reason"]


@on_doubles
@torch.no_grad()
def test_a_weight_that_cannot_be_compressed_runs_dense(gpu, monkeypatch):
    monkeypatch.setattr(torch, "_cslt_compress", _fail)
    model, x = linear(gpu), randn(gpu, 8, 64)
    with pytest.warns(UserWarning, match="not supported"):
        assert_near(sparsely(model)(x), model(x))


@torch.no_grad()
def test_a_write_to_one_entry_is_seen(gpu):
    model, x = linear(gpu), randn(gpu, 8, 64)
    compiled, kept = sparsely(model), model.weight[5].nonzero()[0]
    compiled(x)
    model.weight.data[5, kept] = 50
    assert_near(compiled(x), model(x))
    assert rows(model)["weight"]["kernel"] == KERNEL


@pytest.mark.parametrize(("cost", "kernel"), [(-0.5, KERNEL), (1, "dense")])
@torch.no_grad()
def test_the_faster_one_runs(gpu, monkeypatch, cost, kernel):
    ticks = iter(range(10**6))
    monkeypatch.setattr(autotune, "perf_counter", lambda: next(ticks) + cost * gpu.multiply)
    model = linear(gpu, 256, 256)
    sparsely(model, kernels="auto")(randn(gpu, 64, 256))
    assert rows(model)["weight"]["kernel"] == kernel
    assert "the speed of dense" in rows(model)["weight"]["kernel_reason"]


@torch.no_grad()
def test_an_overflow_decides_nothing(gpu):
    layer = SemiSparseLinear(256, 256).to(gpu.device, torch.float16)
    layer(randn(gpu, 64, 256) * torch.inf)
    assert "not checked" in rows(layer)["weight"]["kernel_reason"]
    layer(randn(gpu, 64, 256))
    assert "the speed of dense" in rows(layer)["weight"]["kernel_reason"]


@on_doubles
@torch.no_grad()
def test_nothing_is_compared_or_timed_during_capture(gpu):
    layer, gpu.is_capturing = SemiSparseLinear(256, 256).half(), True
    layer(randn(gpu, 64, 256))
    assert gpu.multiply == 0


@on_doubles
@torch.no_grad()
def test_a_replay_finds_the_new_weights_at_the_old_address(gpu, monkeypatch):
    model, x, calls = linear(gpu), randn(gpu, 8, 64), []
    multiply = cusparselt.multiply
    monkeypatch.setattr(cusparselt, "multiply", lambda *args: calls.append(args) or multiply(*args))

    def replaying(graph, inputs):
        def run(*args):
            if not gpu.is_capturing:
                graph(*args)
                gpu.is_capturing = True
                graph(*args)
                gpu.is_capturing, graph.forward = False, lambda *_: None
            return (multiply(*calls[-1]),)

        return run

    compiled = sparsely(model, backend=replaying)
    compiled(x)
    recorded = len(calls)
    model.load_state_dict(linear(gpu).state_dict())
    assert_near(compiled(x), model(x))
    assert len(calls) == recorded


@on_doubles
@torch.no_grad()
def test_a_captured_weight_outlives_its_mask_and_a_second_model(gpu, monkeypatch):
    model, x, used = linear(gpu), randn(gpu, 8, 64), []
    multiply = cusparselt.multiply
    monkeypatch.setattr(
        cusparselt, "multiply", lambda *args: used.append(weakref.ref(args[1])) or multiply(*args)
    )
    compiled = sparsely(model)
    compiled(x)
    captured = used[-1]
    for change in (lambda: sparsely(linear(gpu))(x), lambda: asp.remove_masks(model)):
        change()
        gc.collect()
        assert_near(compiled(x), model(x))
        assert used[-1]() is captured() is not None


@on_doubles
@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_a_failure_at_a_later_shape_falls_back(gpu, is_compiled):
    gpu.refuses = lambda m, k, n: n == 104
    layer = linear(gpu, 256, 256) if is_compiled else SemiSparseLinear(256, 256).half()
    run = sparsely(layer, dynamic=True)
    weight = layer.weight if is_compiled else masked(layer.weight)
    run(randn(gpu, 128, 256))
    with pytest.warns(UserWarning, match="operation not supported"):
        assert_near(run(x := randn(gpu, 104, 256)), F.linear(x, weight, layer.bias))
    assert "not supported" in rows(layer)["weight"]["kernel_reason"]


def test_triton_without_a_c_compiler_gives_way_once(monkeypatch):
    monkeypatch.setattr(mask, "_has_failed", False)
    monkeypatch.setattr(mask, "is_available", lambda: True)
    monkeypatch.setattr(mask, "masked", _fail)
    with pytest.warns(UserWarning, match="Triton failed") as caught:
        assert [mask.masked_if_possible(torch.ones(4, 4)) for _ in range(2)] == [None, None]
    assert len(caught) == 1


@on_cuda
@torch.no_grad()
def test_inference_under_cuda_graphs(gpu):
    model = nn.Sequential(linear(gpu, 256, 512), nn.GELU(), linear(gpu, 512, 256))
    compiled = asp.compile(model, kernels="sparse", mode="reduce-overhead")
    for step in range(8):
        if step == 5:
            model[0].load_state_dict(linear(gpu, 256, 512).state_dict())
        x, before = randn(gpu, 64, 256), gpu.multiply
        assert_near(compiled(x), model(x))
    assert gpu.multiply == before > 0  # the last call was a replay


@on_cuda
def test_training_under_cuda_graphs(gpu):
    model = nn.Sequential(linear(gpu, 256, 512, algo=asp.MASK_2D_BEST), SemiSparseLinear(512, 256))
    model = model.to(gpu.device, torch.float16)
    optimizer = asp.decorate(torch.optim.SGD(model.parameters(), lr=0.01))
    compiled = asp.compile(model, kernels="sparse", mode="reduce-overhead")
    for _ in range(6):
        twin, x, grad = copy.deepcopy(model), randn(gpu, 64, 256), randn(gpu, 64, 256)
        twin(x).backward(grad)
        compiled(x).backward(grad)
        for actual, expected in zip(model.parameters(), twin.parameters(), strict=True):
            assert_near(actual.grad, expected.grad)
        optimizer.step()
        optimizer.zero_grad()


def mask_cases():
    torch.manual_seed(0)
    odd = torch.randn(12, 16)
    odd[0, 0], odd[4:8, 4:8], odd[8:, :4], odd[8:, 4:8] = torch.nan, torch.inf, 0, 1e-30
    return [torch.randn(70, 37), torch.randn(16, 32).round().half(), torch.randn(1, 5).half(), odd]


@on_cuda
def test_the_triton_mask_is_the_cpus(gpu):
    for matrix in [*mask_cases(), torch.randn(512, 1024).bfloat16()]:
        actual = mask.masked(matrix.cuda()).cpu()
        torch.testing.assert_close(actual, masked(matrix), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not mask.is_available(), reason="needs Triton")
def test_the_triton_mask_is_the_cpus_in_the_interpreter(tmp_path):
    torch.save(mask_cases(), tmp_path / "cases.pt")
    code = "import sys, torch; from asp.backends.triton_mask import masked\n"
    code += "torch.save([masked(each) for each in torch.load(sys.argv[1])], sys.argv[1])"
    command = [sys.executable, "-c", code, tmp_path / "cases.pt"]
    subprocess.run(command, check=True, env={**os.environ, "TRITON_INTERPRET": "1"})
    expected = [masked(each) for each in mask_cases()]
    actual = torch.load(tmp_path / "cases.pt")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not mask.is_available(), reason="needs Triton")
@pytest.mark.parametrize(("capability", "dtype"), [(80, "fp16"), (90, "bf16")])
def test_the_triton_mask_compiles(capability, dtype):
    import triton

    from asp.backends.triton_mask_kernel import keep_best

    signature = {"source": f"*{dtype}", "result": f"*{dtype}", "rows": "i32", "columns": "i32"}
    source = triton.compiler.ASTSource(
        keep_best, {**signature, "TILES": "constexpr"}, {"TILES": mask.TILES_PER_PROGRAM}
    )
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    assert f"sm_{capability}" in triton.compile(source, target).asm["ptx"]
