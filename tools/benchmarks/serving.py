"""`asp.export` against llama.cpp and the other runtimes, with each model's accuracy."""

import copy
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import asp
from benchmarks import llama_cpp_peer, models, onnx_decoding
from benchmarks.int8_peers import Peers
from benchmarks.recipes import Recipe
from benchmarks.texts import wikitext
from benchmarks.timing import Result, Settings, race

_MAX_LENGTH = 1280
# The number of prompt tokens and of generated tokens in each case.
_WORK = {"decoding": (8, 128), "prompt": (256, 1), "long prompt": (1024, 128)}
_RECIPES = {
    "smollm": [Recipe(2, 4), Recipe(8, 16)],
    "pythia": [Recipe(), *(Recipe(max_divergence=each) for each in (0.3, 0.2))],
}
_ANY_SHAPE = (({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},),)
_REQUEST_TOKENS, _SECONDS = 24, 10  # The second is a multiple of --seconds.
scratch = tempfile.TemporaryDirectory()


def exported(model: nn.Module, name: str, *example: Any, **options: Any) -> Any:
    path, start = (
        Path(scratch.name, name.replace(" ", "-") + ".pt2"),
        time.perf_counter(),
    )
    asp.export(model, path, *example, **options)
    seconds, held = time.perf_counter() - start, {*model.parameters(), *model.buffers()}
    weights = sum(each.nbytes for each in held)
    print(
        f"  {name}: exported in {seconds:.0f} s, {path.stat().st_size / 1e6:.1f} MB for "
        f"{weights / 1e6:.1f} MB of weights",
        flush=True,
    )
    return asp.load_exported(path)


def _language_model(name: str) -> nn.Module:
    hf.logging.disable_progress_bar()
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _variants(
    settings: Settings, suite: str, dense: nn.Module, batches: list
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the model pruned by each recipe and then quantized, and last only quantized."""
    for recipe in (*_RECIPES[suite], None):
        model = copy.deepcopy(dense)
        if recipe:
            recipe.apply(model, batches, settings.kept, suite)
        yield f"asp {recipe or 'dense'} int8", asp.quantize(model, calibration=batches[:16])


def _greedy(served: Any, ids: Tensor, count: int) -> Tensor:
    return served.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False)


def _on_new_prompts(generate: Callable[..., Any], prompt: int, new: int) -> Callable[[], Any]:
    """Draw a new prompt for each call, so that no runtime gains from caching an earlier prompt."""
    return lambda: generate(torch.randint(100, 40000, (1, prompt)), new)


def _perplexity(name: str, logits: Callable[[Tensor], Tensor], test: list) -> float:
    """Score a runtime that is not a torch module, on windows of equal length."""
    windows = (batch["input_ids"] for batch in test)
    losses = [nn.functional.cross_entropy(logits(ids)[0, :-1], ids[0, 1:]) for ids in windows]
    found = float(torch.stack(losses).mean().exp())
    print(f"  {name}: perplexity {found:.2f}", flush=True)
    return found


def _served_variants(settings: Settings, suite: str, name: str, length: int) -> tuple[dict, dict]:
    """Export each variant, and return their generation functions and their perplexities."""
    tokenizer, runs, quality = hf.AutoTokenizer.from_pretrained(name), {}, {}
    calibration, test = (wikitext(settings.data, f, tokenizer) for f in ("valid.txt", "test.txt"))
    for own, model in _variants(settings, suite, _language_model(name), calibration):
        served = exported(model, own, max_length=length)
        runs[own] = functools.partial(_greedy, served)
        quality[own] = _perplexity(own, lambda ids, served=served: served(ids).logits, test)
    return runs, quality


def _race_work(settings: Settings, model: str, work: str, runs: dict, quality: dict) -> Iterator:
    prompt, new = _WORK[work]
    contenders = {name: _on_new_prompts(run, prompt, new) for name, run in runs.items()}
    laps = race(contenders, _SECONDS * settings.seconds)
    for own in (name for name in laps if name.startswith("asp")):
        shown = {name: laps[name] for name in laps if name == own or "asp" not in name}
        yield Result(f"{model}, {own}", f"{work}, {prompt}+{new} tokens", shown, quality=quality)


def generate(settings: Settings) -> Iterator[Result]:
    runs, quality = _served_variants(settings, "smollm", models.SMOLLM, _MAX_LENGTH)
    test = wikitext(settings.data, "test.txt", hf.AutoTokenizer.from_pretrained(models.SMOLLM))
    floats = Path(scratch.name, "dense.gguf")
    llama_cpp_peer.write_gguf(_language_model(models.SMOLLM), floats)
    for kind in ("Q8_0", "Q4_0"):
        name = f"llama.cpp {kind}"
        peer, plain = (llama_cpp_peer.LlamaCpp(floats, kind, _MAX_LENGTH, f) for f in (True, False))
        runs |= {name: peer.generate, f"{name} without flash attention": plain.generate}
        print(f"  {name}: {peer.path.stat().st_size / 1e6:.1f} MB")
        quality[name] = _perplexity(name, peer.logits, test)
    for work in _WORK:
        yield from _race_work(settings, "SmolLM2", work, runs, quality)


def generate_in_budget(settings: Settings) -> Iterator[Result]:
    """Time models that were pruned within a budget against asp's own dense int8."""
    found = _served_variants(settings, "pythia", models.PYTHIA, 1024)
    runs, quality = (
        {name.replace("asp dense", "dense"): each for name, each in own.items()} for own in found
    )
    for work in ("decoding", "prompt"):
        yield from _race_work(settings, "Pythia-70M", work, runs, quality)


def generate_float(settings: Settings) -> Iterator[Result]:
    model = models.pruned(hf.AutoModelForCausalLM, models.SMOLLM)
    (length, new), served = _WORK["decoding"], exported(model, "float32", max_length=_MAX_LENGTH)
    prompt = torch.randint(100, 40000, (1, length))
    with torch.no_grad():
        onnx = onnx_decoding.greedy(model, prompt, new)
    assert torch.equal(_greedy(served, prompt, new), _greedy(model, prompt, new))
    runs = {"asp": _on_new_prompts(functools.partial(_greedy, served), length, new)}
    laps = race(runs | {"onnxruntime": onnx}, _SECONDS * settings.seconds)
    yield Result("SmolLM2, 2:4 float32", f"decoding, {length}+{new} tokens", laps)


def request(settings: Settings) -> Iterator[Result]:
    for recipe, model in models.classifiers(settings):
        yield _request(settings, f"DistilBERT, {recipe} int8", model)


@torch.no_grad()
def _request(settings: Settings, title: str, floats: nn.Module) -> Result:
    """Time one short request. asp's export takes any shape; OpenVINO's is fixed to this shape."""
    texts = models.sentences(settings)[:, :_REQUEST_TOKENS].contiguous()
    ids, quantized = texts[:1], asp.quantize(copy.deepcopy(floats))
    served = exported(quantized, title.replace(":", "-"), ids, dynamic_shapes=_ANY_SHAPE)
    runs = {"asp": lambda x: [served(x)]}
    runs |= Peers(floats.eval(), [(each[None],) for each in texts], "transformer").runs((ids,))
    exact, errors = floats(texts), []
    for name, run in runs.items():
        got = torch.cat([torch.as_tensor(run(each[None])[0]).clone() for each in texts])
        errors.append(f"{(got - exact).norm() / exact.norm():.1%} {name}")
    contenders = {name: functools.partial(run, ids) for name, run in runs.items()}
    laps = race(contenders, _SECONDS * settings.seconds, in_bursts=True)
    note = f"errors {', '.join(errors)}"
    return Result(title, f"1x{_REQUEST_TOKENS} tokens", laps, note=note)


_START = """
import sys, time
start = time.perf_counter()
import torch
imported = time.perf_counter()
import asp
path, ids = sys.argv[1], torch.arange(100, 108)[None]
model = {load}
loaded = time.perf_counter()
model.generate(ids, max_new_tokens=4, min_new_tokens=4)
answered = time.perf_counter()
model.generate(ids + 1, max_new_tokens=128, min_new_tokens=128)
speed = 128 / (time.perf_counter() - answered)
print(f"import torch {{imported - start:.1f}} s, then loaded in {{loaded - imported:.1f}} s "
      f"and answered after {{answered - imported:.1f}} s; {{speed:.0f}} tokens/s")
"""
_MEMORY = """
import resource, sys, torch, asp
served = asp.load_exported(sys.argv[1])
for request in range(1, 101):
    ids = torch.randint(100, 40000, (1, 8 + request * 37 % 200))
    served.generate(ids, max_new_tokens=100, min_new_tokens=100)
    pages = int(open("/proc/self/statm").read().split()[1])
    if request in (10, 50, 100):
        print(f"{pages * resource.getpagesize() / 1e6:.0f} MB after {request}00 tokens", end="; ")
"""


def start_up(settings: Settings) -> Iterator[Result]:
    """Time the start of each way to serve, in a new process. Single runs give no ratios."""
    model = asp.quantize(models.pruned(hf.AutoModelForCausalLM, models.SMOLLM))
    asp.save_compressed(model, folder := Path(scratch.name, "int8"))
    exported(model, "int8", max_length=_MAX_LENGTH)
    file, packed = folder.with_suffix(".pt2"), "asp.hf.SparseAutoModel.from_pretrained(path)"
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "PYTHONWARNINGS": "ignore"}
    for name, program, path in [
        ("packed", _START.format(load=packed), folder),
        ("compiled, first start", _START.format(load=f"asp.compile({packed})"), folder),
        ("compiled, later starts", _START.format(load=f"asp.compile({packed})"), folder),
        ("exported", _START.format(load="asp.load_exported(path)"), file),
        ("exported", _MEMORY, file),
    ]:
        environment = os.environ | caches | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        done = subprocess.run(
            [sys.executable, "-c", program, path], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        print(f"  {name}: {done.stdout.strip()}", flush=True)
    yield from ()
