"""Runs a subcommand, and prints each warning or error as one line on standard error."""

from __future__ import annotations

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from asp.cli.options import parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. ASP_TRACEBACK=1 lets errors propagate."""
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Text from data or from a model may hold characters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notify(f"warning: {message}")
            # Import only this subcommand's module. Some modules import transformers, and the other
            # subcommands must work where it is not installed.
            module = "convert" if options.command in ("compress", "decompress") else options.command
            importlib.import_module(f"asp.cli.{module}").run(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        notify("interrupted.")
        return 130  # Shells report 128 plus the signal's number: 2 for SIGINT, 13 for SIGPIPE.
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python flushes stdout again at exit, and
        # would print a second error unless stdout is redirected.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("ASP_TRACEBACK"):
            raise
        # asp raises these types with a message for the user. Other errors need their type named.
        is_expected = isinstance(error, (ValueError, OSError, ImportError))
        notify(str(error) if is_expected else f"{type(error).__name__}: {error}")
        return 1
    return 0


def notify(message: str) -> None:
    """Print the message to standard error as one line, with any control characters escaped."""
    line = " ".join(message.split())
    print("asp:", line if line.isprintable() else ascii(line), file=sys.stderr)
