"""Prune, train, save, load and run a model in floats and int8, on the asp that is installed.

python tools/main_job.py [--without-kernels]
"""

import argparse
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import asp


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))


def first_layer(model: nn.Module) -> dict:
    return asp.summary(model).to_dict()["layers"][0]


def trained_and_reloaded(x: torch.Tensor, folder: str) -> nn.Module:
    model = build()
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters()))
    asp.prune_model(model, calibration=[x])
    model(x).square().mean().backward()
    optimizer.step()
    asp.save_compressed(model, folder)
    command = [Path(sys.prefix, "bin", "asp"), "inspect", folder]
    assert "2:4" in subprocess.check_output(command, text=True)
    loaded = asp.load_compressed(build(), folder).eval()
    assert asp.check_sparsity(loaded[0].weight) and torch.equal(loaded(x), model(x))
    return loaded


@torch.no_grad()
def run(model: nn.Module, x: torch.Tensor, has_kernels: bool) -> None:
    expected = model(x)
    torch.testing.assert_close(torch.compile(model, backend="asp")(x), expected)
    if not has_kernels:
        layer = first_layer(model)
        assert layer["kernel"] == "dense" and "C++ compiler" in layer["kernel_reason"], layer
        return
    torch.testing.assert_close(asp.compile(model, kernels="sparse")(x), expected)
    assert first_layer(model)["kernel"].startswith("sparse")
    for each in (asp.quantize(model, calibration=[x]), asp.compile(model)):
        assert 0 < (each(x) - expected).norm() < 0.03 * expected.norm()
        assert first_layer(model)["kernel"].startswith("sparse 2:4 int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--without-kernels", action="store_true", help="expect that none built")
    has_kernels = not parser.parse_args().without_kernels
    assert asp.__file__.startswith(sys.prefix), asp.__file__
    assert importlib.metadata.distribution("asp-sparsity").entry_points.names >= {"asp"}
    torch.manual_seed(0)
    x = torch.randn(1024, 256)
    with tempfile.TemporaryDirectory() as folder:
        run(trained_and_reloaded(x, folder), x, has_kernels)


if __name__ == "__main__":
    main()
