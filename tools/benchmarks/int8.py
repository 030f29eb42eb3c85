"""`asp.quantize` against the fastest dense int8, with each one's error beside its speed."""

import copy
import functools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import asp
from benchmarks import layers, models, peers
from benchmarks.int8_peers import Inputs, Peers, Run, as_outputs
from benchmarks.layers import FEW_TOKENS, SHAPES, Copies
from benchmarks.timing import Result, Settings, race

_ROTATED_WEIGHTS = 128 << 20  # Even at 3 bits each, these weights overflow a 32 MB cache by half.
_MAX_PEER_ERROR = 0.5
_PATTERNS = {"4:16": (4, 16), "2:4": (2, 4), "8:16": (8, 16), "dense": None}
_EXPORT = "asp 4:16 exported"
_RANGES = {"1 token": [1], "2-32 tokens": [2, 8, 32], "128-2048 tokens": [128, 512, 2048]}


def _compiled(model: nn.Module) -> Run:
    compiled = asp.compile(peers.own_entry(model), dynamic=False)
    return lambda *inputs: as_outputs(compiled(*inputs))


def _exported(model: nn.Module, inputs: int) -> Run:
    """Compile the model ahead of time, as the peers do, for any number of tokens."""
    with tempfile.TemporaryDirectory() as folder:
        path, any_tokens = Path(folder, "model.pt2"), ({0: torch.export.Dim.AUTO},)
        asp.export(model, path, torch.randn(8, inputs), dynamic_shapes=any_tokens)
        return asp.load_exported(path)


def _race(
    runs: dict[str, Run], inputs: Inputs, expected: dict[str, Tensor], seconds: float
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Return the contenders' times and relative errors. A peer with wrong outputs is not timed.

    A contender is compared with `expected[name]`, or with `expected["peers"]` if that is absent.
    """
    errors = {}
    for name, run in runs.items():
        exact = expected.get(name, expected["peers"])
        errors[name] = float((torch.as_tensor(run(*inputs)[0]) - exact).norm() / exact.norm())
    contenders = {
        name: functools.partial(run, *inputs)
        for name, run in runs.items()
        if name.startswith("asp") or errors[name] <= _MAX_PEER_ERROR
    }
    return race(contenders, seconds, in_bursts=True), errors


def _errors(errors: dict[str, float], names: Iterable[str]) -> str:
    return "errors " + ", ".join(f"{errors[name]:.1%} {name}" for name in names)


def _layers(shape: tuple[int, int], copies: int) -> tuple[dict, dict, dict, Peers]:
    """Return each pattern's float layer and quantized copies, any exports, and the dense peers."""
    floats, quantized = {}, {}
    for name, pattern in _PATTERNS.items():
        layer = floats[f"asp {name}"] = nn.Linear(*shape)
        if pattern is not None:
            asp.prune_model(layer, *pattern, with_mask=False)
        quantized[f"asp {name}"] = asp.quantize(Copies(layer, copies).eval())
    exports = {}
    if copies > 1:  # On few tokens, the fixed cost of a call through torch.compile is large.
        floats[_EXPORT] = floats["asp 4:16"]
        exports[_EXPORT] = _exported(quantized["asp 4:16"], shape[0])
    floats["peers"] = floats["asp dense"]
    calibration = [(torch.randn(64, shape[0]),) for _ in range(4)]
    return floats, quantized, exports, Peers(Copies(floats["peers"], copies).eval(), calibration)


@torch.no_grad()
def linear(settings: Settings) -> Iterator[Result]:
    for shape in SHAPES:
        built = functools.lru_cache(1)(functools.partial(_layers, shape))
        for span, tokens in ((key, each) for key in _RANGES for each in _RANGES[key]):
            copies = 1 if tokens > FEW_TOKENS else _ROTATED_WEIGHTS // (shape[0] * shape[1])
            (floats, quantized, exports, dense), x = built(copies), torch.randn(tokens, shape[0])
            torch.compiler.reset()
            runs = {name: _compiled(each) for name, each in quantized.items()} | exports
            ours, runs = list(runs), runs | dense.runs((x,))
            expected = {name: layer(x) for name, layer in floats.items()}
            laps, errors = _race(runs, (x,), expected, settings.seconds)
            for own in ours:
                model = quantized[own.removesuffix(" exported")]
                shown = {name: laps[name] for name in laps if name == own or name not in ours}
                held = sum(each.nbytes for each in model.state_dict().values())
                yield Result(
                    f"{own.removeprefix('asp ')} int8 linear, {span}",
                    f"{shape[0]}->{shape[1]}, {tokens} tokens",
                    shown,
                    tokens=tokens,
                    bytes_read=held if tokens <= FEW_TOKENS else 0,
                    note=_errors(errors, shown),
                )


@torch.no_grad()
def _whole(settings: Settings, name: str, case: str, model: nn.Module, x: Tensor) -> Result:
    torch.compiler.reset()
    kind = "convolutions" if x.dim() == 4 else "transformer"
    runs = {"asp": _compiled(asp.quantize(copy.deepcopy(model))), "asp float32": _compiled(model)}
    runs |= Peers(model, [(x,), (x.flip(0),)], kind).runs((x,))
    laps, errors = _race(runs, (x,), {"peers": model(x)}, 10 * settings.seconds)
    over_float = Result(name, case, laps).ratio(peer="asp float32")
    return Result(name, case, laps, note=f"{over_float:.2f}x asp float32, {_errors(errors, runs)}")


def distilbert(settings: Settings) -> Iterator[Result]:
    ids = models.sentences(settings)
    for recipe, model in models.classifiers(settings):
        yield _whole(settings, f"DistilBERT, {recipe} int8", "8x128 tokens", model, ids)


def resnet(settings: Settings) -> Iterator[Result]:
    model = models.Logits(
        models.pruned(transformers.AutoModelForImageClassification, models.RESNET)
    )
    yield _whole(settings, "ResNet-50 int8", "8x224x224", model.eval(), torch.randn(8, 3, 224, 224))


@torch.no_grad()
def scaling(settings: Settings) -> Iterator[Result]:
    for n, m in ((2, 4), (4, 16)):
        layer = nn.Linear(768, 768)
        asp.prune_model(layer, n, m)
        yield layers.tenfold(settings, f"{n}:{m} int8 scaling", asp.quantize(layer))
