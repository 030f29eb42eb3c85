"""Chooses the batches that a command calibrates on, and those that it measures accuracy on."""

from __future__ import annotations

import argparse
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import asp
from asp.data.folders import is_plain_text
from asp.data.source import DataSource
from asp.hf.batches import Batches, can_generate, generate_batches, read_batches
from asp.hf.loaded_model import LoadedModel, NoTokenizerError

# The seeds differ, so that a model is not evaluated on the samples that it generated to calibrate.
CALIBRATION_SEED, EVAL_SEED = 0, 1
_MAX_GENERATED_EVAL_SAMPLES = 16


class DataFiles(NamedTuple):
    """The opened `--calibration` and `--eval`. Each is None if its option was not given."""

    calibration: DataSource | None
    evaluation: DataSource | None


@dataclass
class Data:
    """The batches that a command works with. Either list may be empty."""

    calibration: Batches = field(default_factory=list)
    evaluation: Batches = field(default_factory=list)
    # Where the evaluation batches come from. If there are none, a sentence that says why, or "".
    origin: str = ""


def open_data_files(options: argparse.Namespace) -> DataFiles:
    """Open `--calibration` and `--eval`, so that a bad file fails before the model is loaded."""
    for flag in ("field", "encoding"):
        if getattr(options, flag) and not (options.calibration or options.eval):
            raise ValueError(f"--{flag} describes --calibration or --eval, and neither is given.")
    calibration = open_data(options.calibration, options, splits=("train", "validation"))
    evaluation = open_data(options.eval, options)
    if calibration and evaluation and calibration.starts_like(evaluation):
        warnings.warn(
            "--eval and --calibration begin with the same sample, so the accuracy loss will be "
            "underestimated. Leave --eval out to measure on held-out calibration data.",
            stacklevel=1,
        )
    return DataFiles(calibration, evaluation)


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


def read_data(
    loaded: LoadedModel, files: DataFiles, options: argparse.Namespace, self_calibrate: bool = False
) -> Data:
    """Read the files into batches for the model, and print what was read.

    The evaluation batches come from the first of these that is available: `--eval`, a held-out
    part of `--calibration`, and samples that the model generates. With `self_calibrate` the model
    also generates the calibration batches.
    """
    data, samples, length = Data(), options.samples, options.sequence_length
    if files.calibration:
        data.calibration, data.evaluation = read_batches(
            files.calibration, loaded, samples, length, hold_out=not files.evaluation
        )
        data.origin = "calibration data that was held out" if data.evaluation else ""
        print(files.calibration)
    if files.evaluation:
        data.evaluation, _ = read_batches(files.evaluation, loaded, samples, length)
        data.origin = repr(str(files.evaluation.path))
        print(files.evaluation)
        # If the model rejects this data, fail now and not after the long work.
        asp.compare(loaded.model, loaded.model, data.evaluation[:1])
    if self_calibrate:
        data.calibration = generate_batches(loaded, samples, length, CALIBRATION_SEED)
        print("Calibrating on samples that the model generated. Your own data may do better.")
    if not data.evaluation and can_generate(loaded):
        samples = min(samples, _MAX_GENERATED_EVAL_SAMPLES)
        try:
            data.evaluation = generate_batches(loaded, samples, length, EVAL_SEED)
            data.origin = "samples that the original model generated"
        except NoTokenizerError:
            data.origin = "The model has no tokenizer that loads. "
        except Exception as error:  # A model that fails to generate can still be pruned and saved.
            data.origin = f"The model made no samples ({str(error).partition(chr(10))[0]}). "
    return data
