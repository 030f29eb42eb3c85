"""Send `asp serve` many mixed requests, and check its answers and its memory.

python tools/check_server.py DATA [--requests 10000] [--keep DIR]

It runs a real embedder and a real chat model. Among the requests are bad ones, and clients that
disconnect. Every other answer must equal, bit for bit, the one that its request gets alone.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import sys
from pathlib import Path
from typing import Any

import psutil
from benchmarks import applications, http_load
from benchmarks.timing import Settings

_DISTINCT, _CLIENTS, _READINGS = 150, 32, 10
_MAX_GROWTH = 1.05  # Of the memory in the second half of the run, over that in the first half.
_BAD_BODIES = (b'{"input": ', b'{"unknown": 1}', b"[" * 1000, b"\xff", b"{}")


def _embedding(chooser: random.Random, texts: list[str]) -> dict[str, Any]:
    count, encoding = chooser.choice((1, 1, 1, 2, 8)), chooser.choice(("float", "base64"))
    return {"input": chooser.sample(texts, count), "encoding_format": encoding}


def _chat(chooser: random.Random, texts: list[str]) -> dict[str, Any]:
    # Few prompts are long, and the answers are short, so that the run takes minutes and not hours.
    words = chooser.choice(texts).split()[: 200 if chooser.random() < 0.03 else 4]
    body = {"messages": [{"role": "user", "content": " ".join(words)}], "stop": ["\n", " of"]}
    body |= {"max_tokens": chooser.choice((1, 2, 4, 12)), "stream": chooser.random() < 0.5}
    return body | {"temperature": chooser.choice((0, 1)), "seed": chooser.randrange(1000)}


async def _answer(session: Any, route: str, body: dict[str, Any]) -> Any:
    """Return the content of the response, without its id and its time."""
    async with session.post(route, json=body, raise_for_status=True) as response:
        if not body.get("stream"):
            content = await response.json()
            return content.get("data") or content["choices"], content["usage"]
        *events, _ = [line async for line in response.content if line.strip()]
        choices = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        return "".join(x["delta"]["content"] for x in choices), choices[-1]["finish_reason"]


def check(path: Path, route: str, bodies: list[dict[str, Any]], count: int) -> bool:
    alone, outcomes, chooser = {}, collections.Counter[str](), random.Random(1)

    async def send_alone(session: Any, index: int) -> None:
        alone[index] = await _answer(session, route, bodies[index])

    async def send(session: Any, index: int) -> None:
        if (draw := chooser.random()) < 0.1:
            bad = {
                "data": chooser.choice(_BAD_BODIES),
                "headers": {"Content-Type": "application/json"},
            }
            async with session.post(route, **bad) as response:
                outcomes["refused" if response.status == 400 else "wrong"] += 1
        elif draw < 0.2:
            with contextlib.suppress(asyncio.TimeoutError):  # This closes the connection.
                await asyncio.wait_for(_answer(session, route, bodies[index]), draw**2)
            outcomes["impatient"] += 1
        else:
            is_equal = await _answer(session, route, bodies[index]) == alone[index]
            outcomes["equal" if is_equal else "wrong"] += 1

    with http_load.asp_server(path) as server:
        http_load.send_all(server, range(len(bodies)), 1, send_alone)
        memory = []
        for _ in range(_READINGS):
            indices = chooser.choices(range(len(bodies)), k=count // _READINGS)
            http_load.send_all(server, indices, _CLIENTS, send)
            memory.append(psutil.Process(server.pid).memory_info().rss >> 20)
    print(f"{route}: {dict(outcomes)}; resident MiB after each tenth: {memory}", flush=True)
    half = _READINGS // 2
    return not outcomes["wrong"] and max(memory[half:]) <= _MAX_GROWTH * max(memory[:half])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder with sst2/ and wikitext-2/")
    parser.add_argument("--requests", type=int, default=10_000, help="for each model")
    parser.add_argument("--keep", type=Path, help="a folder to keep the exports in")
    options = parser.parse_args()
    settings, chooser = Settings(0, options.data, options.keep), random.Random(0)
    texts = [text for corpus in applications.corpora(options.data).values() for text in corpus]
    results = [
        check(path, route, [make(chooser, texts) for _ in range(_DISTINCT)], options.requests)
        for path, route, make in (
            (applications.embedder_file(settings), "/v1/embeddings", _embedding),
            (applications.chat_file(settings), "/v1/chat/completions", _chat),
        )
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
