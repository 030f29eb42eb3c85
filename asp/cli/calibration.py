"""Choose the batches that a command calibrates on, and those that it measures the cost on."""

from __future__ import annotations

import argparse
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import asp
from asp.data.reading import Reading
from asp.hf.batches import Batches, can_generate, open_data, own_batches, read_batches
from asp.hf.loaded_model import LoadedModel, NoTokenizerError

EVAL_SPLITS = ("test", "validation")
CALIBRATION_SEED, EVAL_SEED = 0, 1  # For the samples that a model generates itself.
_OWN_EVAL_SAMPLES = 16


class DataFiles(NamedTuple):
    calibration: Reading | None
    evaluation: Reading | None


@dataclass
class Data:
    calibration: Batches = field(default_factory=list)
    evaluation: Batches = field(default_factory=list)
    origin: str = ""  # Describes the evaluation batches. If there are none, it may say why.


def open_data_files(options: argparse.Namespace) -> DataFiles:
    """Open `--calibration` and `--eval`, so that a bad file fails before the model is loaded."""
    if not (options.calibration or options.eval):
        for flag in ("field", "encoding"):
            if getattr(options, flag):
                raise ValueError(
                    f"--{flag} describes --calibration or --eval, and neither is given."
                )
    calibration = open_data(options.calibration, options, "train", "validation")
    evaluation = open_data(options.eval, options, *EVAL_SPLITS)
    if calibration and evaluation and calibration.starts_as(evaluation):
        warnings.warn(
            "--eval and --calibration begin with the same sample, so the accuracy loss will be "
            "underestimated. Leave --eval out to measure on held-out calibration data.",
            stacklevel=1,
        )
    return DataFiles(calibration, evaluation)


def read_data(
    opened: LoadedModel,
    files: DataFiles,
    options: argparse.Namespace,
    *,
    self_calibrate: bool = False,
) -> Data:
    """Read the files. A model that generates samples supplies whatever the files do not."""
    data = Data()
    if files.calibration:
        data.calibration, data.evaluation = read_batches(
            files.calibration, opened, options, holds_out=not files.evaluation
        )
        data.origin = "calibration data that was held out" if data.evaluation else ""
        print(files.calibration)
    if files.evaluation:
        data.evaluation = read_batches(files.evaluation, opened, options)[0]
        data.origin = repr(str(files.evaluation.path))
        print(files.evaluation)
        # If the model rejects this data, fail now and not after the long work.
        asp.compare(opened.model, opened.model, data.evaluation[:1])
    if self_calibrate:
        data.calibration = own_batches(opened, options, options.samples, CALIBRATION_SEED)
        print("Calibrating on samples that the model generated. Your own data may do better.")
    if not data.evaluation and can_generate(opened):
        count = min(options.samples, _OWN_EVAL_SAMPLES)
        try:
            data.evaluation = own_batches(opened, options, count, EVAL_SEED)
            data.origin = "samples that the original model generated"
        except NoTokenizerError:
            data.origin = "The model has no tokenizer that opens. "
        except Exception as error:  # The command's own job does not need the model to generate.
            data.origin = f"The model made no samples ({str(error).partition(chr(10))[0]}). "
    return data
