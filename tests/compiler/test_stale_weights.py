"""No write, by any route, leaves a compiled model on its old weights."""

import gc
import threading
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Recorder, pruned, rows, runs_sparse
from torch import nn

import asp
from asp.backends import autotune
from asp.compiler import packed_copies


def forced(model, backend="aot_eager", **options):
    return asp.compile(model, kernels="sparse", backend=backend, **options)


def kept_place(layer, number=0):
    places = layer.weight.detach().nonzero()
    return tuple(places[number % len(places)].tolist())


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


WRITES = {
    "data": lambda weight, at: weight.data.__setitem__(at, weight[at] + 1),
    "numpy": lambda weight, at: np.add.at(weight.detach().numpy(), at, 1),
    "out=": lambda weight, at: torch.add(weight[at], 1, out=weight.data[at]),
    "foreach": lambda weight, at: torch._foreach_add_([weight.data[at]], 1),
    "bytes": lambda weight, at: weight.data.view(torch.int32)[at].add_(1 << 23),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("route", WRITES)
def test_a_write_to_any_one_entry_is_seen(route, mode):
    with mode():
        layer, x = pruned(nn.Linear(200, 90)), torch.randn(3, 200)
        compiled = forced(layer)

    @given(st.integers(0, 10**6))
    def write_and_compare(number):
        with mode():
            before = compiled(x)
            WRITES[route](layer.weight, kept_place(layer, number))
            torch.testing.assert_close(compiled(x), layer(x))
            assert not torch.equal(compiled(x), before)

    write_and_compare()
    assert runs_sparse(layer) == ["weight"]


def share_with_numpy(layer):
    return torch.from_numpy(layer.weight.detach().numpy())


def share_through_dlpack(layer):
    return torch.from_dlpack(layer.weight.detach())


def share_a_view_through_dlpack(layer):
    return torch.from_dlpack(layer.weight.requires_grad_(False).T).T


def share_the_parameter_through_dlpack(layer):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight))


def take_from_numpy(layer):
    array = layer.weight.detach().clone().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    return torch.from_numpy(array)


def share_with_processes(layer):
    return torch.from_numpy(layer.share_memory().weight.detach().numpy())


@pytest.mark.parametrize("is_compiled_first", [False, True])
@pytest.mark.parametrize(
    "share",
    [
        share_with_numpy,
        take_from_numpy,
        share_with_processes,
        share_through_dlpack,
        share_a_view_through_dlpack,
        share_the_parameter_through_dlpack,
    ],
)
def test_memory_that_others_can_write_is_packed_on_every_call(share, is_compiled_first, packings):
    layer, x = pruned(nn.Linear(64, 32)), torch.randn(3, 64)
    compiled = forced(layer)
    if is_compiled_first:
        compiled(x)
    theirs = share(layer)
    for number in range(3):
        theirs[kept_place(layer, number)] += 1
        before = len(packings)
        torch.testing.assert_close(compiled(x), layer(x))
    assert len(packings) == before + 1
    assert runs_sparse(layer) == ["weight"]
    assert "packed anew for every call" in rows(layer)["weight"]["kernel_reason"]


@pytest.mark.parametrize("share", [share_with_numpy, take_from_numpy, share_with_processes])
def test_memory_that_others_can_write_is_named_where_it_makes_a_layer_dense(
    share, monkeypatch, untuned
):
    shared, own = (pruned(nn.Linear(256, 256)) for _ in range(2))
    theirs, x = share(shared), torch.randn(16, 256)
    for layer, speed_up in ((shared, 0.1), (own, 2.0)):
        monkeypatch.setattr(autotune, "_measure", lambda *_, found=speed_up: (found, True))
        with torch.no_grad():
            torch.testing.assert_close(asp.compile(layer, backend="eager")(x), layer(x))
    del theirs  # the decision outlives its cause
    assert runs_sparse(shared) == []
    assert "shared with NumPy" in rows(shared)["weight"]["kernel_reason"]
    assert runs_sparse(own) == ["weight"]


def hold_a_graph(layer):
    with torch.enable_grad():
        return layer(torch.ones(3, 64, requires_grad=True))


@pytest.mark.parametrize("hold", [nn.Module.state_dict, lambda m: m.weight[1:], hold_a_graph])
def test_an_alias_inside_torch_costs_no_packing_and_hides_no_export(hold, packings):
    layer, x = pruned(nn.Linear(64, 32)), torch.randn(3, 64)
    held, compiled = hold(layer), forced(layer)
    for _ in range(3):
        compiled(x)
    assert len(packings) == 1
    theirs = torch.from_dlpack(held["weight"] if isinstance(held, dict) else layer.weight.detach())
    for _ in range(2):
        theirs.mul_(2)
        torch.testing.assert_close(compiled(x), layer(x))
    del theirs
    before = len(packings)
    for _ in range(3):
        compiled(x)
    assert len(packings) == before + 1


def test_state_dicts_taken_during_training_cost_no_packing_later(packings):
    layer = pruned(nn.Linear(64, 32))
    optimizer, x = torch.optim.SGD(layer.parameters()), torch.randn(3, 64)
    for _ in range(10):
        layer.weight.grad, best = torch.ones(32, 64), layer.state_dict()
        optimizer.step()
    compiled = forced(layer)
    for _ in range(3):
        compiled(x)
    assert best and len(packings) == 1


@pytest.mark.parametrize("writer", ["safetensors", "torch"])
def test_weights_mapped_from_a_file_are_packed_once(writer, packings, tmp_path):
    saved, file, x = pruned(nn.Linear(64, 32)).state_dict(), tmp_path / "file", torch.randn(3, 64)
    (safetensors.torch.save_file if writer == "safetensors" else torch.save)(saved, file)
    layer = nn.Linear(64, 32)
    layer.load_state_dict(
        safetensors.torch.load_file(file)
        if writer == "safetensors"
        else torch.load(file, mmap=True),
        assign=True,
    )
    compiled = forced(layer)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), layer(x))
    assert len(packings) == 1
    layer.weight.data[kept_place(layer)] += 1
    torch.testing.assert_close(compiled(x), layer(x))
    assert rows(layer)["weight"]["kernel_reason"] == 'forced by kernels="sparse"'


def test_a_weight_that_inductor_also_reads_is_packed_once(packings):
    layer, ids = pruned(nn.Linear(64, 32)), torch.tensor([3, 5])
    compiled = forced(lambda ids: layer(F.embedding(ids, layer.weight).tanh()), "inductor")
    for _ in range(3):
        compiled(ids)
    assert len(packings) == 1
    layer.weight.data[kept_place(layer)] += 1
    torch.testing.assert_close(compiled(ids), layer(layer.weight[ids].tanh()))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data[3].mul_(2),
        lambda weight: torch._foreach_mul_([weight], 2),
        lambda weight: torch.mul(weight, 2, out=weight),
    ],
)
def test_a_write_inside_the_graph_comes_before_the_product(write):
    layer, x = pruned(nn.Linear(16, 8), with_mask=False).requires_grad_(False), torch.randn(2, 16)
    compiled = forced(lambda x: (write(layer.weight), layer(x))[1])
    for _ in range(2):
        torch.testing.assert_close(compiled(x), layer(x))


def test_a_buffer_that_starts_as_zeros_is_no_weight():
    holder, recorder, x = nn.Module(), Recorder(), torch.randn(4, 64)
    holder.register_buffer("bank", torch.zeros(32, 64))
    compiled = forced(lambda x: F.linear(x, holder.bank), recorder)
    for row in range(3):
        holder.bank.data[row] = 1
        torch.testing.assert_close(compiled(x), x @ holder.bank.T)
    assert recorder.asp_ops() == []


def test_a_packed_copy_goes_with_its_weight():
    layer = pruned(nn.Linear(64, 32))
    forced(layer, "eager")(torch.ones(64))
    (copy,) = (each for each in packed_copies._copies[layer.weight].values() if each.is_needed)
    values = weakref.ref(copy.current(layer.weight).packed.tensors[0].untyped_storage())
    layer.weight = nn.Parameter(torch.ones(32, 64))
    gc.collect()
    assert values() is None


def test_threads_that_share_a_graph_each_get_their_own_models_weights():
    layers, x, results = [pruned(nn.Linear(64, 32)) for _ in range(4)], torch.randn(3, 64), []
    compiled = [forced(layer) for layer in layers]
    expected = [each(x) for each in compiled]

    @torch.no_grad()
    def call(at):
        results.extend(torch.equal(compiled[at](x), expected[at]) for _ in range(300))

    threads = [threading.Thread(target=call, args=[at]) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 1200


def test_skipping_torchs_guards_does_not_skip_the_weights():
    layer, x = pruned(nn.Linear(64, 32)), torch.randn(3, 64)
    compiled = forced(layer)
    compiled(x)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        layer.weight.data[kept_place(layer)] += 1
        torch.testing.assert_close(compiled(x), layer(x))


def test_assigned_parameters_keep_their_masks():
    with torch.enable_grad():
        layer, x = pruned(nn.Linear(64, 64)), torch.randn(8, 64)
        compiled = forced(layer, sparse_weight_grad=True)
        compiled(x).sum().backward()
        layer.load_state_dict(
            {k: each.clone() for k, each in layer.state_dict().items()}, assign=True
        )
        compiled(x).sum().backward()
    assert torch.equal(layer.weight.grad != 0, asp.get_masks(layer)["weight"])
