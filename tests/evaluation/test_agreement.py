"""Each task's agreement, on outputs whose right value is known."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import asp
from asp.evaluation import agreement

BIO = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


class Lookup(nn.Module):
    """Returns stored outputs for the samples whose numbers it is given."""

    def __init__(self, outputs, **config):
        super().__init__()
        self.outputs, self.config = outputs, SimpleNamespace(**config)

    def forward(self, numbers, attention_mask=None, token_type_ids=None):
        return {name: values[numbers] for name, values in self.outputs.items()}


def compared(ours, theirs, masks=None, batch_size=3, **config):
    batches = [
        {"numbers": numbers, **{name: mask[numbers] for name, mask in (masks or {}).items()}}
        for numbers in torch.arange(len(next(iter(ours.values())))).split(batch_size)
    ]
    return asp.compare(Lookup(ours, **config), Lookup(theirs, **config), batches)


def one_hot(classes, count=5):
    return F.one_hot(torch.as_tensor(classes), count).float()


def tags(*sentences, labels=BIO):
    classes = [[labels.index(tag) for tag in sentence.split()] for sentence in sentences]
    return {"logits": one_hot(classes, len(labels))}


def test_a_classifier_counts_samples_and_has_the_binomial_error():
    found = compared({"logits": one_hot([0] * 80 + [1] * 20)}, {"logits": one_hot([0] * 100)})
    assert found.agreement == pytest.approx(0.8)
    assert found.agreement_standard_error == pytest.approx((0.8 * 0.2 / 100) ** 0.5)
    assert str(found).startswith("Agreement: 80.0% of the samples get the same class")


def test_a_few_samples_without_a_miss_still_have_an_error():
    same = {"logits": one_hot([0, 1, 2, 3])}
    assert compared(same, same).agreement_standard_error == pytest.approx(0.2)


def test_a_multi_label_classifier_counts_each_label():
    ours, theirs = torch.tensor([[[2.0, -1, -1], [2, 1, -1]], [[2.0, 1, -1], [2, 1, 1]]])
    config = {"problem_type": "multi_label_classification"}
    found = compared({"logits": ours}, {"logits": theirs}, **config)
    assert found.agreement == pytest.approx(2 * 3 / (3 + 5)) and found.top1_agreement == 1


def test_a_language_model_counts_tokens_without_padding():
    ours, theirs = one_hot([[1, 2, 3, 0], [1, 0, 0, 0]]), one_hot([[1, 2, 3, 4], [1, 2, 3, 4]])
    mask = {"attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])}
    assert compared({"logits": ours}, {"logits": theirs}, mask).agreement == pytest.approx(4 / 6)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ("B-PER I-PER O B-LOC", 1),
        ("I-PER I-PER O I-LOC", 1),
        ("B-PER O O B-LOC", 1 / 2),
        ("B-LOC I-LOC O B-LOC", 1 / 2),
        ("B-PER B-PER O B-LOC", 2 / 5),
        ("O O O B-LOC", 2 / 3),
        ("O O O O", 0),
    ],
)
def test_a_tagger_must_find_each_entitys_type_and_span(ours, expected):
    found = compared(tags(ours), tags("B-PER I-PER O B-LOC"), id2label=dict(enumerate(BIO)))
    assert found.agreement == pytest.approx(expected) and "entities" in str(found)


def test_a_tagger_with_end_tags_separates_adjacent_entities():
    labels = ["O", "B-X", "I-X", "E-X", "S-X"]
    ours, theirs = (tags(x, labels=labels) for x in ("B-X E-X I-X E-X", "B-X E-X S-X S-X"))
    assert compared(ours, theirs, id2label=dict(enumerate(labels))).agreement == 2 / 5


def test_a_tagger_that_finds_nothing_has_no_agreement():
    found = compared(tags("O O"), tags("O O"), id2label=dict(enumerate(BIO)))
    assert "agreement" not in found.to_dict()


def test_answers_count_by_their_overlap_and_lie_in_the_passage():
    def answers(starts, ends):
        question = 9 * one_hot([1, 1, 1], 8)  # The highest scores, but outside the passage.
        return {
            "start_logits": one_hot(starts, 8) + question,
            "end_logits": one_hot(ends, 8) + question,
        }

    masks = {"token_type_ids": (torch.arange(8) > 1).long().expand(3, 8)}
    found = compared(answers([2, 2, 2], [5, 3, 3]), answers([2, 2, 6], [5, 5, 7]), masks)
    assert found.agreement == pytest.approx((1 + 2 * 2 / (2 + 4) + 0) / 3)


def test_an_embedder_keeps_its_neighbours_among_all_batches():
    theirs = torch.randn(700, 8)
    ours = theirs + 0.3 * torch.randn(700, 8)
    near = [
        (x @ x.T).fill_diagonal_(-2).topk(10).indices.tolist()
        for x in map(F.normalize, (ours, theirs))
    ]
    expected = sum(len({*a} & {*b}) for a, b in zip(*near, strict=True)) / 7000
    found = compared({"sentence_embedding": ours}, {"sentence_embedding": theirs}, batch_size=32)
    assert found.agreement == pytest.approx(expected) and 0.3 < expected < 0.8


def test_rotated_or_duplicated_embeddings_lose_no_neighbours():
    theirs, rotation = torch.randn(4, 8).repeat(20, 1), torch.linalg.qr(torch.randn(8, 8)).Q
    found = compared({"text_embeds": theirs @ rotation}, {"text_embeds": theirs}, batch_size=16)
    assert found.agreement == 1 and found.cosine < 0.5


def test_a_reranker_keeps_the_order_of_pairs_and_ties_do_not_count():
    ours, theirs = torch.tensor([[10.0, 30, 20, 40, 50], [1, 2, 3, 4, 4]])[..., None]
    assert compared({"logits": ours}, {"logits": theirs}).agreement == pytest.approx(8 / 9)


@pytest.mark.parametrize("field", ["sentence_embedding", "scores"])
def test_the_standard_error_is_the_spread_between_data_sets(field):
    def trial():
        theirs = torch.randn(200, 1 if field == "scores" else 8)
        ours = theirs + 0.2 * torch.randn_like(theirs)
        found = compared({field: ours}, {field: theirs}, batch_size=200)
        return found.agreement, found.agreement_standard_error

    values, errors = torch.tensor([trial() for _ in range(60)]).T
    assert 0.7 < errors.mean() / values.std() < 1.5


def test_memory_is_bounded_and_the_kept_samples_come_from_the_whole_stream(monkeypatch):
    monkeypatch.setattr(agreement, "_MAX_KEPT_SAMPLES", 200)
    measure = agreement.measure_for(nn.Identity(), torch.ones(3))
    for step in range(100):
        theirs = torch.randn(50)
        measure.add(theirs if step < 50 else -theirs, theirs, None, None)
        assert sum(len(chunk[0]) for chunk in measure._chunks) <= 400
    assert measure.result().size == 200
    assert measure.result().value == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    "output",
    [
        {"last_hidden_state": torch.randn(4, 3, 8)},
        {"logits": torch.randn(4, 3, 8), "pred_boxes": torch.randn(4, 3, 4)},
    ],
)
def test_other_models_have_only_a_divergence(output):
    found = compared(output, output)
    assert found.agreement is None and str(found).startswith("divergence")


def test_one_kind_of_embeddings_does_not_speak_for_two():
    texts, images = torch.randn(2, 30, 8)
    ours, theirs = ({"text_embeds": texts, "image_embeds": x} for x in (images.flip(0), images))
    assert compared(ours, theirs).agreement is None


def test_a_squeezed_last_batch_of_one_sample_is_left_out():
    class Scorer(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    assert asp.compare(model := Scorer(4, 1), model, torch.randn(17, 4).split(8)).agreement == 1
