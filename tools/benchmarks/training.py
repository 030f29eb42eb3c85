"""Forward and backward passes, on the CPU or on a GPU."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import asp
from asp.training import semi_structured_sparsify, swap_linear_with_semi_sparse_linear
from benchmarks import peers
from benchmarks.timing import Result, Settings, race


class _OneDnnLinear(torch.autograd.Function):
    """torch's dense float32 products go to MKL, which on AMD is far slower than oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        return _onednn(grad, weight.T), _onednn(grad.T, x.T), grad.sum(dim=0)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _by_onednn(model: nn.Module) -> nn.Module:
    for layer in model[::2]:
        layer.forward = lambda x, layer=layer: _OneDnnLinear.apply(x, layer.weight, layer.bias)
    return model


def _passes(model: nn.Module, run: Callable[..., Tensor], x: Tensor, grad: Tensor) -> Callable:
    def passes() -> list[Tensor]:
        y = run(x)
        results = [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], grad)]
        if x.is_cuda:
            torch.cuda.synchronize()
        return results

    return passes


def assert_near(actual: list[Tensor], expected: list[Tensor]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        assert error < (1e-4 if ours.dtype is torch.float32 else 0.02), f"off by {error:.2g}"


def mlp(
    settings: Settings, tokens: int = 2048, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Iterator[Result]:
    fixed = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).to(device, dtype)
    swapped = copy.deepcopy(fixed)
    swap_linear_with_semi_sparse_linear(swapped)
    with torch.no_grad():
        for layer in fixed[::2]:
            layer.weight.copy_(semi_structured_sparsify(layer.weight))
    dense = copy.deepcopy(fixed)
    asp.prune_model(fixed, algo=asp.MASK_2D_BEST)
    x, grad = torch.randn(2, tokens, 1024, device=device, dtype=dtype).unbind()
    x.requires_grad_()
    kept = [1, 1, *(asp.get_masks(fixed).get(name, 1) for name, _ in fixed.named_parameters())]

    def contender(model: nn.Module, compile: Callable | None = None, **options: object) -> Callable:
        run = model if compile is None else compile(peers.own_entry(model), **options)
        return _passes(model, run, x, grad)

    torch.compiler.reset()
    others = {"eager": contender(dense), "inductor": contender(copy.deepcopy(dense), torch.compile)}
    expected = others["eager"]()
    cases = {
        "SemiSparseLinear": {
            "asp": contender(swapped, asp.compile),
            "asp eager": contender(copy.deepcopy(swapped)),
        },
        "fixed 2D mask": {"asp": contender(copy.deepcopy(fixed), asp.compile)},
        "fixed 2D mask, sparse_weight_grad": {
            "asp": contender(fixed, asp.compile, sparse_weight_grad=True)
        },
    }
    for name, ours in cases.items():
        masks = kept if "sparse_weight_grad" in name else [1] * len(kept)
        for run in ours.values():
            assert_near(run(), [each * mask for each, mask in zip(expected, masks, strict=True)])
        contenders = {**ours, **others}
        if device == "cpu":
            contenders["onednn"] = contender(_by_onednn(copy.deepcopy(dense)))
            assert_near(contenders["onednn"](), expected)
        laps = race(contenders, 5 * settings.seconds)
        note = "" if device == "cpu" else peers.reasons(swapped if len(ours) > 1 else fixed)
        yield Result(f"MLP training, {name}", f"1024->4096->1024, {tokens} tokens", laps, note=note)


def fine_tuning_step(model: nn.Module, ids: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if asp.get_masks(model):
        asp.decorate(optimizer)

    def step() -> Tensor:
        loss = F.cross_entropy(model(ids).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return peers.with_own_code(step)
