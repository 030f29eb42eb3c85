"""Distillation that streams its data, stops early, and resumes."""

import copy
import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import assert_on_masks, assert_same_state, mlp, pruned, snapshot, with_another_mask
from torch import nn

import asp
from asp.recovery import training_data

GOLDEN = Path(__file__).parent / "golden"


def batches(count=70):
    return list(torch.randn(count, 32, 16, generator=torch.Generator().manual_seed(1)))


def interrupted_at(step):
    """Return a loss function that fails in this training step, which is counted from 0."""
    steps = itertools.count()

    def loss_fn(output, target):
        if torch.is_grad_enabled() and next(steps) == step:
            raise KeyboardInterrupt
        return F.mse_loss(output, target)

    return loss_fn


def test_a_stream_is_read_a_window_at_a_time_and_its_held_out_batches_stay_unseen(monkeypatch):
    monkeypatch.setattr(training_data, "_WINDOW", 20)
    read, trained, checked = [], [], set()

    class Stream:
        def __iter__(self):
            for number in range(70):
                read.append(number)
                yield torch.full((4, 16), number / 128)

    def note(module, args):
        number = round(128 * float(args[0][0, 0]))
        trained.append(number) if torch.is_grad_enabled() else checked.add(number)
        assert len(read) <= len(trained) + 2 * 20

    model = pruned(mlp())
    model.register_forward_pre_hook(note)
    asp.distill(model, mlp(), Stream(), steps=2 * 69, lr=1e-4)
    assert len(checked) == 1
    assert sorted(trained[:69]) == sorted(trained[69:]) == sorted({*range(70)} - checked)
    assert trained[:69] != trained[69:]


def test_a_generator_that_ends_early_says_so(monkeypatch):
    monkeypatch.setattr(training_data, "_WINDOW", 20)
    with pytest.warns(UserWarning, match="the data ended after 49 of 99 steps"):
        assert len(asp.distill(pruned(mlp()), mlp(), iter(batches(50)), steps=99)) == 49


def test_training_stops_once_it_does_not_help():
    assert len(asp.distill(pruned(mlp()), mlp(), batches(), steps=160, lr=1e-9)) == 60
    assert len(asp.distill(pruned(mlp()), mlp(), batches(), steps=160, lr=1e-4)) == 160


def test_training_works_under_the_callers_autocast():
    """Autocast caches its bfloat16 copy of a weight, which would hide every update."""
    model, plain, teacher, x = pruned(mlp()), pruned(mlp()), mlp(), torch.randn(200, 16)
    with torch.autocast("cpu", torch.bfloat16):
        asp.distill(model, teacher, batches())
    asp.distill(plain, teacher, batches())
    before, ours, expected = ((m(x) - teacher(x)).norm() for m in (pruned(mlp()), model, plain))
    assert before - ours > 0.9 * (before - expected) > 0


def test_an_embedders_similarities_count():
    class Embedder(nn.Sequential):
        def forward(self, x):
            return {self.field: super().forward(x)}

    def first_loss(field):
        teacher = Embedder(*mlp())
        teacher.field = field
        return asp.distill(pruned(copy.deepcopy(teacher)), teacher, batches(), steps=1)[0]

    assert first_loss("sentence_embedding") > 1.1 * first_loss("features")


@pytest.mark.parametrize("as_data", [list, iter])
def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, as_data):
    whole, resumed, file = pruned(mlp()), pruned(mlp()), tmp_path / "runs" / "first"
    expected = asp.distill(whole, mlp(), as_data(batches()), steps=40, loss_fn=F.mse_loss)
    options = {"steps": 40, "checkpoint": file, "save_every": 8}
    with pytest.raises(KeyboardInterrupt):
        asp.distill(resumed, mlp(), as_data(batches()), loss_fn=interrupted_at(27), **options)
    assert_same_state(resumed, snapshot(pruned(mlp())))
    # The save came after 24 steps, so 16 remain. A finished run takes none.
    for model, limit in [(resumed, 16), (pruned(with_another_mask(mlp())), 0)]:
        loss_fn = interrupted_at(limit)
        assert asp.distill(model, mlp(), as_data(batches()), loss_fn=loss_fn, **options) == expected
        assert_same_state(model, snapshot(whole))
        assert_on_masks(model, asp.get_masks(whole))
        torch.testing.assert_close(asp.get_masks(model), asp.get_masks(whole))
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 5}, "differs in its steps"),
        ({"teacher": mlp(1)}, "differs in its teacher"),
        ({"model": pruned(mlp(), 1, 4)}, "differs in its layers"),
        ({"model": pruned(mlp(), method="random")}, "so it had another model"),
        ({"loss_fn": F.mse_loss}, "or another loss_fn"),
        ({"checkpoint": "weights"}, "not a checkpoint of distill"),
        ({"checkpoint": "cut"}, "is damaged"),
        ({"checkpoint": "."}, "not a checkpoint of distill"),
        ({"checkpoint": None, "save_every": 2}, "needs checkpoint="),
        ({"save_every": 0}, "save_every must be a positive integer"),
    ],
)
def test_another_runs_file_is_refused_and_kept(tmp_path, monkeypatch, change, cause):
    monkeypatch.chdir(tmp_path)
    options = {"teacher": mlp(), "calibration": batches(), "steps": 4, "checkpoint": "run"}
    asp.distill(pruned(mlp()), **options)
    save_file(snapshot(mlp()), "weights")
    Path("cut").write_bytes(Path("run").read_bytes()[:-9])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=cause):
        asp.distill(**{"model": pruned(mlp()), **options, **change})
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_full_disk_does_not_end_the_run(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("safetensors.torch.save_file", fail)
    model, expected = pruned(mlp()), pruned(mlp())
    with pytest.warns(UserWarning, match="was not saved.*No space"):
        asp.distill(model, mlp(), batches(), steps=9, checkpoint=tmp_path / "run", save_every=4)
    asp.distill(expected, mlp(), batches(), steps=9)
    assert_same_state(model, snapshot(expected))


def test_a_permuted_model_is_not_trained_towards_the_teachers_channel_order():
    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    blocks = (Block(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(3))
    teacher, unseen = nn.Sequential(nn.Linear(16, 32), *blocks, nn.Linear(32, 8)), batches(80)[70:]
    model = pruned(copy.deepcopy(teacher), calibration=batches(8), permute=True)
    assert not torch.allclose(model[0].bias, teacher[0].bias)
    before = asp.compare(model, teacher, unseen).divergence
    asp.distill(model, teacher, batches())
    assert asp.compare(model, teacher, unseen).divergence < before


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """The golden run was interrupted after its save at step 6."""
    stored = load_file(GOLDEN / "inputs_and_result.safetensors")
    teacher, data = mlp(width=8), list(stored["batches"])
    teacher.load_state_dict({name: stored[f"teacher.{name}"] for name in teacher.state_dict()})
    model, file = pruned(copy.deepcopy(teacher)), tmp_path / "run"
    shutil.copy(GOLDEN / "version_1.safetensors", file)
    options = {"steps": 12, "lr": 0.01, "loss_fn": interrupted_at(6), "checkpoint": file}
    losses = asp.distill(model, teacher, data, **options)
    assert losses == pytest.approx(stored["losses"].tolist(), rel=1e-3)
    expected = {name: stored[f"result.{name}"] for name in model.state_dict()}
    torch.testing.assert_close(snapshot(model), expected, atol=1e-4, rtol=0)
