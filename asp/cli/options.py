"""The `asp` command's options and help texts. Nothing here imports torch, so `--help` is fast."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from asp.pruning import methods

_MODEL = "a model's folder, or its name on the Hugging Face hub"
_EXPORT = "a file from asp export"
_MODEL_OR_EXPORT = f"{_MODEL}, or {_EXPORT}"
_DATA = (
    "DATA is a text, JSON, CSV, TSV, Excel, Parquet or Arrow file, a folder of images or sounds, "
    "or the name of a data set on the Hugging Face hub."
)
_DTYPES = ("float32", "bfloat16", "float16")
# These repeat the mask algorithms of asp.masks and the number formats of asp.formats, because
# importing those packages would import torch.
_ALGOS = ("mask_1d", "mask_2d_greedy", "mask_2d_best")
_NUMBER_FORMATS = ("int8", "int4")


class _Parser(argparse.ArgumentParser):
    """Reports a usage error in one line, without argparse's usage summary."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    """Build the parser. Every subcommand stores its first argument as `source`."""
    top = _Parser(prog="asp", description="N:M (2:4) sparsity for PyTorch models.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, source: str, help: str = _MODEL) -> _Parser:
        """Add a subcommand. `source` and `help` are the metavar and help of its first argument."""
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        subparser = commands.add_parser(name, help=purpose, description=sentence)
        subparser.add_argument("source", metavar=source, help=help)
        return subparser

    prune = command("prune", "prune a model, save it compressed, and measure its accuracy", "MODEL")
    quantize = command("quantize", "quantize a model, save it, and measure its accuracy", "MODEL")
    compare = command(
        "compare", "measure how much two models' outputs differ", "MODEL", _MODEL_OR_EXPORT
    )
    inspect = command("inspect", "list each tensor's pattern, density and size", "PATH")
    compress = command("compress", "store a checkpoint without its zeros", "SRC")
    decompress = command("decompress", "write a plain checkpoint that any tool opens", "SRC")
    bench = command(
        "bench", "time a model dense and sparse on this machine", "MODEL", _MODEL_OR_EXPORT
    )
    export = command("export", "compile a model for this machine into one file", "MODEL")
    generate = command("generate", "answer a prompt, or chat", "FILE", _EXPORT)
    serve = command("serve", "answer HTTP requests, with OpenAI's routes", "FILE", _EXPORT)

    # What is written, and where.
    savers, loaders = [prune, quantize, compress, decompress], [prune, quantize, compare, bench]
    _add([prune, quantize], "--out DIR", "the folder to save in", type=Path, required=True)
    _add([export], "--out FILE", "the .pt2 file to write", type=Path, required=True)
    _add([compress, decompress], "target DST", "the folder to save in; it may be SRC", type=Path)
    _add(savers, "--max-shard-size SIZE", "the largest weights file to write", default="512MB")
    overwrite = "allow replacing the source model, or files that asp did not write"
    _flag([*savers, export], "--overwrite", overwrite)
    _flag([compare, inspect], "--json", "print JSON instead of a table")

    # How the model is loaded and run.
    _add([compare], "reference REFERENCE", "the model to compare with, usually the dense original")
    _add([*loaders, export], "--dtype", "convert the model to this dtype", choices=_DTYPES)
    _add([prune, compare], "--device", "where to compute, such as cuda", default="cpu")
    _add([bench, generate], "--threads N", "CPU threads (default: as in PyTorch)", type=_positive)
    longest = "the longest sequence, including generated tokens (default: the model's own limit)"
    _add([export], "--max-length TOKENS", longest, type=_positive)

    # Quantizing. `asp quantize` calls the option --weights, and the others call it --quantize.
    formats = {"dest": "quantize", "type": str.lower, "choices": _NUMBER_FORMATS}
    _add([prune, bench, export], "--quantize", "also quantize the weights, for a CPU", **formats)
    _add([quantize], "--weights", "the weights' number format", default="int8", **formats)
    name_list = {"nargs": "+", "action": "extend", "default": []}
    _add([quantize], "--exclude NAME", "layers not to quantize, by name or glob", **name_list)

    # Pruning.
    if_dense = "These options apply only if the model is still dense."
    pruning = [prune.add_argument_group("pruning"), bench.add_argument_group("pruning", if_dense)]
    one_of = [group.add_mutually_exclusive_group() for group in pruning]
    keep = "keep N of every M weights (default: 2:4; `prune` then adds a default budget)"
    _add(one_of, "--pattern N:M", keep, type=_pattern)
    _add(one_of, "--sparsity FRACTION", "prune this fraction, with no N:M pattern", type=float)
    algo = "how to choose a mask; the 2d ones keep N:M in the transposed weight too"
    _add(pruning, "--algo", algo, type=str.lower, choices=_ALGOS, default="mask_1d")
    _add(pruning, "--exclude NAME", "layers to leave dense, by name or glob", **name_list)

    _add_accuracy(prune, [quantize, export], compare)
    _add_timing(bench)
    _add_generating(generate)
    _add_serving(serve)
    return top


def _add_accuracy(prune: _Parser, quantizers: list[_Parser], compare: _Parser) -> None:
    """Add the options for calibrating, for measuring accuracy, and for reading the data.

    `quantizers` are the subcommands that quantize without pruning.
    """
    pruning = prune.add_argument_group("accuracy", _DATA)
    one_of = [pruning.add_mutually_exclusive_group()]
    _add(one_of, "--calibration DATA", "typical inputs, to choose and refit weights by", type=Path)
    _flag(one_of, "--self-calibrate", "let the model generate the data, as without --calibration")
    method = "how to prune; magnitude needs no data, but its result needs fine-tuning"
    # The default, "admm", refits the kept weights to each layer's original outputs.
    _add([pruning], "--method", method, choices=methods.names(), default="admm")
    _add_budgets([pruning], "prune sensitive layers less")
    _flag([pruning], "--distill", "then fine-tune the model to match the original's outputs")
    steps = "distill for N steps, streaming all of --calibration; an interrupted command resumes"
    _add([pruning], "--distill-steps N", steps, type=_positive)

    # `groups` grows as it goes: each option below is added to the groups that it holds by then.
    groups = [command.add_argument_group("quantization accuracy", _DATA) for command in quantizers]
    _add(groups, "--calibration DATA", "typical inputs, to adapt the rounding to", type=Path)
    _add_budgets(groups, "with int4, keep fragile layers in int8")
    groups.append(pruning)
    measure = "the inputs to measure accuracy on"
    _add(groups, "--eval DATA", f"{measure} (default: held-out calibration data)", type=Path)
    groups.append(comparing := compare.add_argument_group("data", _DATA))
    _add([comparing], "--eval DATA", f"{measure} (default: REFERENCE generates them)", type=Path)
    # `compare` has no --calibration, but the shared code that opens data reads that option.
    compare.set_defaults(calibration=None)
    _add(groups, "--field NAME", "the column to read, or two for text pairs, as in query,passage")
    _add(groups, "--encoding NAME", "the text files' encoding, such as cp1252 (default: detected)")
    _add(groups, "--samples N", "sequences, images or sounds to read", type=_positive, default=64)
    _add(groups, "--sequence-length N", "tokens in each sequence", type=_positive, default=256)


def _add_budgets(groups: Sequence[argparse._ArgumentGroup], remedy: str) -> None:
    """Add the two limits on the accuracy loss. `remedy` says how the command stays within them."""
    budgets = [group.add_mutually_exclusive_group() for group in groups]
    agreement = f"{remedy}, so that this share of the original's answers stays"
    _add(budgets, "--min-agreement A", agreement, type=_fraction)
    # The divergence is measured from the original's outputs. It is the mean KL divergence for
    # logits, and the relative squared error for other outputs.
    divergence = f"{remedy}, so that the divergence stays below D"
    _add(budgets, "--max-divergence D", divergence, type=_non_negative)


def _add_timing(bench: _Parser) -> None:
    """Add the options of `asp bench` that say what to time."""
    lengths = "sequence lengths to time (default: 128, and also 1 for a causal language model)"
    _add([bench], "--tokens N", lengths, type=_positive, nargs="+")
    _add([bench], "--batch N", "the batch size", type=_positive, default=1)
    _add([bench], "--seconds N", "how long to time each input", type=_positive, default=5)


def _add_generating(generate: _Parser) -> None:
    """Add the prompt, chat and sampling options of `asp generate`."""
    prompt = "the text to answer; without it, read standard input, or chat in a terminal"
    # The prompt is made optional by clearing `required`. nargs="?" would be usual, but before
    # Python 3.12 it misses a prompt that follows an option.
    generate.add_argument("prompt", metavar="[PROMPT]", help=prompt).required = False
    one_of = [generate.add_mutually_exclusive_group()]
    _add(one_of, "--system TEXT", "the chat's system message")
    _flag(one_of, "--raw", "continue the prompt as it is, without the chat template")
    _add([generate], "--max-new-tokens N", "the answer's token limit", type=_positive, default=256)
    stop = "end the answer before this text; may be given several times"
    _add([generate], "--stop TEXT", stop, dest="stop_strings", action="append")
    group = [generate.add_argument_group("sampling", "The defaults are the model's own.")]
    _add(group, "--temperature T", "higher is more random; 0 takes the likeliest token", type=float)
    _add(group, "--top-k K", "sample among the K likeliest tokens", type=int)
    _add(group, "--top-p P", "sample among the likeliest tokens, up to probability P", type=float)
    _add(group, "--repetition-penalty FACTOR", "above 1, discourages repeated tokens", type=float)
    _add(group, "--seed N", "makes sampling repeatable (default: new for each run)", type=int)


def _add_serving(serve: _Parser) -> None:
    """Add the options of `asp serve`."""
    host = "the address to listen on; any but a loopback address needs an API key"
    _add([serve], "--host ADDRESS", host, default="127.0.0.1")
    _add([serve], "--port N", "the port; 0 picks a free one", type=_port, default=8000)
    key = "the bearer token that clients must send (default: ASP_API_KEY, which ps does not show)"
    _add([serve], "--api-key KEY", key)
    _add([serve], "--name NAME", "the model's name in responses (default: the file's)")
    _add([serve], "--workers N", "processes, each with its own model", type=_positive, default=1)
    threads = "CPU threads for each worker (default: the workers share the cores)"
    _add([serve], "--threads N", threads, type=_positive)
    queue = "requests that a worker runs or holds waiting; more get the status 429"
    _add([serve], "--max-queue N", queue, type=_positive, default=512)
    batch = "answers that a language model generates at a time"
    _add([serve], "--max-batch N", batch, type=_positive, default=16)


def _add(
    targets: Sequence[argparse._ActionsContainer], usage: str, help: str, **settings: Any
) -> None:
    """Add one argument to each of these subcommands or groups, and show its default in the help.

    `usage` is the argument's name, optionally followed by its metavar, as in "--out DIR".
    """
    name, _, metavar = usage.partition(" ")
    help += " (default: %(default)s)" if settings.get("default") else ""
    for target in targets:
        target.add_argument(name, metavar=metavar or None, help=help, **settings)


def _flag(targets: Sequence[argparse._ActionsContainer], name: str, help: str) -> None:
    """Add an option that takes no value to each of these subcommands or groups."""
    for target in targets:
        target.add_argument(name, action="store_true", help=help)


def _pattern(text: str) -> tuple[int, int]:
    """Parse a pattern such as "2:4" into (N, M)."""
    found = re.fullmatch(r"(\d+):(\d+)", text.strip())
    if found is None or not 1 <= int(found[1]) < int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not an N:M with 1 <= N < M, such as 2:4")
    return int(found[1]), int(found[2])


def _non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, such as 0.95, got {text!r}")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
