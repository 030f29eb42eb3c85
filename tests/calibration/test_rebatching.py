import pytest
import torch
from support import pruned
from tiny_models import tiny

import asp
from asp.calibration import algebra
from asp.calibration.batches import read_batches
from asp.calibration.rebatching import group_by_length
from asp.evaluation import precision


def padded_texts(count=40, side="right"):
    masks = (torch.arange(48) < torch.randint(3, 49, (count, 8, 1))).long()
    masks = masks if side == "right" else masks.flip(2)
    return [{"input_ids": torch.randint(2, 96, m.shape) * m, "attention_mask": m} for m in masks]


def texts_in(batches):
    rows = (zip(*batch.kwargs.values(), strict=True) for batch in batches)
    return sorted(ids[mask == 1].tolist() for batch in rows for ids, mask in batch)


def test_texts_are_regrouped_with_little_padding_and_none_is_lost():
    batches = read_batches(model := tiny("bert"), padded_texts())
    regrouped = group_by_length(model, batches)
    assert texts_in(regrouped) == texts_in(batches)
    masks = torch.cat([batch.kwargs["attention_mask"].flatten() for batch in regrouped])
    assert masks.float().mean() > 0.85


def test_new_batches_are_padded_with_the_tokenizers_own_token():
    """A decoder's classification head finds each text's last token by the padding's id."""
    data = padded_texts()
    for batch in data:
        batch["input_ids"][batch["attention_mask"] == 0] = 1
    regrouped = group_by_length(model := tiny("bert"), read_batches(model, data))
    padding = [ids[mask == 0] for ids, mask in (batch.kwargs.values() for batch in regrouped)]
    assert len(regrouped) < len(data) and torch.cat(padding).unique().tolist() == [1]


@pytest.mark.parametrize(
    "data",
    [
        padded_texts(side="left"),
        [batch | {"position_ids": torch.arange(48).expand(8, 48)} for batch in padded_texts()],
    ],
    ids=["left padding", "positions"],
)
def test_batches_whose_meaning_would_change_stay_as_they_are(data):
    batches = read_batches(model := tiny("bert"), data)
    assert group_by_length(model, batches) is batches


def test_bfloat16_is_used_only_if_it_keeps_the_outputs(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(precision, "_MIN_WEIGHTS", 0)
    model = torch.nn.Linear(16, 8, bias=False)
    model.weight.data -= model.weight.data.mean(dim=1, keepdim=True)  # It ignores an offset.
    plain, offset = read_batches(model, [torch.randn(9, 16), torch.randn(9, 16) + 300])
    assert precision.gains_from_bfloat16(model, [model.weight], plain)
    assert not precision.gains_from_bfloat16(model, [model.weight], offset)


def test_calibrating_in_bfloat16_is_as_accurate_as_in_float32(monkeypatch):
    data, unseen, found = padded_texts(8), padded_texts(4), []
    monkeypatch.setattr(precision, "_MIN_WEIGHTS", 0)
    for use_bfloat16 in (False, True):
        for module in (algebra, precision):
            monkeypatch.setattr(module, "has_bfloat16", lambda _, answer=use_bfloat16: answer)
        model = pruned(tiny("bert"), calibration=data)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        found.append(asp.compare(model, tiny("bert"), unseen).divergence)
    assert found[1] == pytest.approx(found[0], rel=0.1) and found[1] != found[0]
