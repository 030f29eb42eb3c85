"""`asp serve`: answers HTTP requests with a file that `asp export` has written."""

from __future__ import annotations

import argparse
import functools
import os
from pathlib import Path

from asp._optional import require
from asp.server.settings import Settings


def run(options: argparse.Namespace) -> None:
    path, key = Path(options.source), options.api_key
    if key is None:
        key = os.environ.get("ASP_API_KEY") or None  # An empty variable counts as unset.
    if key is not None and not (key.isascii() and key.isprintable() and key and " " not in key):
        raise ValueError("an API key must consist of ASCII letters, digits or punctuation.")
    if not path.is_file():
        raise ValueError(
            f"{path} is not a file. asp serve runs an export, which "
            "`asp export MODEL --out model.pt2` writes."
        )
    # After each step of the model, torch's idle threads would spin for milliseconds, on the cores
    # that the event loop needs just then. GNU OpenMP reads this setting when torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "8000")
    import torch

    threads = options.threads
    if threads is None and options.workers > 1:  # The workers share the processor's cores.
        threads = max(1, torch.get_num_threads() // options.workers)
    name = options.name or path.stem
    settings = Settings(path, name, key, threads, options.max_queue, options.max_batch)
    running = require("asp.server.running", "asp serve", extra="serve")
    notify = functools.partial(print, flush=True)
    running.serve(settings, options.host, options.port, options.workers, notify)
