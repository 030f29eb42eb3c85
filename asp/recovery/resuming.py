"""Saves the state of a distillation run in one safetensors file, and restores it after a restart.

docs/formats.md has the file's layout. Only rank 0 touches the file, which holds whole tensors. A
run can therefore resume on another number of ranks, and the machines need no shared file system.
The `Student` holds the weights that are being trained, and their optimizer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from asp._scratch import replacing, reporting_full_disk
from asp.distributed.processes import has_peers, on_first_process, rank_and_count
from asp.distributed.sharding import (
    broadcast,
    gather_full,
    is_sharded,
    local_shard,
    shard_from_first_rank,
)
from asp.recovery.student import Student
from asp.recovery.training_data import digest

_METADATA_KEY, _VERSION = "asp_distill", 1
_MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's names for its running means.
# Pruning again after a restart may round differently, so the starting loss may differ this much.
_LOSS_TOLERANCE = 0.2
_ADVICE = "Repeat that run's call, name another file, or delete this one."


@dataclasses.dataclass
class Progress:
    """How far a run has come."""

    steps: int  # How many it takes in all, unless it stops early.
    learning_rate: float = 0.0  # At its peak.
    batches_used: int = 0
    # The held-out loss before training, and then at each check.
    held_out_losses: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)  # One for each step so far.


class RunFile:
    """The file of one run, which `settings` and the two models identify. All is collective."""

    def __init__(
        self, path: Path, student: Student, teacher: nn.Module, settings: dict[str, Any]
    ) -> None:
        self._path, self._student = path, student
        layers = {
            name: [list(parameter.shape), str(getattr(student.masks.get(name), "pattern", ""))]
            for name, parameter in student.parameters.items()
        }
        teacher_hash = digest(map(gather_full, teacher.parameters()))
        self._identity = {**settings, "teacher": teacher_hash, "layers": layers}

    def save(self, progress: Progress) -> None:
        """Replace the file. If the process is killed meanwhile, the old file stays."""
        student, tensors = self._student, {}
        for key, name, local in self._tensors():
            whole = _gather(local, student.parameters[name])
            if rank_and_count()[0] == 0:
                tensors[key] = whole.cpu().contiguous()
        tensors["losses"] = torch.tensor(progress.losses, dtype=torch.float64, device="cpu")
        states = {name: student.optimizer.state.get(x) for name, x in student.trained.items()}
        record = {
            "version": _VERSION,
            "identity": self._identity,
            "progress": {name: x for name, x in vars(progress).items() if name != "losses"},
            "loss_scale": student.loss_scale,
            "adam_steps": {name: int(state["step"]) for name, state in states.items() if state},
        }

        def write() -> None:
            try:
                with reporting_full_disk(f"saving {self._path}"), replacing(self._path) as draft:
                    safetensors.torch.save_file(tensors, draft, {_METADATA_KEY: json.dumps(record)})
            except OSError as error:  # Raising would lose the steps since the last save.
                warnings.warn(f"the run goes on, but was not saved: {error}", stacklevel=1)

        on_first_process(write)

    def restore(self, starting_loss: float) -> Progress | None:
        """Load the file into the student and return its progress, or None if there is no file.

        `starting_loss` is the held-out loss of the model that the caller passed.
        """
        if (record := on_first_process(self._read_record)) is None:
            return None
        saved_loss = record["progress"]["held_out_losses"][0]
        if not math.isclose(starting_loss, saved_loss, rel_tol=_LOSS_TOLERANCE):
            raise ValueError(
                f"{self._path} is from a run that started at a loss of {saved_loss:.3g}, not "
                f"{starting_loss:.3g}, so it had another model, other data or another loss_fn. "
                f"{_ADVICE}"
            )
        student, is_first = self._student, rank_and_count()[0] == 0
        student.loss_scale = record["loss_scale"]
        for name, count in record["adam_steps"].items():
            trained = student.trained[name]
            device = trained.device if student.optimizer.defaults["fused"] else "cpu"
            state = {moment: torch.zeros_like(trained) for moment in _MOMENTS}
            step = torch.tensor(count, dtype=torch.float32, device=device)
            student.optimizer.state[trained] = {"step": step, **state}
        # These may still be the model's own tensors, which must not change yet.
        for table in (student.start, student.kept):
            table.update({name: torch.empty_like(tensor) for name, tensor in table.items()})
        with self._open() if is_first else contextlib.nullcontext() as file, torch.no_grad():
            for key, name, local in self._tensors():
                like = student.parameters[name]
                whole = file.get_tensor(key) if file else local.new_empty(like.shape)
                local.copy_(_scatter(whole.to(local.dtype), like))
        return Progress(**record["progress"])

    def _read_record(self) -> dict[str, Any] | None:
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            return None
        try:
            with self._open() as file:
                record: dict[str, Any] = json.loads((file.metadata() or {})[_METADATA_KEY])
                record["progress"]["losses"] = file.get_tensor("losses").tolist()
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(
                f"{self._path} is not a checkpoint of distill, or is damaged. Name another file."
            ) from error
        if record["version"] > _VERSION:
            raise ValueError(f"{self._path} is from a newer version of asp. Upgrade asp.")
        if changed := [
            key for key, x in self._identity.items() if record["identity"].get(key) != x
        ]:
            raise ValueError(
                f"{self._path} is from a run that differs in its {' and '.join(changed)}. {_ADVICE}"
            )
        return record

    def _open(self) -> Any:
        return safetensors.safe_open(self._path, "pt")

    def _tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yield each tensor's key in the file, its weight's name, and this rank's part of it."""
        student = self._student
        for name, trained in student.trained.items():
            state = student.optimizer.state.get(trained, {})
            kinds: dict[str, Tensor | None] = {"start": student.start[name], "trained": trained}
            kinds["kept"] = student.kept.get(name)
            kinds |= {moment: state.get(moment) for moment in _MOMENTS}
            for kind, tensor in kinds.items():
                if tensor is not None:
                    yield f"{kind}/{name}", name, tensor.detach()


def _gather(local: Tensor, like: Tensor) -> Tensor:
    """Return the whole tensor, given this rank's part of it in the sharding of `like`."""
    if not is_sharded(like):
        return local
    sharded = torch.empty_like(like, dtype=local.dtype, requires_grad=False)
    local_shard(sharded).copy_(local)
    return gather_full(sharded)


def _scatter(whole: Tensor, like: Tensor) -> Tensor:
    """Return this rank's part, in the sharding of `like`, of rank 0's `whole`."""
    if is_sharded(like):
        return local_shard(shard_from_first_rank(whole, like))
    return broadcast(whole.to(like.device), group=None) if has_peers() else whole
