"""Chooses the batches that a command calibrates on, and those that it measures accuracy on."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import asp
from asp._text import first_line
from asp.data.folders import is_plain_text
from asp.data.source import DataSource
from asp.hf.batches import Batches, can_generate, generate_batches, read_batches
from asp.hf.loaded_model import LoadedModel, NoTokenizerError

# The seeds differ, so that a model is not evaluated on the samples that it generated to calibrate.
CALIBRATION_SEED, EVAL_SEED = 0, 1
_MAX_GENERATED_EVAL_SAMPLES = 16


class Data:
    """A command's `--calibration` and `--eval` data.

    Creating one only opens the files, so that a bad file fails before the model is loaded.

    Attributes:
        calibration: The batches to calibrate on. `read` fills this list, if there are any.
        evaluation: The batches to measure accuracy on. `read` fills this list, if there are any.
        origin: Where the evaluation batches come from. If there are none, it is a sentence that
            says why, or "".
    """

    def __init__(self, options: argparse.Namespace) -> None:
        for flag in ("field", "encoding"):
            if getattr(options, flag) and not (options.calibration or options.eval):
                raise ValueError(
                    f"--{flag} describes --calibration or --eval, and neither is given."
                )
        calibration = open_data(options.calibration, options, splits=("train", "validation"))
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
        self.origin = ""

    def read(self, loaded: LoadedModel, self_calibrate: bool = False) -> None:
        """Read the files into batches for the model, and print what was read.

        The evaluation batches come from the first of these that is available: `--eval`, a held-out
        part of `--calibration`, and samples that the model generates. With `self_calibrate` the
        model also generates the calibration batches.
        """
        samples, length = self._options.samples, self._options.sequence_length
        if self._calibration_file:
            self.calibration, self.evaluation = read_batches(
                self._calibration_file, loaded, samples, length, hold_out=not self._eval_file
            )
            self.origin = "calibration data that was held out" if self.evaluation else ""
            print(self._calibration_file)
        if self._eval_file:
            self.evaluation, _ = read_batches(self._eval_file, loaded, samples, length)
            self.origin = repr(str(self._eval_file.path))
            print(self._eval_file)
            # If the model rejects this data, fail now and not after the long work.
            asp.compare(loaded.model, loaded.model, self.evaluation[:1])
        if self_calibrate:
            self.calibration = generate_batches(loaded, samples, length, CALIBRATION_SEED)
            print("Calibrating on samples that the model generated. Your own data may do better.")
        if not self.evaluation and can_generate(loaded):
            samples = min(samples, _MAX_GENERATED_EVAL_SAMPLES)
            try:
                self.evaluation = generate_batches(loaded, samples, length, EVAL_SEED)
                self.origin = "samples that the original model generated"
            except NoTokenizerError:
                self.origin = "The model has no tokenizer that loads. "
            except Exception as error:  # A model that fails to generate can still be pruned.
                self.origin = f"The model made no samples ({first_line(error)}). "


def open_data(
    path: Path | None, options: argparse.Namespace, splits: tuple[str, ...] = ("test", "validation")
) -> DataSource | None:
    """Open the data at `path`, if one is given. The default `splits` are those for evaluation."""
    if path is None:
        return None
    # One --field serves both --calibration and --eval. If the other of the two has columns, this
    # one may be plain text, which has none.
    others = {options.calibration, options.eval} - {None, path}
    return DataSource(
        path,
        options.field,
        splits=splits,
        max_files=2 * options.samples,  # The extra files leave enough to hold some out.
        encoding=options.encoding,
        plain_text_ignores_field=not all(map(is_plain_text, others)),
    )
