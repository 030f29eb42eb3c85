import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asp import _native
from asp.formats import bitmask
from asp.formats.format import PackedWeight
from asp.formats.table import BITMASK

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64]


def gather(dense, bits):
    return BITMASK.pack(dense, bits).tensors[0]


def scatter(values, bits, shape):
    return BITMASK.unpack(PackedWeight("bitmask", (values, bits), tuple(shape)))


@pytest.fixture(params=["native", "without the extension"], autouse=True)
def codec(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setattr(_native, "extension", None)


def test_entry_i_is_bit_i_mod_8_of_byte_i_div_8():
    dense = torch.tensor([[1.0, 0, 0, 2, -0.0], [3, 4, 0, 5, 0]])
    bits = bitmask.of_nonzeros(dense)
    assert bits.tolist() == [0b01101001, 0b00000001]
    assert gather(dense, bits).tolist() == [1, 2, 3, 4, 5]


@given(
    st.sampled_from([0, 1, 7, 8, 63, 64, 65, 1000, 65535, 65537, 600001]),
    st.sampled_from([0, 0.02, 0.5, 1]),
    st.sampled_from(DTYPES),
)
def test_it_matches_boolean_indexing(entries, density, dtype):
    dense = (torch.randn(entries) * 40).to(dtype) * (torch.rand(entries) < density)
    bits = bitmask.of_nonzeros(dense)
    assert torch.equal(bitmask.to_mask(bits, dense.shape), dense != 0)
    values = gather(dense, bits)
    assert torch.equal(values, dense[dense != 0])
    assert torch.equal(scatter(values, bits, dense.shape), dense)


def test_nan_payloads_and_denormals_survive_where_denormals_are_flushed():
    words = torch.tensor([0x7FC12345, 1, 0, 0x7F800000, -(2**31) + 1], dtype=torch.int32)
    torch.set_flush_denormal(True)
    try:
        bits = bitmask.of_nonzeros(words.view(torch.float32))
        values = gather(words.view(torch.float32), bits)
        assert torch.equal(scatter(values, bits, [5]).view(torch.int32), words)
    finally:
        torch.set_flush_denormal(False)


def test_padding_bits_are_not_entries():
    bits = torch.tensor([0b11111101], dtype=torch.uint8)
    assert scatter(torch.tensor([1.0, 2.0]), bits, [3]).tolist() == [1, 0, 2]


@pytest.mark.parametrize(("values", "shape"), [(3, [8]), (5, [8]), (4, [9]), (4, [2**40])])
def test_parts_that_disagree_never_reach_the_kernel(values, shape):
    with pytest.raises(ValueError, match="bitmask"):
        scatter(torch.ones(values), torch.tensor([15], dtype=torch.uint8), shape)
