"""How batches go through a model: each in a pass of its own, and in time linear in depth."""

import collections
import copy
import dataclasses
import threading
import types

import pytest
import torch
from support import assert_same_state, pruned, snapshot
from tiny_models import inputs_for, tiny
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import asp
from asp.calibration import activation_cache, spool
from asp.calibration.batches import read_batches
from asp.pruning import calibrated


def batches(count=6, rows=24):
    mixing = torch.randn(16, 16)
    return [torch.randn(rows, 16) @ mixing for _ in range(count)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Wired(nn.Module):
    def __init__(self, wiring, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.wiring = nn.ModuleList(Block() for _ in range(depth)), wiring
        self.kept = types.SimpleNamespace()
        self.blocks[0].up.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.kept.output = self.noted = output

    def forward(self, x):
        outputs = []
        for at, block in enumerate(self.blocks):
            x = block(x)
            outputs.append(x)
            x = self.wiring(self, at, x, outputs)
        return x


WIRINGS = {
    "plain": lambda self, at, x, outputs: x,
    "between blocks": lambda self, at, x, outputs: x.tanh() * 2,
    "in place": lambda self, at, x, outputs: x.mul_(0.5),
    "skip": lambda self, at, x, outputs: x + outputs[0] if at == 2 else x,
    "skip for some": lambda self, at, x, outputs: x + outputs[0] if at == 2 and len(x) == 9 else x,
    "hook's object": lambda self, at, x, outputs: x + self.kept.output if at == 2 else x,
    "hook's attribute": lambda self, at, x, outputs: x + self.noted if at == 2 else x,
    "random": lambda self, at, x, outputs: x + torch.randn_like(x),
}


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
@pytest.mark.parametrize("name", WIRINGS)
def test_skipping_finished_calls_changes_nothing(name, method, monkeypatch):
    data, model, expected = [*batches(), *batches(1, 9)], Wired(WIRINGS[name]), Wired(WIRINGS[name])
    state = torch.get_rng_state()
    asp.prune_model(model, method=method, calibration=data)
    monkeypatch.setattr(activation_cache, "_blocks", lambda model: ())
    asp.prune_model(expected, method=method, calibration=data)
    assert_same_state(model, snapshot(expected))
    assert torch.equal(torch.get_rng_state(), state)
    assert not any({"forward", "noted"} & set(vars(each)) for each in model.modules())


@pytest.mark.parametrize("name", ["plain", "between blocks", "skip"])
def test_no_layer_runs_more_often_in_a_deeper_model(name):
    most = []
    for depth in (4, 12):
        model, calls = Wired(WIRINGS[name], depth), collections.Counter()
        for block in model.blocks:
            block.up.register_forward_pre_hook(lambda layer, _, calls=calls: calls.update([layer]))
        asp.prune_model(model, calibration=batches())
        most.append(max(calls.values()))
    assert most[0] == most[1]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit"])
def test_a_transformer_keeps_skipping_and_holds_few_activations(name, monkeypatch):
    held, keep = [], activation_cache.ActivationCache._store

    def counting(self, outputs, *more):
        keep(self, outputs, *more)
        held.append(sum(len(each.live) for each in outputs.values()))

    monkeypatch.setattr(activation_cache.ActivationCache, "_store", counting)
    monkeypatch.setattr(
        activation_cache.ActivationCache,
        "turn_off",
        lambda self: pytest.fail("it ran from the start"),
    )
    most = []
    for depth in (3, 6):
        (config := tiny(name).config).num_hidden_layers = depth
        model = type(tiny(name))(config)
        held.clear()
        asp.prune_model(model, method="wanda", calibration=[inputs_for(model, at) for at in (0, 1)])
        most.append(max(held))
    assert most[0] == most[1]


def test_with_blocks_end_and_aten_calls_count():
    lock = threading.Lock()

    class Layer(nn.Linear):
        def forward(self, x):
            assert not lock.locked()
            with lock, sdpa_kernel(SDPBackend.MATH):
                return torch.ops.aten.linear.default(x, self.weight, self.bias)

    model, plain = (nn.Sequential(kind(16, 16), kind(16, 16)) for kind in (Layer, nn.Linear))
    plain.load_state_dict(model.state_dict())
    data = batches()
    assert_same_state(pruned(model, calibration=data), snapshot(pruned(plain, calibration=data)))
    assert torch.backends.cuda.flash_sdp_enabled() and not lock.locked()


def test_a_layer_makes_up_for_what_its_input_and_the_residual_stream_have_lost(monkeypatch):
    dense, (x, *data) = Wired(WIRINGS["plain"]), batches(21, 200)
    errors = [asp.compare(pruned(Wired(dense.wiring), calibration=data), dense, x).divergence]
    monkeypatch.setattr("asp.calibration.layer_by_layer._ADDITIONS", ())
    errors += [asp.compare(pruned(Wired(dense.wiring), calibration=data), dense, x).divergence]
    monkeypatch.setattr("asp.calibration.hessian.Hessian.drift", lambda *_: None)
    errors += [asp.compare(pruned(Wired(dense.wiring), calibration=data), dense, x).divergence]
    assert errors[0] < 0.9 * errors[1] and errors[1] < errors[2]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize("steps", [({"sparsity": 0.5}, {"sparsity": 0.7}), ({}, {"n": 1})])
def test_a_second_pass_revives_no_zero(method, steps):
    model = pruned(Block(), **steps[0])
    zeros = {name: ~mask for name, mask in asp.get_masks(model).items()}
    asp.prune_model(model, method=method, calibration=batches(), **steps[1])
    assert not any(model.get_parameter(name)[each].any() for name, each in zeros.items())
    assert asp.calculate_density(model.up.weight) < 0.31


def test_too_few_tokens_warn_with_the_number_needed():
    with pytest.warns(UserWarning, match="only 6 tokens.*at least 16"):
        pruned(Block(), calibration=batches(2, 3))


def test_running_out_of_memory_says_what_to_lower(monkeypatch):
    model, write = Block(), calibrated._write_part
    before = snapshot(model)
    monkeypatch.setattr(calibrated, "_write_part", lambda *a: (write(*a), torch.empty(1 << 60)))
    with pytest.raises(torch.OutOfMemoryError, match=r"as it was.*smaller or fewer batches"):
        asp.prune_model(model, calibration=batches())
    assert_same_state(model, before)


def test_a_generators_later_batches_wait_on_disk(monkeypatch):
    monkeypatch.setattr(spool, "_MAX_BYTES_IN_MEMORY", 3000)
    model, data = Block(), torch.randn(9, 24, 16)
    read = read_batches(model, iter(data))
    assert len(read._in_memory) == 1 and read._file.tell() < 2 * data.nbytes
    assert torch.equal(torch.stack([each.args[0] for each in read]), data)
    expected = pruned(copy.deepcopy(model), calibration=list(data))
    assert_same_state(pruned(model, calibration=iter(data)), snapshot(expected))


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_goes_in_and_comes_out(slots):
    record = dataclasses.make_dataclass("Record", ["x"], slots=slots, frozen=True)

    class Doubling(nn.Sequential):
        def forward(self, given):
            return record(super().forward(given.x.mul_(2)))

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    model, tensors = Doubling(*copy.deepcopy(plain)), batches()
    records, doubled = [(record(each.clone()),) for each in tensors], [2 * each for each in tensors]
    teacher, dense = copy.deepcopy(model), copy.deepcopy(plain)
    asp.prune_model(model, calibration=records)
    asp.prune_model(plain, calibration=doubled)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    expected = asp.compare(plain, dense, doubled).divergence
    assert asp.compare(model, teacher, records).divergence == pytest.approx(expected, rel=1e-3)
    asp.permute_channels(teacher, records[0])
    torch.testing.assert_close([each.x for (each,) in records], tensors)


class ReadOnly(collections.abc.Mapping):
    def __init__(self, held):
        self.held = held

    def __getitem__(self, key):
        return self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


def with_owner(fields):
    whole = types.SimpleNamespace(**fields)
    whole.part = types.SimpleNamespace(owner=whole)
    return whole


@pytest.mark.parametrize("wrap", [ReadOnly, types.MappingProxyType, with_owner])
def test_an_input_may_be_read_only_or_name_its_owner(wrap):
    class Reading(nn.Sequential):
        def forward(self, given):
            x = given.part.owner.x if wrap is with_owner else given["x"]
            # A proxy has no copy, so a write would reach the caller's tensor.
            return super().forward(x * 2 if wrap is types.MappingProxyType else x.mul_(2))

    plain = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    model, tensors = Reading(*copy.deepcopy(plain)), batches()
    doubled, given = [2 * each for each in tensors], [(wrap({"x": each}),) for each in tensors]
    asp.permute_channels(copy.deepcopy(model), given[0])
    asp.prune_model(model, calibration=given)
    asp.prune_model(plain, calibration=doubled)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close([2 * each for each in tensors], doubled)
