"""Times the 4:16 and 1:4 patterns against 2:4, in floating point."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import nn

import asp
from benchmarks import peers
from benchmarks.layers import FEW_TOKENS, SHAPES, Copies
from benchmarks.timing import Result, Settings, race

_PATTERNS = {"asp 4:16": (4, 16), "asp 1:4": (1, 4), "2:4": (2, 4)}
_DTYPES = (torch.float32, torch.bfloat16)
_RANGES = {"1 token": [1], "2-32 tokens": [2, 4, 8, 32], "512 tokens": [512]}
_ROTATED_WEIGHTS = 96 << 20  # Even in their smallest form, they do not fit in a 32 MB cache.


def _each_pattern(group: str, case: str, laps: dict[str, list[float]]) -> Iterator[Result]:
    for own in (name for name in laps if name.startswith("asp")):
        shown = {name: laps[name] for name in laps if name == own or not name.startswith("asp")}
        yield Result(f"{own.removeprefix('asp ')} {group}", case, shown)


@torch.no_grad()
def inference(settings: Settings) -> Iterator[Result]:
    """Time packed layers, which run the same kernels as compiled ones."""
    for dtype, shape in itertools.product(_DTYPES, SHAPES[1:4]):
        models = {}
        for name, pattern in _PATTERNS.items():
            asp.prune_model(layer := nn.Linear(*shape).to(dtype), *pattern, with_mask=False)
            models[name] = asp.pack(Copies(layer, _ROTATED_WEIGHTS // layer.weight.numel()))
        for span, tokens in ((key, count) for key in _RANGES for count in _RANGES[key]):
            x = torch.randn(tokens, shape[0]).to(dtype)
            runs = {
                name: functools.partial(model if tokens <= FEW_TOKENS else model.layers[0], x)
                for name, model in models.items()
            }
            group = f"{str(dtype).removeprefix('torch.')} linear, {span}"
            case = f"{shape[0]}->{shape[1]}, {tokens} tokens"
            yield from _each_pattern(group, case, race(runs, settings.seconds))


def _step(
    dtype: torch.dtype, pattern: tuple[int, int], algo: asp.MaskAlgo, sparse_weight_grad: bool
) -> Callable[[], None]:
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).to(dtype)
    asp.prune_model(model, *pattern, algo=algo)
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True))
    kernels = "auto" if dtype is torch.float32 else "sparse"
    compiled = asp.compile(
        peers.own_entry(model), kernels=kernels, sparse_weight_grad=sparse_weight_grad
    )
    # The input needs a gradient, as that of a layer inside a model does.
    x = torch.randn(1024, 1024, dtype=dtype, requires_grad=True)

    def step() -> None:
        compiled(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(settings: Settings) -> Iterator[Result]:
    """Time a compiled training step. 2:4 also races with a 2D mask, whose backward is sparse."""
    # Without bfloat16 instructions, torch's dense backward pass in that dtype takes far longer than
    # the rest of the step. So bfloat16 is timed only with asp's own kernels throughout.
    for dtype, sparse_weight_grad in [(torch.float32, False), *((each, True) for each in _DTYPES)]:
        torch.compiler.reset()
        choices = {name: (pattern, asp.MASK_1D) for name, pattern in _PATTERNS.items()}
        choices["2:4 in 2D"] = (2, 4), asp.MASK_2D_BEST
        steps = {name: _step(dtype, *each, sparse_weight_grad) for name, each in choices.items()}
        group = f"{str(dtype).removeprefix('torch.')} training step, {sparse_weight_grad=}"
        yield from _each_pattern(
            group, "1024->4096->1024, 1024 tokens", race(steps, 5 * settings.seconds)
        )
