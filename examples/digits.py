"""Train on scikit-learn's digits, prune to 2:4, fine-tune, save, reload, run and quantize."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import asp

WIDTH, BATCH = 1024, 128
Model = Callable[[Tensor], Tensor]


def mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(64, WIDTH), nn.ReLU()),
        *(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        *(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        nn.Linear(WIDTH, 10),
    )


def train(model: nn.Module, x: Tensor, y: Tensor, epochs: int, lr: float, compiled: bool) -> None:
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), lr=lr))
    steps = len(x) // BATCH
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)

    def train_step(x: Tensor, y: Tensor) -> None:
        F.cross_entropy(model(x), y, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = asp.compile(train_step) if compiled else train_step
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(BATCH)[:steps]:
            step(x[batch], y[batch])
            scheduler.step()


@torch.no_grad()
def report_accuracy(stage: str, model: Model, x: Tensor, y: Tensor) -> None:
    print(f"{stage:<28}{(model(x).argmax(dim=1) == y).float().mean():.1%}", flush=True)


@torch.no_grad()
def median_seconds(models: dict[str, Model], x: Tensor) -> dict[str, float]:
    """Return each model's median time. The models take turns, so other load slows them equally."""
    timings: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(100):
        for name, model in models.items():
            start = time.perf_counter()
            model(x)
            timings[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in timings.items()}


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, stratify=labels, random_state=0)
    x_train, x_test, y_train, y_test = map(torch.tensor, parts)
    model = mlp()

    print(f"Accuracy on {len(x_test)} held-out digits")
    train(model, x_train, y_train, epochs=20, lr=1e-3, compiled=False)
    report_accuracy("dense", model, x_test, y_test)
    dense = copy.deepcopy(model).eval()

    asp.prune_model(model, algo=asp.MASK_2D_BEST)
    report_accuracy("pruned to 2:4", model, x_test, y_test)
    train(model, x_train, y_train, epochs=10, lr=5e-4, compiled=True)
    report_accuracy("fine-tuned (compiled step)", model, x_test, y_test)

    with tempfile.TemporaryDirectory() as folder:
        asp.save_compressed(model, folder)
        file_bytes = sum(file.stat().st_size for file in Path(folder).iterdir())
        with torch.device("meta"):
            model = mlp()
        asp.load_compressed(model, folder)
    report_accuracy("saved and reloaded", model, x_test, y_test)

    fast = asp.compile(model.eval())
    report_accuracy("compiled", fast, x_test, y_test)
    quantized = asp.quantize(copy.deepcopy(model))
    fast_int8 = asp.compile(quantized)
    report_accuracy("quantized to int8", fast_int8, x_test, y_test)
    print(f"\n{asp.summary(model)}\n\n{asp.summary(quantized)}\n")

    dense_bytes = sum(parameter.nbytes for parameter in dense.parameters())
    int8_bytes = sum(tensor.nbytes for tensor in quantized.state_dict().values())
    print(f"On disk: {file_bytes / 1e6:.2f} MB, {file_bytes / dense_bytes:.1%} of the dense size")
    seconds = median_seconds(
        {"asp": fast, "int8": fast_int8, "eager": dense, "torch.compile": torch.compile(dense)},
        x_test,
    )
    for baseline in ("eager", "torch.compile"):
        print(f"Speed-up over dense, with {baseline}: {seconds[baseline] / seconds['asp']:.2f}x")
    speed_up = min(seconds["eager"], seconds["torch.compile"]) / seconds["int8"]
    print(f"In int8: {int8_bytes / dense_bytes:.1%} of the dense size, and {speed_up:.2f}x as fast")


if __name__ == "__main__":
    main()
