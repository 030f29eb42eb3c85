"""The command's options. Nothing here imports torch, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any, NoReturn

from asp.pruning import methods

_SOURCE = "a folder or a Hugging Face hub name"
_DATA = (
    "a text, JSON, CSV, TSV, Excel, Parquet or Arrow file, a folder of images or sounds, or a hub "
    "data set"
)
_ALGOS = ("mask_1d", "mask_2d_greedy", "mask_2d_best")
_QUANTIZED_TYPES = ("int8",)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="asp", description="N:M (2:4) sparsity for PyTorch models.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str, source: str, which: str = _SOURCE) -> Any:
        own = commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.")
        own.add_argument("source", metavar=source, help=which)
        return own

    prune = command("prune", "prune a model, save it compressed, and say what that cost", "MODEL")
    prune.add_argument("--out", type=Path, required=True, metavar="DIR")
    _add_pruning(prune)
    _add_calibration(prune)
    _add_device(prune)
    _add_shard_size(prune)
    _add_overwrite(prune)

    quantize = command("quantize", "quantize a model, save it, and say what that cost", "MODEL")
    quantize.add_argument("--out", type=Path, required=True, metavar="DIR")
    quantize.add_argument(
        "--weights",
        dest="quantize",
        type=str.lower,
        choices=_QUANTIZED_TYPES,
        default=_QUANTIZED_TYPES[0],
        help="the type to store the weights in; int8",
    )
    _add_exclude(quantize, "in floating point")
    _add_dtype(quantize)
    _add_quantization_data(quantize)
    _add_shard_size(quantize)
    _add_overwrite(quantize)

    compare = command("compare", "measure how far a model lies from a reference", "MODEL")
    compare.add_argument("reference", metavar="REFERENCE", help="such as the dense model")
    compare.add_argument(
        "--eval", type=Path, metavar="DATA", help=f"{_DATA}; default: the reference's own text"
    )
    _add_windows(compare)
    _add_dtype(compare)
    _add_device(compare)
    compare.add_argument("--json", action="store_true", help="print JSON instead of a table")

    inspect = command("inspect", "list each tensor's pattern, density and size", "PATH")
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")

    for name, does in (
        ("compress", "store a checkpoint without its zeros"),
        ("decompress", "write a plain checkpoint that any tool opens"),
    ):
        convert = command(name, does, "SRC")
        convert.add_argument("target", metavar="DST", type=Path, help="a folder; it may be SRC")
        _add_shard_size(convert)
        _add_overwrite(convert)

    bench = command("bench", "time a model dense and sparse on this machine", "MODEL")
    _add_pruning(bench, "of a model that is still dense")
    bench.add_argument(
        "--tokens", type=_positive, nargs="+", help="default: 128, and for a causal model 1 too"
    )
    bench.add_argument("--batch", type=_positive, default=1)
    bench.add_argument("--threads", type=_positive, help="default: torch's")
    bench.add_argument("--seconds", type=_positive, default=5, help="to time each case for")

    export = command("export", "compile a model for this machine, into one file", "MODEL")
    export.add_argument("--out", type=Path, required=True, metavar="FILE")
    export.add_argument(
        "--max-length",
        type=_positive,
        metavar="TOKENS",
        help="of an input, with a causal model's answer; default: the model's own limit",
    )
    _add_precision(export)
    _add_quantization_data(export)
    _add_overwrite(export)

    _add_generating(
        command("generate", "answer a prompt, or chat", "FILE", "a causal model from asp export")
    )
    return top


def _add_generating(command: argparse.ArgumentParser) -> None:
    prompt = command.add_argument(
        "prompt",
        metavar="[PROMPT]",
        help="default: all of standard input; in a terminal, each line is a turn",
    )
    prompt.required = False  # with nargs="?", Python before 3.12 misses one that follows a flag
    command.add_argument("--prompt", metavar="PROMPT", help="the same")
    either = command.add_mutually_exclusive_group()
    either.add_argument("--system", metavar="TEXT", help="a chat's system message")
    either.add_argument("--raw", action="store_true", help="skip the chat template")
    command.add_argument("--max-new-tokens", type=_positive, default=256, metavar="N", help="256")
    command.add_argument("--threads", type=_positive, help="default: torch's")
    group = command.add_argument_group("sampling", "the defaults are the model's")
    group.add_argument("--temperature", type=float, help="0 always takes the likeliest token")
    group.add_argument("--top-k", type=int, metavar="K")
    group.add_argument("--top-p", type=float, metavar="P")
    group.add_argument("--repetition-penalty", type=float, metavar="FACTOR")
    group.add_argument("--seed", type=int, help="default: a new one for each run")


def _add_pruning(command: argparse.ArgumentParser, description: str | None = None) -> None:
    group = command.add_argument_group("pruning", description)
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--pattern", type=_pattern, default=(2, 4), metavar="N:M", help="keep N of every M; 2:4"
    )
    either.add_argument("--sparsity", type=float, help="prune this fraction, without structure")
    group.add_argument("--algo", type=str.lower, choices=_ALGOS, default=_ALGOS[0])
    _add_exclude(group, "dense")
    _add_precision(command)


def _add_exclude(group: Any, left_as: str) -> None:
    group.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help=f"layers to leave {left_as}, by name or glob",
    )


def _add_precision(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--quantize",
        type=str.lower,
        choices=_QUANTIZED_TYPES,
        help="quantize the weights, for a CPU",
    )
    _add_dtype(command)


def _add_dtype(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="default: the stored one"
    )


def _add_calibration(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("accuracy", f"DATA is {_DATA}")
    either = group.add_mutually_exclusive_group()
    either.add_argument("--calibration", type=Path, metavar="DATA", help="inputs to prune by")
    either.add_argument(
        "--self-calibrate",
        action="store_true",
        help="calibrate a causal model on text that it generates, as happens without --calibration",
    )
    group.add_argument(
        "--max-divergence",
        type=_budget,
        metavar="D",
        help="leave layers 8:16 or dense, so that the divergence stays under this",
    )
    group.add_argument(
        "--method",
        choices=methods.names(),
        default="admm",
        help="default: admm; magnitude needs no data, but the result needs fine-tuning",
    )
    group.add_argument("--distill", action="store_true", help="then fine-tune on those inputs")
    _add_evaluation(group)


def _add_quantization_data(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("accuracy of quantization", f"DATA is {_DATA}")
    group.add_argument(
        "--calibration", type=Path, metavar="DATA", help="inputs in which to find outliers"
    )
    _add_evaluation(group)


def _add_evaluation(group: Any) -> None:
    group.add_argument(
        "--eval",
        type=Path,
        metavar="DATA",
        help="measure the cost on this; default: held-out calibration",
    )
    _add_windows(group)


def _add_windows(group: Any) -> None:
    group.add_argument(
        "--field", metavar="NAME", help="the column to read, or two as in query,passage"
    )
    group.add_argument(
        "--encoding", metavar="NAME", help="of a text file, such as cp1252; default: detected"
    )
    group.add_argument(
        "--samples", type=_positive, default=64, help="windows, images or sounds to read; 64"
    )
    group.add_argument(
        "--sequence-length", type=_positive, default=256, metavar="TOKENS", help="of a window; 256"
    )


def _add_device(command: argparse.ArgumentParser) -> None:
    command.add_argument("--device", default="cpu", help="where the work runs, such as cuda; cpu")


def _add_overwrite(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files that asp did not write, or the source model itself",
    )


def _add_shard_size(command: argparse.ArgumentParser) -> None:
    command.add_argument("--max-shard-size", metavar="SIZE", help="default: 512MB")


def _pattern(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+):(\d+)", text.strip())
    if found is None or not 1 <= int(found[1]) < int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no N:M with 1 <= N < M, such as 2:4")
    return int(found[1]), int(found[2])


def _budget(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number from 0 on")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)
