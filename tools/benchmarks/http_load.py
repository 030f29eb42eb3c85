"""Starts servers on loopback, and sends them requests from concurrent clients."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Server(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def running(command: list[Any]) -> Iterator[Server]:
    """Run a server that takes `--port` and answers at /health, for as long as the block lasts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", {"stdout": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            while not _is_healthy(url):
                assert process.poll() is None, "the server has exited"
                time.sleep(0.2)
            yield Server(url, process.pid)
        finally:
            process.terminate()


def asp_server(path: Path) -> contextlib.AbstractContextManager[Server]:
    return running(
        [sys.executable, "-m", "asp", "serve", path, "--threads", torch.get_num_threads()]
    )


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"):
            return True
    except OSError:
        return False


def send_all(
    server: Server, items: Iterable[Any], clients: int, send: Callable[[Any, Any], Awaitable[None]]
) -> None:
    """Call `send(session, item)` for each item. Each client waits for one answer at a time."""
    import aiohttp

    async def all_clients() -> None:
        remaining = iter(items)

        async def client() -> None:
            for item in remaining:
                await send(session, item)

        async with aiohttp.ClientSession(server.url) as session:
            await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())
