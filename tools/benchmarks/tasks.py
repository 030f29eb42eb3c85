"""Four text models, each made by `asp prune` without labels, exported, and raced in int8."""

import collections
import csv
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

import asp
from asp.cli.main import main as asp_command
from asp.hf.loaded_model import download_model, open_folder
from benchmarks import models, serving, texts
from benchmarks.int8_peers import Peers
from benchmarks.timing import Result, Settings, race

_BATCH_TOKENS, _SECONDS = 1024, 5  # The second is a multiple of --seconds.
_PEER_SAMPLES = 256


class Task(NamedTuple):
    model: str
    options: str  # For `asp prune`, besides its data, its output and --quantize.
    samples: Callable[[Path, bool], list]  # Texts or pairs, for calibration or else for the test.
    tokens: int  # The length of the inputs that are timed.
    min_agreement: float  # A dense peer that agrees less is not correct, and is no baseline.
    score: Callable[[Tensor, Path], str] | None = None  # From the outputs for the test samples.


def _reviews(data: Path, is_calibration: bool, column: int = 0) -> list:
    files = ["train.tsv"] if is_calibration else ["dev.tsv", "test.tsv"]
    return [row for file in files for row in texts.reviews(data, file)[column]]


def _from_wikitext(read: Callable[[Path, str], list], limit: int) -> Callable[[Path, bool], list]:
    return lambda data, is_calibration: (
        read(data, "valid.txt") if is_calibration else read(data, "test.txt")[:limit]
    )


def _accuracy(logits: Tensor, data: Path) -> str:
    labels = torch.tensor(_reviews(data, False, column=1))
    return f"accuracy {(logits.argmax(dim=1) == labels).float().mean():.2%}"


def _neighbour_vote(embeddings: Tensor, data: Path) -> str:
    labels = torch.tensor(_reviews(data, False, column=1))
    votes = labels[(embeddings @ embeddings.T).fill_diagonal_(-1).topk(11).indices].sum(dim=1) > 5
    return f"accuracy of 11 neighbours' vote {(votes == labels).float().mean():.2%}"


def _top_result(scores: Tensor, data: Path) -> str:
    return f"right passage first {(scores.view(-1, 3).argmax(dim=1) == 0).float().mean():.2%}"


TASKS = {
    "classifier": Task(
        models.DISTILBERT,
        "--pattern 4:16 --max-divergence 0.015 --samples 96",
        _reviews,
        32,
        0.95,
        _accuracy,
    ),
    "tagger": Task(
        "dslim/bert-base-NER",
        "--pattern 4:16 --min-agreement 0.95 --samples 192",
        _from_wikitext(texts.encyclopedia_sentences, 2000),
        32,
        0.95,
    ),
    "reranker": Task(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "--pattern 4:16 --min-agreement 0.95 --samples 768 --sequence-length 128",
        _from_wikitext(texts.search_results, 1500),
        128,
        0.95,
        _top_result,
    ),
    "embedder": Task(
        models.MINILM,
        "--pattern 4:16 --min-agreement 0.85 --samples 512",
        _reviews,
        32,
        0.85,
        _neighbour_vote,
    ),
}


def made_by_command(name: str, options: str, data: Path, kept: Path) -> Path:
    """Run `asp prune` for a task, unless its result is in the folder `kept`. Return its folder."""
    task = TASKS[name]
    if not (folder := kept / "".join([name, *options.split()]).replace(":", "-")).exists():
        with tempfile.NamedTemporaryFile("w", suffix=".csv", encoding="utf-8", newline="") as file:
            samples = task.samples(data, True)
            header = ["text"] if isinstance(samples[0], str) else ["query", "passage"]
            csv.writer(file).writerows(
                [header, *([x] if isinstance(x, str) else x for x in samples)]
            )
            file.flush()
            arguments = ["--calibration", file.name, "--quantize", "int8", "--out", str(folder)]
            start = time.perf_counter()
            assert asp_command(["prune", task.model, *arguments, *options.split()]) == 0
            print(f"  {name}: made in {time.perf_counter() - start:.0f} s", flush=True)
    return folder


class _Answers(nn.Module):
    """Takes token ids and types without padding, and returns the one tensor that users read."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.is_embedder = model, not hasattr(model, "classifier")

    def forward(self, ids: Tensor, *types: Tensor) -> Tensor:
        output = self.model.forward(ids, **({"token_type_ids": types[0]} if types else {}))[0]
        return nn.functional.normalize(output.sum(dim=1)) if self.is_embedder else output


class _Runtime(nn.Module):
    """Lets `asp.compare` measure another runtime's answers. `config` has a tagger's labels."""

    def __init__(self, run: Callable[..., Any], like: _Answers) -> None:
        super().__init__()
        self.run, self.config = run, like.model.config
        self.field = "sentence_embedding" if like.is_embedder else "logits"

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        return {self.field: torch.as_tensor(self.run(*inputs)[0]).clone()}


def _tokenized(tokenizer: Any, samples: list, length: int, **options: Any) -> Any:
    columns = [samples] if isinstance(samples[0], str) else map(list, zip(*samples, strict=True))
    return tokenizer(*columns, truncation=True, max_length=length, **options)


def _of_one_length(task: Task, tokenizer: Any, samples: list) -> list[tuple[Tensor, ...]]:
    """Return the samples that reach the timed length, cut to it, each as a batch of one."""
    encoded = _tokenized(tokenizer, samples, task.tokens)
    names = ["input_ids"] if isinstance(samples[0], str) else ["input_ids", "token_type_ids"]
    rows = zip(*(encoded[name] for name in names), strict=True)
    full = [tuple(torch.tensor([x]) for x in row) for row in rows if len(row[0]) == task.tokens]
    return full[:_PEER_SAMPLES]


@torch.no_grad()
def print_quality(name: str, data: Path, folder: Path) -> tuple[nn.Module, nn.Module, Any]:
    """Measure a model on the test samples. Return it, the dense model and their tokenizer."""
    task = TASKS[name]
    sources = folder, download_model(task.model, with_pickles=False)
    model, dense = (open_folder(source).for_measuring("cpu").model for source in sources)
    tokenizer, samples = hf.AutoTokenizer.from_pretrained(task.model), task.samples(data, False)
    order = torch.tensor([len(str(sample)) for sample in samples]).argsort()  # For less padding.
    batches = [
        _tokenized(tokenizer, [samples[i] for i in rows], 128, padding=True, return_tensors="pt")
        for rows in order.split(32)
    ]
    outputs: dict[nn.Module, list[Tensor]] = {model: [], dense: []}

    def record(module: nn.Module, _: object, output: dict[str, Tensor]) -> None:
        outputs[module].append(next(iter(output.values())))

    with model.register_forward_hook(record), dense.register_forward_hook(record):
        print(f"  {name}: {str(asp.compare(model, dense, batches)).splitlines()[0]}")
    patterns = collections.Counter(row["pattern"] for row in asp.summary(model).to_dict()["layers"])
    print(f"  {name}: layers {dict(patterns)}", flush=True)
    if task.score is not None:
        ours, theirs = (task.score(torch.cat(x)[order.argsort()], data) for x in outputs.values())
        print(f"  {name}: {ours}; dense: {theirs}", flush=True)
    return model, dense, tokenizer


@torch.no_grad()
def run(name: str, settings: Settings) -> Iterator[Result]:
    task, kept = TASKS[name], settings.kept or Path(serving.scratch.name)
    folder = made_by_command(name, task.options, settings.data, kept)
    model, dense, tokenizer = print_quality(name, settings.data, folder)
    calibration, test = (
        _of_one_length(task, tokenizer, task.samples(settings.data, x)) for x in (True, False)
    )
    floats = _Answers(dense).eval()
    batch = tuple(map(torch.cat, zip(*test[: _BATCH_TOKENS // task.tokens], strict=True)))
    any_shape = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    shapes = (any_shape, (any_shape,)) if len(batch) > 1 else (any_shape,)
    served = serving.exported(_Answers(model).eval(), name, batch, dynamic_shapes=shapes)
    peers, reference = Peers(floats, calibration[:64], "transformer"), lambda *x: [floats(*x)]
    runs, quality = {"asp": lambda *x: [served(*x)]} | peers.runs(batch), {}
    chunks = [
        tuple(map(torch.cat, zip(*test[i : i + len(batch[0])], strict=True)))
        for i in range(0, len(test) - len(batch[0]) + 1, len(batch[0]))
    ]
    for runtime, answer in runs.items():
        pair = _Runtime(answer, floats), _Runtime(reference, floats)
        quality[runtime] = asp.compare(*pair, chunks).agreement
    note = "agreement " + ", ".join(f"{value:.1%} {runtime}" for runtime, value in quality.items())
    for inputs in (test[0], batch):
        contenders = {
            runtime: functools.partial(answer, *inputs)
            for runtime, answer in (runs | peers.runs(inputs)).items()
            if runtime == "asp" or quality[runtime] >= task.min_agreement
        }
        laps = race(contenders, _SECONDS * settings.seconds, in_bursts=True)
        yield Result(name, f"{len(inputs[0])}x{task.tokens} tokens", laps, note=note)
