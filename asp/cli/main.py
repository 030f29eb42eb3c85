"""Run a command, and report its failure in one line."""

from __future__ import annotations

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from asp.cli.options import parser

_MODULES = {"compress": "convert", "decompress": "convert"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Samples and answers may hold characters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            module = _MODULES.get(options.command, options.command)
            importlib.import_module(f"asp.cli.{module}").run(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        _say("interrupted.")
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("ASP_TRACEBACK"):
            raise
        is_explained = isinstance(error, (ValueError, OSError, ImportError))
        _say(str(error) if is_explained else f"{type(error).__name__}: {error}")
        return 1
    return 0


def _say(message: str) -> None:
    line = " ".join(message.split())
    print("asp:", line if line.isprintable() else ascii(line), file=sys.stderr)
