"""`asp prune --distill-steps`, which streams its data, resumes, and runs on several ranks."""

import pytest
import torch
from support import assert_same_state, snapshot, torchrun

import asp
from asp.hf import load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration")  # These are few samples.

# Runs the command, saving before every step. Rank 1 is killed in the step that `argv[1]` names.
KILLED = """
import importlib, itertools, os, signal, sys
from asp.cli.main import main
from asp.recovery.student import Student

importlib.import_module("asp.recovery.distill")._SECONDS_BETWEEN_SAVES = 0
steps, step = itertools.count(), Student.step

def dying(*arguments):
    if next(steps) == int(sys.argv[1]) and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return step(*arguments)

Student.step = dying
sys.exit(main(sys.argv[2:]))
"""


def command(llama, texts, out):
    data = ["--calibration", texts, "--samples", 16, "--sequence-length", 32]
    return ["prune", llama, "--out", out, *data, "--pattern", "2:4", "--distill-steps", 12]


def test_it_trains_on_the_text_after_the_calibration_data(run, llama, texts, monkeypatch):
    seen, forward, distill = [], torch.nn.Embedding.forward, asp.distill

    def note(layer, ids):
        seen.extend(map(tuple, ids.tolist()))
        return forward(layer, ids)

    def spy(*arguments, **options):
        pruned_on, start = set(seen), len(seen)
        losses = distill(*arguments, **options)
        assert len(pruned_on) >= 15 and len(set(seen[start:])) > 12
        assert not pruned_on & set(seen[start:])
        return losses

    monkeypatch.setattr(torch.nn.Embedding, "forward", note)
    monkeypatch.setattr(asp, "distill", spy)
    assert "Distilled for 12 steps" in run(*command(llama, texts, llama.parent / "out"))


def test_two_ranks_resume_after_one_is_killed(llama, texts, tmp_path):
    (script := tmp_path / "killed.py").write_text(KILLED)
    printed = torchrun("-m", "asp", *command(llama, texts, tmp_path / "whole"))
    assert printed.count("Distilled for 12 steps") == printed.count("Agreement: ") == 1
    arguments = command(llama, texts, tmp_path / "resumed")
    with pytest.raises(AssertionError, match="SIGKILL"):
        torchrun(script, 8, *arguments)
    # At most five steps are left, so this run is not killed.
    assert "Resuming distillation" in torchrun(script, 5, *arguments)
    assert_same_state(load_model(tmp_path / "resumed"), snapshot(load_model(tmp_path / "whole")))
    assert not (tmp_path / "resumed" / ".asp-distill").exists()


def test_ranks_without_distilling_are_refused(run, llama, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert "without torchrun" in run("prune", llama, "--out", llama / "out", fails=True)
