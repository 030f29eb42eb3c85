"""Times single layers, through `asp.compile` with its default `kernels="auto"`."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import asp
from benchmarks import peers
from benchmarks.timing import Result, Settings, race

# (inputs, outputs) in BERT-base and in Llama 3.2 1B
SHAPES = [(768, 768), (768, 3072), (3072, 768), (2048, 2048), (2048, 8192), (8192, 2048)]
FEW_TOKENS = 32
_ROTATED_BYTES, _MOST_COPIES = 128 << 20, 32


class Copies(nn.Module):
    """Runs one input through many layers, so that the weights do not stay in the cache."""

    def __init__(self, layer: nn.Module, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(count))
        for index, each in enumerate(self.layers):
            each.weight.data *= 1 + index / count  # Inductor could merge identical copies.

    def forward(self, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self.layers]


def _prepacked(model: Copies, tokens: int) -> Callable[[Tensor], list[Tensor]]:
    onednn = torch.ops.mkldnn
    packed = [
        (onednn._reorder_linear_weight(each.weight, tokens), each.bias) for each in model.layers
    ]
    return lambda x: [
        onednn._linear_pointwise(x, weight, bias, "none", [], "") for weight, bias in packed
    ]


@torch.no_grad()
def _linear_case(
    settings: Settings,
    group: str,
    shape: tuple[int, int],
    tokens: int,
    dtype: torch.dtype = torch.float32,
    copies: int | None = None,
    **pattern: float,
) -> Result:
    layer = nn.Linear(*shape).to(dtype)
    asp.prune_model(layer, with_mask=False, **pattern)
    if copies is None:
        copies = (
            1 if tokens > FEW_TOKENS else min(_MOST_COPIES, _ROTATED_BYTES // layer.weight.nbytes)
        )
    model, inputs = Copies(layer, copies).eval(), (torch.randn(tokens, shape[0]).to(dtype),)
    runs = peers.torch_contenders(model, inputs)
    try:
        runs["onednn"] = _prepacked(model, tokens)
    except (AttributeError, RuntimeError):
        warnings.warn(f"oneDNN cannot prepack {dtype} here, so it does not race", stacklevel=1)
    contenders = peers.checked(runs, inputs, 1e-4 if dtype is torch.float32 else 0.05)
    with contextlib.suppress(ValueError):  # A tiny layer is not worth packing.
        layer = asp.pack(copy.deepcopy(layer))
    packed_bytes = sum(each.nbytes for name, each in layer.state_dict().items() if name != "bias")
    return Result(
        group,
        f"{shape[0]}->{shape[1]}, {tokens} tokens",
        race(contenders, settings.seconds),
        tokens=tokens,
        multiplies=copies * tokens * int(layer.weight.count_nonzero()),
        bytes_read=copies * packed_bytes if tokens <= FEW_TOKENS else 0,
        note=f"{peers.kernels_used(model)}, packed to {packed_bytes / layer.weight.nbytes:.3f}",
    )


def linear(settings: Settings) -> Iterator[Result]:
    ranges = {"1 token": [1], "2-32 tokens": [2, 4, 8, 16, 32], "128-2048 tokens": [128, 512, 2048]}
    for name, counts in ranges.items():
        for shape, tokens in itertools.product(SHAPES, counts):
            yield _linear_case(settings, f"2:4 linear, {name}", shape, tokens)


def patterns(settings: Settings) -> Iterator[Result]:
    for shape in SHAPES[1:4]:
        for dtype, tokens in [(torch.bfloat16, 1), (torch.float16, 1), (torch.bfloat16, 384)]:
            group = f"2:4 {str(dtype).removeprefix('torch.')}, {tokens} token(s)"
            yield _linear_case(settings, group, shape, tokens, dtype)
        for tokens in (1, 384):
            yield _linear_case(
                settings, f"90% unstructured, {tokens} token(s)", shape, tokens, sparsity=0.9
            )
            yield _linear_case(settings, f"4:8, {tokens} token(s)", shape, tokens, n=4, m=8)


def small(settings: Settings) -> Iterator[Result]:
    for width, tokens in itertools.product((16, 64, 256), (1, 16, 256)):
        yield _linear_case(settings, "small linear", (width, width), tokens, copies=4)


@torch.no_grad()
def convolution(settings: Settings) -> Iterator[Result]:
    # ResNet-50's: (inputs, outputs, kernel, stride, image)
    cases = [
        (64, 64, 3, 1, 56),
        (256, 64, 1, 1, 56),
        (128, 128, 3, 2, 56),
        (256, 1024, 1, 1, 14),
        (512, 512, 3, 1, 7),
    ]
    formats = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
    for (name, memory_format), (inputs, outputs, kernel, stride, size) in itertools.product(
        formats.items(), cases
    ):
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2).to(
            memory_format=memory_format
        )
        asp.prune_model(layer, with_mask=False)
        model, x = (
            Copies(layer, 1).eval(),
            torch.randn(8, inputs, size, size).to(memory_format=memory_format),
        )
        laps = race(peers.checked(peers.torch_contenders(model, (x,)), (x,)), settings.seconds)
        yield Result(
            f"2:4 convolution, {name}",
            f"{inputs}->{outputs}, {kernel}x{kernel}/{stride}, 8x{size}x{size}",
            laps,
            multiplies=8 * (size // stride) ** 2 * int(layer.weight.count_nonzero()),
            note=peers.kernels_used(model),
        )


@torch.no_grad()
def scaling(settings: Settings) -> Iterator[Result]:
    layer = nn.Linear(768, 768)
    asp.prune_model(layer)
    yield tenfold(settings, "scaling", asp.compile(layer, kernels="sparse", dynamic=True))


def tenfold(settings: Settings, group: str, layer: Callable[[Tensor], Tensor]) -> Result:
    inputs = {"asp": torch.randn(10240, 768), "a tenth of the tokens": torch.randn(1024, 768)}
    laps = race({name: lambda x=x: layer(x) for name, x in inputs.items()}, settings.seconds)
    allocated = []
    for x in inputs.values():
        with torch.profiler.profile(profile_memory=True) as profile:
            layer(x)
        allocated.append(sum(max(0, event.self_cpu_memory_usage) for event in profile.events()))
    note = f"memory {allocated[0] / allocated[1]:.2f}x"
    return Result(group, "768->768, 10240 tokens", laps, note=note, is_cost=True)
