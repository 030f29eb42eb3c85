"""Attention over the key-value cache, against the formula in float64."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asp.runtime.kv_cache import OVERFLOW, empty_cache

attend = torch.ops.asp.cached_attention.default


def by_formula(q, k, v, window, softcap):
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q.double() @ k.mT * 0.3
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    back = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    weights = scores.masked_fill((back < 0) | (back >= window), -torch.inf).softmax(-1)
    return (weights @ v).transpose(1, 2).float()


def poisoned(layer, dtype, slots):
    return [tensor.fill_(torch.nan) for tensor in empty_cache([layer], dtype, slots)]


@pytest.mark.usefixtures("instruction_set")
@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 3, 70, 300]), st.integers(1, 9)), min_size=1, max_size=3
    ),
    st.sampled_from([(1, 1), (4, 2), (9, 3), (7, 1)]),
    st.sampled_from([(1, 1), (8, 20), (64, 64), (80, 130)]),
    st.sampled_from([1, 5, 150, 999]),
    st.sampled_from([0, 2, 50]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from([0, 5]),
)
def test_rows_of_a_batch_continue_their_own_past(
    lengths, heads, widths, window, softcap, dtype, gap
):
    cache = poisoned((heads[1], *widths), dtype, sum(sum(length) + gap for length in lengths))
    new, expected, start = [], [], 0
    for past, count in lengths:
        q = 3 * torch.randn(1, past + count, heads[0], widths[0]).transpose(1, 2)
        k, v = (torch.randn(1, heads[1], past + count, width).to(dtype).float() for width in widths)
        positions, whole = torch.arange(past + count), by_formula(q, k, v, window, softcap)
        slots = (start + positions, start + (positions - window + 1).clamp(min=0))
        old = [tensor[:, :, :past] for tensor in (q, k, v)], [tensor[:past] for tensor in slots]
        y = attend(*old[0], *cache, *old[1], 0.3, softcap)
        torch.testing.assert_close(y, whole[:, :past], atol=3e-5, rtol=1e-4)
        new.append(
            [*(tensor[:, :, past:] for tensor in (q, k, v)), *(tensor[past:] for tensor in slots)]
        )
        expected.append(whole[:, past:])
        start += past + count + gap
    joined = [torch.cat(parts, 2 if parts[0].dim() == 4 else 0) for parts in zip(*new, strict=True)]
    y = attend(*joined[:3], *cache, *joined[3:], 0.3, softcap)
    torch.testing.assert_close(y, torch.cat(expected, 1), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_share_one_tokens_slots(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    (q, k, v), cache = torch.randn(3, 1, 1, 450, 8), poisoned((1, 8, 8), torch.float32, 450)
    slots = torch.arange(450)
    attend(q, k, v, *cache, slots, slots, 0.3, 0)
    y = attend(*(tensor[:, :, -1:] for tensor in (q, k, v)), *cache, slots[-1:], slots[:1], 0.3, 0)
    torch.testing.assert_close(y, by_formula(q, k, v, 999, 0)[:, -1:])


@pytest.mark.parametrize("operand", [1, 2])
def test_a_float16_cache_refuses_what_it_would_clip(operand):
    operands, slots = torch.full((3, 1, 2, 3, 4), 65504.0), torch.arange(3)
    arguments = (*operands, *poisoned((2, 4, 4), torch.float16, 3), slots, slots, 1, 0)
    assert (attend(*arguments) == 65504).all()
    operands[operand, 0, 1, 2, 3] = -7e4
    with pytest.raises(ValueError, match=OVERFLOW):
        attend(*arguments)


@pytest.mark.parametrize(
    ("index", "bad", "cause"),
    [
        (0, torch.ones(2, 2, 3, 8), "do not fit together"),
        (1, torch.ones(1, 2, 4, 8), "do not fit together"),
        (3, torch.ones(2, 1, 16, 8), "do not fit together"),
        (4, torch.ones(2, 2, 16, 16), "do not fit together"),
        (4, torch.ones(2, 1, 16, 16).half(), "do not fit together"),
        (5, torch.tensor([0, 1]), "a slot for each"),
        (5, torch.tensor([0, 1, 16]), "not a valid range"),
        (6, torch.tensor([-1, 0, 0]), "not a valid range"),
        (6, torch.tensor([0, 2, 0]), "not a valid range"),
    ],
)
def test_operands_that_do_not_fit_raise(index, bad, cause):
    cache = poisoned((2, 8, 8), torch.float32, 3)
    operands = [*torch.ones(3, 1, 2, 3, 8), *cache, torch.arange(3), torch.arange(3)]
    operands[index] = bad
    with pytest.raises(ValueError, match=cause):
        attend(*operands, 1, 0)
