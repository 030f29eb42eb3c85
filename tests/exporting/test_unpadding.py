"""An export with a tokenizer computes only the real tokens. No model here is compiled."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from text_models import random_texts, saved_encoder
from torch.utils._python_dispatch import TorchDispatchMode
from uncompiled_export import skip_compiling

import asp
import asp.hf
from asp.cli.main import main


class MatmulRows(TorchDispatchMode):
    """Records the number of rows in each dense linear."""

    def __enter__(self):
        self.rows = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **kwargs or {})
        if op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
            self.rows.append(len(output))
        return output


@pytest.mark.parametrize(
    ("kind", "more", "skips"),
    [
        (hf.BertForQuestionAnswering, {}, True),
        (hf.RobertaForSequenceClassification, {"pad_token_id": 0}, True),
        (hf.MPNetForTokenClassification, {}, True),
        # Its window is longer than the batches that the export is checked on.
        (
            hf.ModernBertModel,
            {"pad_token_id": 0, "num_hidden_layers": 2, "local_attention": 32},
            True,
        ),
        (hf.Qwen3Model, {"num_key_value_heads": 1, "head_dim": 16}, True),
        # In these two, padding changes the results for the real tokens.
        (hf.ConvBertForQuestionAnswering, {"embedding_size": 32}, False),
        (hf.MobileBertModel, {"embedding_size": 16, "intra_bottleneck_size": 16}, False),
    ],
)
@torch.no_grad()
def test_each_text_gets_the_result_that_it_has_alone(kind, more, skips, tmp_path, monkeypatch):
    calls, folder = skip_compiling(monkeypatch), saved_encoder(tmp_path / "model", kind, **more)
    assert main(["export", folder, "--out", str(tmp_path / "x.pt2")]) == 0
    served, model = asp.hf.load_model(tmp_path / "x.pt2"), kind.from_pretrained(folder)
    texts, tokenizer = random_texts(5, longest=60), served.tokenizer
    options = {"return_tensors": "pt", "return_token_type_ids": False}
    for side in ("right", "left"):
        batch = tokenizer(texts, padding=True, padding_side=side, **options)
        calls.clear()
        with MatmulRows() as matmuls:
            output = served(**batch)[0]
        assert (len(calls) == 1) == (skips and side == "right")
        if len(calls) == 1:
            assert max(matmuls.rows) == batch.attention_mask.sum() < batch.attention_mask.numel()
        for text, row, is_real in zip(texts, output, batch.attention_mask.bool(), strict=True):
            (alone,) = model(**tokenizer(text, **options))[0]
            actual = row[is_real] if len(row) == len(is_real) else row
            torch.testing.assert_close(actual, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "skips"),
    [(hf.ConvBertModel, False), (hf.NystromformerModel, False), (hf.MPNetModel, True)],
)
def test_a_leak_from_the_padding_is_found_even_below_the_noise_of_int8(
    kind, skips, tmp_path, monkeypatch
):
    skip_compiling(monkeypatch)
    sizes = {"hidden_size": 128, "embedding_size": 128, "initializer_range": 0.02}
    folder = saved_encoder(tmp_path / "model", kind, **sizes)
    assert main(["export", folder, "--quantize", "int8", "--out", str(tmp_path / "x.pt2")]) == 0
    assert asp.hf.load_model(tmp_path / "x.pt2").manifest["text"]["skips_padding"] == skips


@torch.no_grad()
def test_any_mask_works_and_padding_repeats_a_token_of_its_own_row(tmp_path, monkeypatch):
    skip_compiling(monkeypatch)
    folder = saved_encoder(tmp_path / "model")
    assert main(["export", folder, "--out", str(tmp_path / "x.pt2")]) == 0
    ids = torch.randint(5, 10, (4, 5))
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 0, 1]])
    actual = asp.load_exported(tmp_path / "x.pt2")(ids, mask).last_hidden_state
    expected = hf.BertModel.from_pretrained(folder)(ids, mask).last_hidden_state
    torch.testing.assert_close(actual[mask.bool()], expected[mask.bool()])
    assert torch.equal(actual[0, 4], actual[0, 2]) and torch.equal(actual[1, 0], actual[1, 2])
    assert actual.isfinite().all()


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_kernel_attends_within_each_sequence(is_causal, instruction_set):
    lengths = [1, 300, 0, 7, 97, 16]
    q, k, v = (torch.randn(1, sum(lengths), heads, 20).transpose(1, 2) for heads in (4, 2, 2))
    starts = torch.tensor([0, *lengths]).cumsum(0)
    actual = torch.ops.asp.unpadded_attention(q, k, v, starts, 0.3, is_causal)
    options = {"scale": 0.3, "is_causal": is_causal, "enable_gqa": True}
    sequences = zip(*(x.split(lengths, dim=2) for x in (q, k, v)), strict=True)
    expected = [F.scaled_dot_product_attention(*operands, **options) for operands in sequences]
    torch.testing.assert_close(actual.transpose(1, 2), torch.cat(expected, 2), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("starts", [[], [0], [1, 8], [0, 9], [0, 9, 8], [0, -1, 8], [0.0, 8.0]])
def test_the_kernel_refuses_starts_that_do_not_divide_the_tokens(starts):
    x = torch.randn(1, 2, 8, 4)
    with pytest.raises(ValueError, match="must rise from 0"):
        torch.ops.asp.unpadded_attention(x, x, x, torch.tensor(starts), 1.0, False)
