"""Text in, answers out: exports inside sentence-transformers, and behind `asp serve`."""

import contextlib
import functools
import json
import os
import random
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

import asp
import asp.hf
from asp.cli.main import main as asp_command
from benchmarks import http_load, llama_cpp_peer, models, serving, tasks, texts
from benchmarks.timing import Result, Settings, race

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SECONDS = 10  # A multiple of --seconds.
_TEXTS, _BATCH, _EMBEDDING_CLIENTS = 256, 32, 32
_CHATS, _ANSWER_TOKENS = 8, 64


def _folder(settings: Settings) -> Path:
    return settings.kept or Path(serving.scratch.name)


def _exported(source: Any, path: Path, *options: str) -> Path:
    if not path.exists():
        assert asp_command(["export", str(source), "--out", str(path), *options]) == 0
    return path


def embedder_file(settings: Settings) -> Path:
    """Return all-MiniLM-L6-v2 in 2:4 int8."""
    folder = tasks.made_by_command("embedder", "--pattern 2:4", settings.data, _folder(settings))
    return _exported(folder, _folder(settings) / "embedder-2-4.pt2")


def chat_file(settings: Settings) -> Path:
    """Return SmolLM2-135M-Instruct in dense int8."""
    options = ("--quantize", "int8", "--dtype", "float32", "--samples", "4")
    return _exported(CHAT_MODEL, _folder(settings) / "chat.pt2", *options)


def corpora(data: Path) -> dict[str, list[str]]:
    """Return short texts, and texts whose lengths differ widely, each in a random order."""
    chooser = random.Random(0)
    pairs = chooser.sample(texts.search_results(data, "test.txt"), _TEXTS // 8)
    mixed = [text for pair in pairs for text in pair]
    mixed += chooser.sample(texts.encyclopedia_sentences(data, "test.txt"), _TEXTS - len(mixed))
    reviews = chooser.sample(texts.reviews(data, "test.tsv")[0], _TEXTS)
    return {"reviews": reviews, "headings, sentences and paragraphs": chooser.sample(mixed, _TEXTS)}


@contextlib.contextmanager
def _peer(backend: str, folder: Path) -> Iterator[Any]:
    """Yield the `encode` of a backend that runs in the Python that ASP_PEER_PYTHON names."""
    script = Path(__file__).with_name("sentence_peer.py")
    command = [os.environ["ASP_PEER_PYTHON"], "-I", script, models.MINILM, backend, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, str(torch.get_num_threads())], **pipes) as process:

        def encode(sentences: list[str], returns: bool = True) -> Any:
            request = {"texts": sentences} | ({"file": f"{folder}/out.npy"} if returns else {})
            print(json.dumps(request), file=process.stdin, flush=True)
            assert "done\n" in process.stdout, f"the {backend} backend has failed"
            return np.load(request["file"]) if returns else None

        yield encode


def _agreement(embeddings: Any, reference: Any) -> float:
    """Return the share of each text's ten nearest neighbours that stay, as `asp.compare` does."""

    class Fixed(torch.nn.Module):
        def __init__(self, table: Any) -> None:
            super().__init__()
            self.table = torch.as_tensor(table)

        def forward(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"sentence_embedding": self.table[rows]}

    return asp.compare(
        Fixed(embeddings), Fixed(reference), [torch.arange(len(reference))]
    ).agreement


def encode(settings: Settings) -> Iterator[Result]:
    """`encode` of exports, against the int8 backends of sentence-transformers."""
    folder = _folder(settings)
    dense_file = _exported(models.MINILM, folder / "embedder-dense.pt2", "--quantize", "int8")
    ours = {"asp 2:4": embedder_file(settings), "asp dense": dense_file}
    encoders = {name: asp.hf.load_model(path).encode for name, path in ours.items()}
    reference = asp.hf.load_model(models.MINILM)
    calibration = texts.reviews(settings.data, "train.tsv")[0][:300]
    (folder / "calibration.json").write_text(json.dumps(calibration))
    with _peer("onnx", folder) as onnx, _peer("openvino", folder) as openvino:
        peers = {"onnxruntime": onnx, "openvino": openvino}
        for case, sentences in corpora(settings.data).items():
            expected = reference.encode(sentences)
            quality = {
                name: _agreement(call(sentences), expected)
                for name, call in (encoders | peers).items()
            }
            note = "agreement " + ", ".join(f"{x:.1%} {name}" for name, x in quality.items())
            calls = encoders | {k: functools.partial(x, returns=False) for k, x in peers.items()}
            # In one large call, the library sorts the texts by length, which saves most padding.
            for size in (len(sentences), _BATCH):
                parts = [sentences[start : start + size] for start in range(0, _TEXTS, size)]
                contenders = {k: functools.partial(_each, x, parts) for k, x in calls.items()}
                laps = race(contenders, _SECONDS * settings.seconds)
                yield Result("encode", f"{case}, {size} a call", laps, note=note, quality=quality)


def _each(call: Any, parts: list[Any]) -> None:
    for part in parts:
        call(part)


def padding(settings: Settings) -> Iterator[Result]:
    """A batch of mixed lengths, against one of equally long texts with as many tokens."""
    model = asp.hf.load_model(embedder_file(settings))
    for case, sentences in corpora(settings.data).items():
        mixed = [sentences[start : start + _BATCH] for start in range(0, 8 * _BATCH, _BATCH)]
        masks = [model.preprocess(batch)["attention_mask"] for batch in mixed]
        # Each of these words is one token, and the tokenizer adds two.
        even = [["word " * (round(int(x.sum()) / _BATCH) - 2)] * _BATCH for x in masks]
        share = sum(int(x.sum()) for x in masks) / sum(x.numel() for x in masks)
        batches = {"asp": mixed, "no padding": even}
        contenders = {k: functools.partial(_each, model.encode, x) for k, x in batches.items()}
        laps = race(contenders, _SECONDS * settings.seconds / 2)
        yield Result("padding", case, laps, note=f"{1 - share:.0%} is padding", is_cost=True)


def embeddings(settings: Settings) -> Iterator[Result]:
    """Concurrent clients with one text in each request, against `encode` in this process."""
    model = asp.hf.load_model(path := embedder_file(settings))

    async def send(session: Any, text: str) -> None:
        body = {"input": text, "encoding_format": "base64"}  # As OpenAI's client asks.
        async with session.post("/v1/embeddings", json=body) as response:
            assert (await response.json())["data"]

    with http_load.asp_server(path) as server:
        for case, sentences in corpora(settings.data).items():
            sentences *= 2  # The clients start and stop together, which should count for little.
            clients = functools.partial(
                http_load.send_all, server, sentences, _EMBEDDING_CLIENTS, send
            )
            contenders = {
                "asp serve": clients,
                "encode": functools.partial(model.encode, sentences),
            }
            laps = race(contenders, _SECONDS * settings.seconds)
            yield Result("embedding clients", case, laps)


def chats(settings: Settings) -> Iterator[Result]:
    """Streamed chats, all at once and one at a time. llama-server joins if it is on the PATH."""
    topics = iter(texts.encyclopedia_sentences(settings.data, "test.txt"))
    seconds: dict[str, list[float]] = {}

    def chat_with(name: str, server: http_load.Server, clients: int) -> None:
        counts = []

        async def send(session: Any, topic: str) -> None:
            messages = [{"role": "user", "content": f"Write a long essay about this: {topic}"}]
            body = {"messages": messages, "max_tokens": _ANSWER_TOKENS, "temperature": 0}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            async with session.post("/v1/chat/completions", json=body) as response:
                *_, last, _ = [line async for line in response.content if line.strip()]
            counts.append(json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"])

        # Every chat has a new prompt, so that no server gains from having cached it.
        http_load.send_all(server, [next(topics) for _ in range(_CHATS)], clients, send)
        tokens[name].append(sum(counts))

    with contextlib.ExitStack() as stack:
        servers = {"asp": stack.enter_context(http_load.asp_server(chat_file(settings)))}
        for kind in ("Q8_0", "Q4_0") if shutil.which("llama-server") else ():
            command = ["llama-server", "--model", _gguf(_folder(settings), kind), "--log-disable"]
            command += [
                "--threads",
                torch.get_num_threads(),
                "--parallel",
                _CHATS,
                "--ctx-size",
                8192,
            ]
            servers[f"llama.cpp {kind}"] = stack.enter_context(http_load.running(command))
        contenders = {}
        for name, server in servers.items():
            for label, clients in ((name, _CHATS), (f"one at a time, {name}", 1)):
                contenders[label] = functools.partial(chat_with, label, server, clients)
        tokens: dict[str, list[int]] = {name: [] for name in contenders}
        laps = race(contenders, settings.seconds)
    # Answers may end early, so the times are those for one generated token.
    for name, times in laps.items():
        seconds[name] = [
            x / count for x, count in zip(times, tokens[name][-len(times) :], strict=True)
        ]
    rates = ", ".join(f"{1 / np.median(times):.0f} {name}" for name, times in seconds.items())
    yield Result("chats", f"{_CHATS} at once", seconds, note=f"tokens a second: {rates}")


def _gguf(folder: Path, kind: str) -> Path:
    if not (path := folder / f"chat.{kind}.gguf").exists():
        model = hf.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
        tokenizer, floats = hf.AutoTokenizer.from_pretrained(CHAT_MODEL), folder / "chat.gguf"
        llama_cpp_peer.write_gguf(model, floats, tokenizer)
        subprocess.run(["llama-quantize", floats, path, kind], check=True, capture_output=True)
        floats.unlink()
    return path
