"""The format table: what formats declare, and what happens to a format that is not in it."""

import copy
import pickle

import pytest
import torch
from support import pruned
from torch import nn

import asp
from asp.backends.cpu import CPU
from asp.backends.matmul import LINEAR, NO_EPILOGUE
from asp.formats import table, unnamed
from asp.formats.int8 import Int8
from asp.masks.pattern import NM


def quantized(*pattern):
    return asp.quantize(pruned(nn.Linear(64, 32), *pattern))


@pytest.mark.parametrize("name", table.QUANTIZED)
def test_a_quantized_format_declares_its_real_size(name):
    format, weight = table.QUANTIZED[name], torch.randn(32, 128)
    _, *values_and_indices, _ = format.pack(weight * asp.create_mask(weight, 1, 16)).tensors
    bits = 8 * sum(tensor.nbytes for tensor in values_and_indices)
    assert bits / weight.numel() == format.bits_per_weight


def test_the_pattern_is_only_a_parameter():
    format, weight = Int8("dense_int8", NM(4, 16)), torch.randn(20, 48)
    kept = asp.create_mask(weight, 4, 16).bool()
    packed = format.pack(weight * kept)
    format.check(packed)
    assert (format.name, format.bits_per_weight) == ("4:16 int8", 3)
    assert torch.equal(format.kept(packed), kept)
    torch.testing.assert_close(format.unpack(packed), weight * kept, atol=0.02, rtol=0)
    assert format.pack(weight * asp.create_mask(weight, 8, 16)) is None


@pytest.mark.parametrize(
    "use",
    [table.unpack, table.check, lambda w: CPU.run(torch.ones(64), w, LINEAR, NO_EPILOGUE)],
)
def test_an_unknown_format_is_an_error(use):
    weight = quantized().packed_weight()._replace(format="3:4 int3")
    with pytest.raises(ValueError, match="'3:4 int3' is unknown"):
        use(weight)


def test_a_pickle_with_an_unknown_format_does_not_open():
    layer = quantized()
    layer.weight_format = "3:4 int3"
    with pytest.raises(ValueError, match="'3:4 int3' is unknown"):
        pickle.loads(pickle.dumps(layer))


@pytest.fixture
def named_state(monkeypatch):
    """An 8:16 layer, and its `state_dict` in layout 3, which all formats added later use."""
    layer = quantized(8, 16)
    with monkeypatch.context() as patch:
        patch.delitem(unnamed.LAYOUT_VERSIONS, "8:16 int8")
        return layer, copy.deepcopy(layer.state_dict())


def test_layout_3_stores_the_name_of_the_format(named_state):
    source, state = named_state
    assert state["weight_layout"].tolist() == [3, 1, 2, 32, 64, *b"8:16 int8"]
    target, x = quantized(2, 4), torch.randn(3, 64)
    target.load_state_dict(state)
    assert torch.equal(target(x), source(x))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ([3, 1, 2, 32, 64, *b"5:16 int8"], "'5:16 int8' is unknown"),
        ([3, 2, 2, 32, 64, *b"8:16 int8"], "has version 2"),
        ([3, 1, 2, 32, 64, *b"2:4 int8"], "indices_2bit' is missing"),
        ([4, 32, 64], "has version 4"),
    ],
)
def test_layout_3_with_another_format_is_refused(named_state, layout, message):
    layer, state = named_state
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**state, "weight_layout": torch.tensor(layout)})
