"""A server's settings, and its limits. docs/server.md lists the limits for users."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

MAX_BODY_BYTES = 8 << 20
MAX_STALL_SECONDS = 60  # For sending a body, and for a client that has stopped reading.
MAX_INPUTS = 2048  # The texts or documents in one request to an encoder.
MAX_INPUT_TOKENS = 8192  # In one of those texts, unless the model itself reads more.
MAX_CHOICES = 128  # The answers that one request to a language model may ask for.
MAX_MESSAGES = 2048
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 32, 256
# A text with more characters than this for each allowed token is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Settings:
    """What each worker process needs to build the application."""

    path: Path  # The export to serve.
    name: str  # The model's name in responses.
    api_key: str | None = field(repr=False)
    threads: int | None  # None leaves torch's default.
    max_queue: int  # The most requests that may be running or waiting.
    max_batch: int  # The most sequences that a language model generates at a time.


def is_loopback(host: str | None) -> bool:
    """Tell whether a host name or an address can only stand for this machine."""
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
