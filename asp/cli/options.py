"""The command's options and help texts. Nothing here imports torch, so `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import re
from argparse import ArgumentParser
from pathlib import Path
from typing import NoReturn

from asp.pruning import methods

_MODEL = "a model's folder, or its name on the Hugging Face hub"
_DATA = (
    "DATA is a text, JSON, CSV, TSV, Excel, Parquet or Arrow file, a folder of images or sounds, "
    "or the name of a data set on the Hugging Face hub."
)
_THREADS = "the number of CPU threads (default: PyTorch's choice)"
_ALGOS = ("mask_1d", "mask_2d_greedy", "mask_2d_best")
# asp.formats.table has the same names, but importing it would import torch.
_NUMBER_FORMATS = ("int8",)


class _Parser(ArgumentParser):
    """Reports a usage error in one line, without argparse's usage summary."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parser() -> ArgumentParser:
    """Build the parser. Every subcommand stores its first argument as `source`."""
    top = _Parser(prog="asp", description="N:M (2:4) sparsity for PyTorch models.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, source: str, source_help: str = _MODEL) -> ArgumentParser:
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        subparser = commands.add_parser(name, help=purpose, description=sentence)
        subparser.add_argument("source", metavar=source, help=source_help)
        return subparser

    prune = command("prune", "prune a model, save it compressed, and measure accuracy", "MODEL")
    quantize = command("quantize", "quantize a model, save it, and measure accuracy", "MODEL")
    compare = command("compare", "measure how far two models' outputs differ", "MODEL")
    inspect = command("inspect", "list each tensor's pattern, density and size", "PATH")
    compress = command("compress", "store a checkpoint without its zeros", "SRC")
    decompress = command("decompress", "write a plain checkpoint that any tool opens", "SRC")
    bench = command("bench", "time a model dense and sparse on this machine", "MODEL")
    export = command("export", "compile a model for this machine into one file", "MODEL")
    generate = command("generate", "answer a prompt, or chat", "FILE", "a file from asp export")

    _add_pruning(prune)
    _add_accuracy_of_pruning(prune)
    _add_quantizing(quantize)
    _add_comparing(compare)
    _add_pruning(bench, "These options apply only if the model is still dense.")
    _add_timing(bench)
    _add_exporting(export)
    _add_generating(generate)

    # Each loop below adds an option that several subcommands share.
    for subparser in (prune, quantize):
        subparser.add_argument(
            "--out", type=Path, required=True, metavar="DIR", help="the folder to save the model in"
        )
    for subparser in (compress, decompress):
        subparser.add_argument("target", metavar="DST", type=Path, help="a folder; it may be SRC")
    for subparser in (prune, bench, export):
        subparser.add_argument(
            "--quantize", type=str.lower, choices=_NUMBER_FORMATS, help="also quantize, for a CPU"
        )
    for subparser in (prune, quantize, compare, bench, export):
        subparser.add_argument(
            "--dtype",
            choices=("float32", "bfloat16", "float16"),
            help="load the model in this dtype (default: the checkpoint's dtype)",
        )
    for subparser in (prune, compare):
        subparser.add_argument("--device", default="cpu", help="where to compute (default: cpu)")
    for subparser in (compare, inspect):
        subparser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    for subparser in (prune, quantize, compress, decompress):
        subparser.add_argument(
            "--max-shard-size", metavar="SIZE", help="the largest weights file (default: 512MB)"
        )
    for subparser in (prune, quantize, compress, decompress, export):
        subparser.add_argument(
            "--overwrite",
            action="store_true",
            help="allow replacing the source model, or files that asp did not write",
        )
    return top


def _add_pruning(command: ArgumentParser, description: str | None = None) -> None:
    group = command.add_argument_group("pruning", description)
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--pattern", type=_pattern, default="2:4", metavar="N:M", help="keep N of M (default: 2:4)"
    )
    either.add_argument("--sparsity", type=float, help="prune this fraction, with no N:M pattern")
    group.add_argument(
        "--algo",
        type=str.lower,
        choices=_ALGOS,
        default=_ALGOS[0],
        help="the 2d masks also keep the pattern in the transposed weight (default: mask_1d)",
    )
    _add_exclude(group, "layers to leave dense, by name or glob")


def _add_accuracy_of_pruning(command: ArgumentParser) -> None:
    group = command.add_argument_group("accuracy", _DATA)
    either = group.add_mutually_exclusive_group()
    _add_data(either, "--calibration", "typical inputs, used to choose and refit the kept weights")
    either.add_argument(
        "--self-calibrate",
        action="store_true",
        help="calibrate on samples that the model generates (the default without --calibration)",
    )
    group.add_argument(
        "--max-divergence",
        type=_non_negative,
        metavar="D",
        help="leave sensitive layers 8:16 or dense, so that the divergence stays below D",
    )
    group.add_argument(
        "--method",
        choices=methods.names(),
        default="admm",
        help="how to prune (default: admm); magnitude needs no data, but then needs fine-tuning",
    )
    group.add_argument(
        "--distill", action="store_true", help="then fine-tune to match the original's outputs"
    )
    _add_evaluation(group, "held-out calibration data")


def _add_quantizing(command: ArgumentParser) -> None:
    command.add_argument(
        "--weights",
        dest="quantize",  # The other subcommands call this option --quantize.
        type=str.lower,
        choices=_NUMBER_FORMATS,
        default=_NUMBER_FORMATS[0],
        help="the number format to store the weights in (default: %(default)s)",
    )
    _add_exclude(command, "layers to leave in floating point, by name or glob")
    _add_accuracy_of_quantizing(command)


def _add_accuracy_of_quantizing(command: ArgumentParser) -> None:
    group = command.add_argument_group("accuracy of quantization", _DATA)
    _add_data(group, "--calibration", "typical inputs, used to find outliers in the activations")
    _add_evaluation(group, "held-out calibration data")


def _add_comparing(command: ArgumentParser) -> None:
    command.add_argument("reference", metavar="REFERENCE", help="usually the original, dense model")
    command.set_defaults(calibration=None)
    _add_evaluation(command.add_argument_group("data", _DATA), "samples that REFERENCE generates")


def _add_timing(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--tokens",
        type=_positive,
        nargs="+",
        help="sequence lengths to time (default: 128, and also 1 for a causal language model)",
    )
    add("--batch", type=_positive, default=1, help="the batch size (default: 1)")
    add("--threads", type=_positive, help=_THREADS)
    add("--seconds", type=_positive, default=5, help="how long to time each input (default: 5)")


def _add_exporting(command: ArgumentParser) -> None:
    command.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .pt2 file")
    command.add_argument(
        "--max-length",
        type=_positive,
        metavar="TOKENS",
        help="the longest sequence, including generated tokens (default: the model's own limit)",
    )
    _add_accuracy_of_quantizing(command)


def _add_generating(command: ArgumentParser) -> None:
    prompt = command.add_argument(
        "prompt", metavar="[PROMPT]", help="if omitted, read standard input, or chat in a terminal"
    )
    # nargs="?" would be usual, but before Python 3.12 it misses a prompt that follows an option.
    prompt.required = False
    either = command.add_mutually_exclusive_group()
    either.add_argument("--system", metavar="TEXT", help="the system message of the chat")
    either.add_argument("--raw", action="store_true", help="do not apply the chat template")
    command.add_argument(
        "--max-new-tokens", type=_positive, default=256, metavar="N", help="(default: 256)"
    )
    command.add_argument("--threads", type=_positive, help=_THREADS)
    add = command.add_argument_group("sampling", "The defaults are the model's own.").add_argument
    add("--temperature", type=float, help="higher is more random; 0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that sum to P")
    add("--repetition-penalty", type=float, metavar="FACTOR", help="above 1 discourages repeats")
    add("--seed", type=int, help="makes sampling repeatable (default: a new seed for each run)")


def _add_exclude(group: argparse._ActionsContainer, help: str) -> None:
    group.add_argument(
        "--exclude", nargs="+", action="extend", default=[], metavar="NAME", help=help
    )


def _add_data(group: argparse._ActionsContainer, flag: str, help: str) -> None:
    group.add_argument(flag, type=Path, metavar="DATA", help=help)


def _add_evaluation(group: argparse._ActionsContainer, default: str) -> None:
    """Add --eval, and the options that say how to read both it and --calibration."""
    _add_data(group, "--eval", f"the inputs to measure accuracy on (default: {default})")
    add = group.add_argument
    add("--field", metavar="NAME", help="the column to read; name two for pairs: query,passage")
    add("--encoding", metavar="NAME", help="the text encoding, such as cp1252 (default: detected)")
    add(
        "--samples",
        type=_positive,
        default=64,
        help="how many images, sounds, or sequences of --sequence-length to read (default: 64)",
    )
    add("--sequence-length", type=_positive, default=256, metavar="TOKENS", help="(default: 256)")


def _pattern(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+):(\d+)", text.strip())
    if found is None or not 1 <= int(found[1]) < int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not an N:M with 1 <= N < M, such as 2:4")
    return int(found[1]), int(found[2])


def _non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
