"""Loads Fashion-MNIST (Xiao et al., 2017) and trains on it, for the examples in this folder."""

from __future__ import annotations

import argparse
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH = 256


class Data(NamedTuple):
    images: Tensor
    labels: Tensor


def parse_options(description: str, epochs: int, has_seeds: bool = True) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=epochs)
    if has_seeds:
        parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not (options.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(
            f"{options.data} does not hold Fashion-MNIST. Install Debian's package "
            "dataset-fashion-mnist, or name another folder with --data."
        )
    return options


def load(folder: Path, part: str) -> Data:
    """Return the "train" or "t10k" (test) part, with flattened and standardized images."""

    def read(name: str, header_bytes: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return Data((read("images-idx3", 16).view(-1, 784) - 73.0) / 90, read("labels-idx1", 8).long())


def mlp(seed: int, width: int = 512) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, epochs: int, seed: int
) -> Iterator[int]:
    """Train with a cosine learning-rate schedule, and yield each epoch's index when it ends."""
    steps, order = len(data.labels) // BATCH, torch.Generator().manual_seed(seed)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    for epoch in range(epochs):
        for batch in torch.randperm(len(data.labels), generator=order).split(BATCH)[:steps]:
            F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        yield epoch


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    return (model(data.images).argmax(dim=1) == data.labels).float().mean().item()
