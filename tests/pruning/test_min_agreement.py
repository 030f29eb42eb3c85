import copy
import re
from types import SimpleNamespace

import pytest
import torch
from support import assert_same_state, pruned, rows, snapshot
from torch import nn

import asp
from asp import _native
from asp.masks.pattern import NM
from asp.pruning import pattern_search, pattern_steps
from asp.pruning.budget import Budget

# Each task's output field, and the shape of one sample's output.
TASKS = {
    "classifier": ("logits", (4,)),
    "tagger": ("logits", (4, 3)),
    "embedder": ("sentence_embedding", (16,)),
    "reranker": ("logits", (1,)),
    "unknown": ("features", (16,)),
}
PATTERNS = ["dense", "8:16", "2:4", "4:16"]


class Branches(nn.Module):
    """Each layer counts for less than the last."""

    def __init__(self, task):
        super().__init__()
        torch.manual_seed(0)
        self.field, self.shape = TASKS[task]
        self.layers = nn.ModuleList(nn.Linear(32, 16, bias=False) for _ in range(8))
        self.offset = 0
        if task == "tagger":
            self.config = SimpleNamespace(id2label=dict(enumerate(["O", "B-X", "I-X"])))

    def forward(self, x):
        total = sum(layer(x.roll(at, 1)) * 0.6**at for at, layer in enumerate(self.layers))
        output = total[:, : torch.Size(self.shape).numel()].view(-1, *self.shape)
        return {self.field: output + self.offset}


def batches(count=16, size=128):
    return list(torch.randn(count, size, 32))


def patterns_of(model):
    return [row["pattern"] for row in rows(model).values()]


@pytest.fixture
def no_pruning(monkeypatch):
    monkeypatch.setattr(pattern_search, "fisher_factors_of", None)


@pytest.mark.parametrize("task", ["classifier", "tagger", "embedder", "reranker"])
def test_the_budget_is_used_and_holds_on_new_data(task):
    dense, data = Branches(task), batches()
    model = pruned(Branches(task), 4, 16, calibration=data, min_agreement=0.85)
    misses = 1 - asp.compare(model, dense, batches(4 if task == "embedder" else 16)).agreement
    assert 0.4 * 0.15 < misses < 1.3 * 0.15
    ranks = list(map(PATTERNS.index, patterns_of(model)))
    assert ranks[0] < ranks[-1] == 3
    reasons = [row["choice"] or row["skipped"] for row in rows(model).values()]
    assert all("min_agreement=0.85" in reason for reason in reasons)


@pytest.mark.parametrize(("n", "m"), [(8, 16), (2, 4), (4, 16)])
def test_no_layer_gets_sparser_than_requested(n, m):
    data, allowed = batches(), PATTERNS[: PATTERNS.index(f"{n}:{m}") + 1]
    tight, loose = (
        patterns_of(pruned(Branches("reranker"), n, m, calibration=data, min_agreement=budget))
        for budget in (0.95, 0)
    )
    assert set(tight) <= set(allowed) and "dense" in tight and set(loose) == {allowed[-1]}


def test_steps_are_ranked_by_the_time_that_they_save_on_this_processor(monkeypatch):
    def ranked(instruction_set):
        monkeypatch.setattr(_native, "instruction_set", instruction_set)
        weight = SimpleNamespace(tensor=torch.ones(16, 32))
        candidate = SimpleNamespace(weight=weight, input_dim=1, mask_fn=None)
        jobs = [SimpleNamespace(pattern=NM(4, 16), candidate=candidate, multiplies=1)]
        monkeypatch.setattr(pattern_steps, "impossible_reason", lambda *_: None)
        return [str(step.pattern) for step in pattern_steps.ranked_steps(jobs, [1.0])]

    # Both half-dense patterns save the same multiplies. With VNNI they save too little time.
    assert ranked("avx2") == ["8:16", "2:4", "4:16"]
    assert len(ranked("avx512_vnni")) < 3


def test_a_layer_that_the_output_ignores_does_not_mislead_the_search():
    """An embedder's unused pooler gets no gradient, so it has no estimate of its own."""
    model, notes = Branches("embedder"), []
    model.unused = nn.Linear(32, 32)
    model.register_forward_pre_hook(lambda module, args: (args[0], module.unused(args[0]))[:1])
    pruned(
        model,
        4,
        16,
        method="admm",
        calibration=batches(),
        _budget=Budget(0.85, notify=notes.append),
    )
    share = re.search(r"about ([\d.]+)%", str(rows(model)["unused.weight"]))[1]
    assert float(share) < 20 and len(notes) <= 4


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("classifier", {"min_agreement": 1.5}, "from 0 to 1, got 1.5"),
        ("classifier", {"min_agreement": -0.1}, "from 0 to 1"),
        ("classifier", {"min_agreement": float("nan")}, "from 0 to 1"),
        ("classifier", {"min_agreement": "0.9"}, "from 0 to 1"),
        ("classifier", {"min_agreement": 1}, "no amount of held-out data"),
        ("classifier", {"max_divergence": 0.1}, "Give only one"),
        ("classifier", {"calibration": None}, "needs calibration"),
        ("classifier", {"calibration": batches(4, 8)}, "too few samples to judge by: 8 of the 30"),
        ("embedder", {"calibration": batches(4, 40)}, "too few samples to judge by: 40 of the 64"),
        ("unknown", {}, "no agreement measure.*Use max_divergence"),
        ("tagger", {}, "finds no entities"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(task, options, cause, no_pruning):
    model = Branches(task)
    model.offset = torch.tensor([99, 0, 0]) if task == "tagger" else 0
    before = snapshot(model)
    with pytest.raises(ValueError, match=cause):
        asp.prune_model(model, **{"calibration": batches(4), "min_agreement": 0.9, **options})
    assert_same_state(model, before)
    assert not asp.get_masks(model)


@pytest.mark.parametrize(
    ("task", "chosen"),
    [
        ("reranker", "min_agreement=0.98, the default budget for this reranker"),
        ("unknown", "max_divergence=0.02, the default budget here, because asp has no agreement"),
    ],
)
def test_the_default_budget_depends_on_the_task(task, chosen):
    notes, model = [], Branches(task)
    pruned(model, 2, 4, method="admm", calibration=batches(), _budget=Budget(notify=notes.append))
    assert chosen in notes[0] and {"dense", "2:4"} <= set(patterns_of(model))


def test_the_budget_is_checked_after_recovery_and_the_recovered_weights_are_kept():
    dense, data = Branches("classifier"), batches()

    def recover(model):
        for layer in model.layers:
            layer.weight.data.mul_(2)

    def quantize(model):
        model.offset = torch.tensor([0.1, 0, 0, 0])
        return model

    plain, finished = copy.deepcopy(dense), copy.deepcopy(dense)
    pruned(plain, 2, 4, method="wanda", calibration=data, _budget=Budget(0.85))
    budget = Budget(0.85, recover=recover, quantize=quantize)
    pruned(finished, 2, 4, method="wanda", calibration=data, _budget=budget)
    assert finished.offset == 0
    for ours, theirs in zip(finished.layers, dense.layers, strict=True):
        assert torch.equal(ours.weight, 2 * theirs.weight * (ours.weight != 0))
    assert patterns_of(finished).count("dense") >= patterns_of(plain).count("dense")
    assert asp.compare(quantize(finished), dense, batches()).agreement > 1 - 1.3 * 0.15


def test_the_masks_that_recovery_ends_with_are_kept():
    """A run that resumes has the masks of its checkpoint."""
    model, resumed = Branches("classifier"), pruned(Branches("classifier"), method="random")

    def recover(attempt):
        attempt.load_state_dict(resumed.state_dict())
        asp.apply_masks(attempt, resumed)

    pruned(model, 2, 4, method="wanda", calibration=batches(), _budget=Budget(0, recover=recover))
    assert_same_state(model, snapshot(resumed))
    torch.testing.assert_close(asp.get_masks(model), asp.get_masks(resumed))
