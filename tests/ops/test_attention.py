"""asp's attention against torch's, as an op and in a compiled int8 model."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Recorder, pruned
from tiny_models import BUILDERS
from torch import nn

import asp

attention = torch.ops.asp.attention.default


@pytest.mark.usefixtures("instruction_set")
@settings(max_examples=40)
@given(
    st.integers(0, 140),
    st.integers(1, 210),
    st.sampled_from([1, 7, 16, 40]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, "causal", "whole", "keys", "queries"]),
)
def test_it_equals_torchs(queries, keys, width, key_heads, masking):
    q = 4 * torch.randn(2, queries, 4, width).transpose(1, 2)
    k, v = torch.randn(2, key_heads, keys, width), torch.randn(2, key_heads, width, keys).mT
    shapes = {
        "whole": (2, 4, queries, keys),
        "keys": (2, 1, 1, keys),
        "queries": (1, 1, queries, 1),
    }
    mask = None
    if masking in shapes:
        mask = torch.randn(shapes[masking])
        mask[mask < -0.5] = -torch.inf
    is_causal = masking == "causal"
    y = attention(q, k, v, None if mask is None else mask.mT, 0.3, is_causal)
    expected = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(y.transpose(1, 2), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("heads", "length"), [(1, 203), (3, 601)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_head_that_is_split_among_tasks_equals_torchs(heads, length, is_causal):
    q, k, v = torch.randn(3, 1, heads, length, 24)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=0.3)
    torch.testing.assert_close(attention(q, k, v, None, 0.3, is_causal).transpose(1, 2), expected)


@pytest.mark.usefixtures("instruction_set")
def test_a_row_masked_by_the_least_float_is_an_average_and_nan_spreads():
    q, k, v = torch.randn(3, 1, 1, 20, 8)
    mask = torch.full((1, 1, 1, 1), torch.finfo().min)
    torch.testing.assert_close(
        attention(q, k, v, mask, 1, False)[0, :, 0], v[0, 0].mean(0).expand(20, 8)
    )
    q[0, 0, 3, 0] = torch.nan
    assert attention(q, k, v, None, 1, False)[0, :, 0].isnan().all(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("index", "bad"),
    [
        (0, torch.ones(2, 5, 8)),
        (1, torch.ones(1, 3, 5, 8)),
        (1, torch.ones(1, 2, 5, 9)),
        (2, torch.ones(1, 2, 4, 8)),
        (2, torch.ones(1, 2, 5, 8).half()),
        (3, torch.ones(1, 2, 4, 5)),
    ],
)
def test_operands_that_do_not_fit_raise(index, bad):
    operands = [*torch.ones(3, 1, 2, 5, 8), None]
    operands[index] = bad
    with pytest.raises(ValueError, match="attention"):
        attention(*operands, 1, False)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_quantized_model_uses_it(name, is_padded):
    model, ids = asp.quantize(pruned(BUILDERS[name]().eval())), torch.randint(96, (2, 20))
    options = {"attention_mask": torch.arange(20) < torch.tensor([[20], [9]])} if is_padded else {}
    y = asp.compile(model, kernels="sparse", backend=(recorder := Recorder()))(ids, **options)
    assert recorder.asp_ops().count("asp.attention.default") == 2
    torch.testing.assert_close(y.logits, model(ids, **options).logits, atol=0.01, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize(
    ("attend", "is_taken"),
    [
        (lambda q: F.scaled_dot_product_attention(q, q, q, q[0, 0, :, :12] > 0).view(-1), True),
        (lambda q: F.scaled_dot_product_attention(q[:, :, :1], q, q), False),
        (lambda q: F.scaled_dot_product_attention(q, q[:1], q[:1]), False),
        (lambda q: F.scaled_dot_product_attention(q, q, q[..., :5]), False),
        (lambda q: F.scaled_dot_product_attention(*[q.bfloat16()] * 3), False),
    ],
)
def test_other_forms_stay_torchs(attend, is_taken):
    layer, x, recorder = asp.quantize(nn.Linear(64, 32)), torch.randn(2, 3, 12, 64), Recorder()
    y = asp.compile(lambda x: attend(layer(x)), kernels="sparse", backend=recorder)(x)
    torch.testing.assert_close(y, attend(layer(x)))
    assert ("asp.attention.default" in recorder.asp_ops()) == is_taken
