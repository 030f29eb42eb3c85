"""Chooses the batches that a command calibrates on, and those that it measures accuracy on.

Calibration data is typical input, on which pruning and quantizing observe the layers' activations.
`loaded` is the model together with the library and folder that it came from.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asp
from asp._text import first_line
from asp.data.folders import is_plain_text
from asp.data.source import DataSource
from asp.hf.batches import (
    MAX_BUDGET_SAMPLES,
    Batches,
    can_generate,
    describe_needed_data,
    generate_batches,
    read_batches,
    stream_batches,
)
from asp.hf.loaded_model import LoadedModel, NoTokenizerError

# A model can generate its own data. The seeds differ so that it is not evaluated on the same
# samples that it was calibrated on.
CALIBRATION_SEED, EVAL_SEED = 0, 1
_MAX_GENERATED_EVAL_SAMPLES = 16
_CALIBRATION_SPLITS = ("train", "validation")
_DISTILLATION_RATIO = 4  # Without --distill-steps, distillation reads this many times as much data.


@dataclass
class _Stream(Iterable[dict[str, Any]]):
    """Batches that can be iterated over several times, and are read anew each time."""

    read: Callable[[], Iterator[dict[str, Any]]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.read()


class Data:
    """A command's `--calibration` and `--eval` data.

    Creating one only opens the files, so that a bad file fails before the model is loaded.

    Attributes:
        calibration: The batches to calibrate on. `read` fills this list, if there are any.
        evaluation: The batches to measure accuracy on. `read` fills this list, if there are any.
        held_out: Batches like the calibration batches, to check a budget on. They are also the
            evaluation batches, unless `--eval` is given.
        origin: Text for the printed report. If there are evaluation batches, it says where they
            come from. Otherwise it is a sentence that says why there are none, or "".
    """

    def __init__(self, options: argparse.Namespace) -> None:
        for flag in ("field", "encoding"):
            if getattr(options, flag) and not (options.calibration or options.eval):
                raise ValueError(
                    f"--{flag} describes --calibration or --eval, and neither is given."
                )
        calibration = open_data(options.calibration, options, _CALIBRATION_SPLITS)
        evaluation = open_data(options.eval, options)
        if calibration and evaluation and calibration.starts_like(evaluation):
            warnings.warn(
                "--eval and --calibration begin with the same sample, so the accuracy loss will be "
                "underestimated. Leave --eval out to measure on held-out calibration data.",
                stacklevel=1,
            )
        self._options, self._calibration_file, self._eval_file = options, calibration, evaluation
        self.calibration: Batches = []
        self.evaluation: Batches = []
        self.held_out: Batches = []
        self.origin = ""

    def read(
        self, loaded: LoadedModel, self_calibrate: bool = False, has_budget: bool = False
    ) -> None:
        """Read the files into batches for the model, and print what was read.

        The evaluation batches come from the first of these that is available: `--eval`, a held-out
        part of `--calibration`, and samples that the model generates. With `self_calibrate` the
        model also generates the calibration batches.
        """
        # `samples` counts images, sounds, or texts of `length` tokens.
        samples, length = self._options.samples, self._options.sequence_length
        if self._calibration_file:
            hold_out = has_budget or not self._eval_file
            self.calibration, self.held_out = read_batches(
                self._calibration_file,
                loaded,
                samples,
                length,
                hold_out=hold_out,
                for_budget=has_budget,
            )
            self.evaluation = self.held_out
            self.origin = "calibration data that was held out" if self.evaluation else ""
            print(self._calibration_file)  # Prints how many samples were read, and the first one.
        if self._eval_file:
            self.evaluation, _ = read_batches(self._eval_file, loaded, samples, length)
            self.origin = repr(str(self._eval_file.path))
            print(self._eval_file)
            # Run one batch and discard the result, so that data that the model rejects fails now
            # and not after pruning or quantizing.
            asp.compare(loaded.model, loaded.model, self.evaluation[:1])
        if self_calibrate:
            self.calibration = generate_batches(loaded, samples, length, CALIBRATION_SEED)
            print("Calibrating on samples that the model generated. Your own data may do better.")
        # Causal language models can generate, and so can diffusion pipelines that need no prompt.
        needs_held_out = self_calibrate and has_budget
        if (needs_held_out or not self.evaluation) and can_generate(loaded):
            samples = min(samples, _MAX_GENERATED_EVAL_SAMPLES)
            try:
                generated = generate_batches(loaded, samples, length, EVAL_SEED)
                self.held_out = generated if self_calibrate else []
                if not self.evaluation:
                    self.evaluation = generated
                    self.origin = "samples that the original model generated"
            except NoTokenizerError:
                self.origin = "The model has no tokenizer that loads. "
            except Exception as error:  # A model that fails to generate can still be pruned.
                self.origin = f"The model made no samples ({first_line(error)}). "

    def for_distilling(self, loaded: LoadedModel) -> Iterable[dict[str, Any]]:
        """Return the batches to distill on. Call `read` first.

        Pruning has already fitted the model to the calibration batches, so the data that follows
        them teaches more. They are used again only if little follows.
        """
        source, options = self._calibration_file, self._options
        if source is None or source.path.is_fifo():  # A pipe cannot be read again.
            return self.calibration

        def read() -> Iterator[dict[str, Any]]:
            again = open_data(source.path, options, _CALIBRATION_SPLITS, max_files=sys.maxsize)
            assert again is not None
            return stream_batches(again, loaded, options.sequence_length, skip=source.count)

        further = list(itertools.islice(read(), _DISTILLATION_RATIO * len(self.calibration)))
        if len(further) < len(self.calibration):
            return self.calibration + further
        return _Stream(read) if options.distill_steps else further


def require_self_calibration(loaded: LoadedModel, alternative: str) -> None:
    """Raise if the model cannot generate its own data. `alternative` ends the error message."""
    if not can_generate(loaded):
        data = describe_needed_data(loaded)
        advice = f"Give it {data} with --calibration." if data else "Calibrate it in Python."
        raise ValueError(
            f"{loaded.class_name} needs calibration data to stay accurate, and cannot generate its "
            f"own. {advice}{alternative}"
        )
    if loaded.is_transformer:  # A model of the transformers library, and not a diffusion model.
        try:
            loaded.tokenizer()
        except NoTokenizerError as error:
            raise ValueError(f"calibration needs a tokenizer. {error}{alternative}") from error


def open_data(
    path: Path | None,
    options: argparse.Namespace,
    splits: tuple[str, ...] = ("test", "validation"),
    max_files: int | None = None,
) -> DataSource | None:
    """Open the data at `path`, if one is given.

    If the data has several splits, the first of `splits` that it has is read. The default suits
    evaluation. The default `max_files`, the limit on images or sounds, leaves enough to hold out.
    """
    if path is None:
        return None
    # --field names a column, and applies to both --calibration and --eval. Plain text, such as a
    # .txt or .md file, has no columns, so --field is normally an error for it. It is ignored if the
    # other data path is not plain text, since the option is then meant for that path.
    others = {options.calibration, options.eval} - {None, path}
    return DataSource(
        path,
        options.field,
        splits=splits,
        max_files=max_files or 2 * options.samples + MAX_BUDGET_SAMPLES,
        encoding=options.encoding,
        plain_text_ignores_field=not all(map(is_plain_text, others)),
    )
