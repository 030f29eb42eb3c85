"""`asp prune --distill`: fine-tunes the pruned model, in one process or under `torchrun`.

The run is saved as it goes, in a hidden folder inside the output folder. If the same command is run
again after an interruption, it prunes again and then resumes from the last save.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import hashlib
import os
import shutil
from collections.abc import Iterator

import torch
from torch import nn

import asp
from asp.calibration.batches import Calibration
from asp.cli.models import parse_device

_FOLDER = ".asp-distill"
# A run resumes only if these options, which decide its model and its data, are unchanged.
_MODEL_OPTIONS = ("source", "method", "dtype")
_DATA_OPTIONS = ("calibration", "field", "samples", "sequence_length", "distill_steps")
_TIMEOUT = datetime.timedelta(hours=6)  # A rank may wait long for the others to finish pruning.


@contextlib.contextmanager
def joined_ranks(options: argparse.Namespace) -> Iterator[tuple[torch.device, bool]]:
    """Yield this process's device, and whether it is the one that reports and saves the result.

    Under `torchrun`, this joins the job's other processes (ranks), and silences all but rank 0.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        yield parse_device(options.device), True
        return
    if not options.distill:
        raise ValueError("only --distill is divided among ranks. Run this without torchrun.")
    is_cuda = options.device == "cuda"
    device = parse_device(f"cuda:{os.environ['LOCAL_RANK']}" if is_cuda else options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT
    )
    with contextlib.ExitStack() as stack:
        stack.callback(torch.distributed.destroy_process_group)
        if not (is_first := torch.distributed.get_rank() == 0):
            stack.enter_context(contextlib.redirect_stdout(None))
        yield device, is_first


def distill(
    model: nn.Module, teacher: nn.Module, batches: Calibration, options: argparse.Namespace
) -> None:
    """Distill, and say how it went. Under a budget, each choice of patterns has its own run."""
    patterns = [layer["pattern"] for layer in asp.summary(model).to_dict()["layers"]]
    identity = repr(
        [patterns, *(getattr(options, name) for name in _MODEL_OPTIONS + _DATA_OPTIONS)]
    )
    file = options.out / _FOLDER / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.run"
    action = "Resuming distillation from" if file.exists() else "Distilling, and saving the run in"
    print(f"{action} {file}.", flush=True)
    losses = asp.distill(model, teacher, batches, steps=options.distill_steps, checkpoint=file)
    print(f"Distilled for {len(losses):,} steps.", flush=True)


def delete_saved_runs(options: argparse.Namespace) -> None:
    shutil.rmtree(options.out / _FOLDER, ignore_errors=True)
