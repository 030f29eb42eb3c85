"""Exported language models against llama.cpp, with each model's size and perplexity."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import asp
from benchmarks import llama_cpp_peer, models, onnx_decoding
from benchmarks.recipes import Recipe
from benchmarks.serving import MAX_LENGTH, exported, scratch
from benchmarks.texts import running_reviews, wikitext
from benchmarks.timing import Result, Settings, race

# The number of prompt tokens and of generated tokens in each case.
_WORK = {"decoding": (8, 128), "prompt": (256, 1), "long prompt": (1024, 128)}
# For each suite: the ways to prune, where None leaves the model dense, and the number formats.
_VARIANTS = {
    "smollm": ([Recipe(2, 4), None], ["int4", "int8"]),
    "pythia": ([Recipe(), *(Recipe(max_divergence=each) for each in (0.3, 0.2)), None], ["int8"]),
}
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
_LLAMA_1B_LAYERS = 16
_SECONDS = 10  # A multiple of --seconds.


def _language_model(name: str) -> nn.Module:
    hf.logging.disable_progress_bar()
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _variants(
    settings: Settings, suite: str, dense: nn.Module, batches: list
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the model pruned by each recipe, and then quantized to each number format."""
    recipes, number_formats = _VARIANTS[suite]
    for recipe in recipes:
        floats = copy.deepcopy(dense)
        if recipe:
            recipe.apply(floats, batches, settings.kept, suite)
        for number_format in number_formats:
            model, name = copy.deepcopy(floats), f"{recipe or 'dense'} {number_format}"
            folder = settings.kept and settings.kept / f"{suite} {name}".replace(":", "-")
            if folder and folder.exists():
                asp.load_compressed(model, folder)
            else:
                asp.quantize(model, number_format, calibration=batches)
                if folder:
                    asp.save_compressed(model, folder)
            yield f"asp {name}", model


def _greedy(served: Any, ids: Tensor, count: int) -> Tensor:
    return served.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False)


def _on_new_prompts(generate: Callable[..., Any], prompt: int, new: int) -> Callable[[], Any]:
    """Draw a new prompt for each call, so that no runtime gains from caching an earlier prompt."""
    return lambda: generate(torch.randint(100, 40000, (1, prompt)), new)


def _test_texts(settings: Settings, name: str) -> dict[str, list]:
    """Return windows of text like the calibration data, and of text from another domain."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return {
        "WikiText-2": wikitext(settings.data, "test.txt", tokenizer),
        "reviews": running_reviews(settings.data, tokenizer),
    }


def _perplexity(name: str, logits: Callable[[Tensor], Tensor], texts: dict[str, list]) -> float:
    """Print a runtime's perplexity on each text, and return the first."""
    found = {}
    for domain, batches in texts.items():
        windows = (batch["input_ids"] for batch in batches)
        losses = [nn.functional.cross_entropy(logits(ids)[0, :-1], ids[0, 1:]) for ids in windows]
        found[domain] = float(torch.stack(losses).mean().exp())
    scores = ", ".join(f"{value:.2f} on {domain}" for domain, value in found.items())
    print(f"  {name}: perplexity {scores}", flush=True)
    return next(iter(found.values()))


def _served_variants(settings: Settings, suite: str, name: str, length: int) -> tuple[dict, dict]:
    """Export each variant, and return their generation functions and their perplexities."""
    calibration = wikitext(settings.data, "valid.txt", hf.AutoTokenizer.from_pretrained(name))
    texts, runs, quality = _test_texts(settings, name), {}, {}
    for own, model in _variants(settings, suite, _language_model(name), calibration):
        served = exported(model, own, max_length=length)
        runs[own] = functools.partial(_greedy, served)
        quality[own] = _perplexity(own, lambda ids, served=served: served(ids).logits, texts)
    return runs, quality


def _llama_cpp(
    model: nn.Module, name: str, kinds: Sequence[str], batches: list, runs: dict
) -> Iterator[tuple[str, llama_cpp_peer.LlamaCpp]]:
    """Yield the model in each of llama.cpp's formats, and add ways to generate to `runs`."""
    floats = Path(scratch.name, f"{name}.gguf")
    llama_cpp_peer.write_gguf(model, floats)
    importance = llama_cpp_peer.importance_matrix(model, batches)
    for kind in kinds:
        path, own = llama_cpp_peer.quantize(floats, kind, importance), f"llama.cpp {kind}"
        peer, plain = (llama_cpp_peer.LlamaCpp(path, MAX_LENGTH, flash) for flash in (True, False))
        runs |= {own: peer.generate, f"{own} without flash attention": plain.generate}
        print(f"  {own}: {path.stat().st_size / 1e6:.1f} MB", flush=True)
        yield own, peer
    floats.unlink()


def _race_work(settings: Settings, model: str, work: str, runs: dict, quality: dict) -> Iterator:
    prompt, new = _WORK[work]
    contenders = {name: _on_new_prompts(run, prompt, new) for name, run in runs.items()}
    laps = race(contenders, _SECONDS * settings.seconds)
    for own in (name for name in laps if name.startswith("asp")):
        shown = {name: laps[name] for name in laps if name == own or "asp" not in name}
        yield Result(f"{model}, {own}", f"{work}, {prompt}+{new} tokens", shown, quality=quality)


def generate(settings: Settings) -> Iterator[Result]:
    name = models.SMOLLM
    runs, quality = _served_variants(settings, "smollm", name, MAX_LENGTH)
    calibration = wikitext(settings.data, "valid.txt", hf.AutoTokenizer.from_pretrained(name))
    dense, texts = _language_model(name), _test_texts(settings, name)
    with torch.no_grad():
        _perplexity("float32", lambda ids: dense(ids).logits, texts)
    for own, peer in _llama_cpp(dense, "smollm", ("Q8_0", "Q4_0", "IQ4_NL"), calibration, runs):
        quality[own] = _perplexity(own, peer.logits, texts)
    for work in _WORK:
        yield from _race_work(settings, "SmolLM2", work, runs, quality)


def generate_large(settings: Settings) -> Iterator[Result]:
    """Decode with Llama 3.2 1B's shapes, where memory bandwidth decides, and random weights.

    Random weights cannot show what 4 bits cost in the output head, so it is timed in both formats.
    """
    dense = hf.LlamaForCausalLM(hf.LlamaConfig(**_LLAMA_1B, num_hidden_layers=1)).eval()
    batches, runs = [{"input_ids": torch.randint(100, 40000, (1, 256))}], {}
    body = copy.deepcopy(dense)
    asp.prune_model(body)
    asp.quantize(body, "int4", calibration=batches, layers="model.layers")
    for head in ("int4", "int8"):
        model = asp.quantize(copy.deepcopy(body), head, calibration=batches, layers="lm_head")
        name = f"asp 2:4 int4 with an {head} head"
        served = exported(_with_all_layers(model), name, max_length=MAX_LENGTH)
        runs[name] = functools.partial(_greedy, served)
    del body, model
    list(_llama_cpp(_with_all_layers(dense), "llama", ("Q4_0", "IQ4_NL"), batches, runs))
    del dense
    yield from _race_work(settings, "Llama 3.2 1B", "decoding", runs, {})


def _with_all_layers(model: Any) -> nn.Module:
    """Add copies of a Llama's one layer, which is far quicker than quantizing each layer."""
    layers = model.model.layers
    for index in range(1, _LLAMA_1B_LAYERS):
        layers.append(copy.deepcopy(layers[0], {id(model.config): model.config}))
        layers[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = _LLAMA_1B_LAYERS
    return model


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
    (length, new), served = _WORK["decoding"], exported(model, "float32", max_length=MAX_LENGTH)
    prompt = torch.randint(100, 40000, (1, length))
    with torch.no_grad():
        onnx = onnx_decoding.greedy(model, prompt, new)
    assert torch.equal(_greedy(served, prompt, new), _greedy(model, prompt, new))
    runs = {"asp": _on_new_prompts(functools.partial(_greedy, served), length, new)}
    laps = race(runs | {"onnxruntime": onnx}, _SECONDS * settings.seconds)
    yield Result("SmolLM2, 2:4 float32", f"decoding, {length}+{new} tokens", laps)
