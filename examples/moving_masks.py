"""Train on Fashion-MNIST from scratch under each mask policy, and plot the test accuracy.

A policy changes which weights are pruned during training. Every run takes the same number of steps.
This needs matplotlib and Debian's package dataset-fashion-mnist.
"""

from __future__ import annotations

import statistics

import fashion_mnist
import torch
from matplotlib.figure import Figure
from torch import nn

import asp

WIDTH, SPARSITY, PLOT = 256, 0.98, "moving_masks.png"
RUNS = ("dense", "2:4 SRSTE", "2:4 GMP", "98% GMP", "98% RigL", "98% SET", "98% static")


def sparsify(
    run: str, model: nn.Module, optimizer: torch.optim.Optimizer, steps: int, seed: int
) -> None:
    """Prune or prepare the model, and give the optimizer the policy that `run` names."""
    update = {"freq": 100, "stop": steps * 3 // 4}
    drop_fraction = {"type": "cosine", "init": 0.3, "half_period": update["stop"]}
    policy = {
        "2:4 SRSTE": asp.SRSTE(),
        "2:4 GMP": asp.GMP(update=update),
        "98% GMP": asp.GMP(update=update, sparsity={"type": "cubic", "final": SPARSITY}),
        "98% RigL": asp.RigL(update=update, drop_fraction=drop_fraction),
        "98% SET": asp.SET(update=update, drop_fraction=drop_fraction, seed=seed),
    }.get(run)
    if isinstance(policy, (asp.GMP, asp.SRSTE)):
        asp.prepare(model)
    elif run != "dense":
        asp.prune_model(model, sparsity=SPARSITY, method="random", distribution="erk", seed=seed)
    asp.decorate(optimizer, policy)


def optimizer_for(run: str, model: nn.Module) -> torch.optim.Optimizer:
    if run.startswith("98%"):  # The RigL paper uses SGD with momentum.
        return torch.optim.SGD(
            model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4, fused=True
        )
    return torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)


def flat_mask(model: nn.Module) -> torch.Tensor:
    """Return all masks as one vector. The leading 1 keeps it non-empty for a dense model."""
    return torch.cat([torch.ones(1), *(mask.flatten() for mask in asp.get_masks(model).values())])


def main() -> None:
    options = fashion_mnist.parse_options(__doc__, epochs=10)
    training, test = (fashion_mnist.load(options.data, part) for part in ("train", "t10k"))
    steps = options.epochs * (len(training.labels) // fashion_mnist.BATCH)
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for run in RUNS:
        curves, changed = [], []
        for seed in range(options.seeds):
            model = fashion_mnist.mlp(seed, WIDTH)
            optimizer = optimizer_for(run, model)
            sparsify(run, model, optimizer, steps, seed)
            curves.append([])
            mask = flat_mask(model)
            for epoch in fashion_mnist.train(model, optimizer, training, options.epochs, seed):
                curves[-1].append(100 * fashion_mnist.accuracy(model, test))
                previous_mask, mask = mask, flat_mask(model)
                if epoch == options.epochs // 2:
                    changed.append((mask != previous_mask).float().mean().item())
        mean = list(map(statistics.mean, zip(*curves, strict=True)))
        axes.plot(range(1, options.epochs + 1), mean, label=run)
        by_seed = ", ".join(f"{curve[-1]:.2f}" for curve in curves)
        share = statistics.mean(changed)
        print(
            f"{run:<12}{mean[-1]:.2f}% ({by_seed}); "
            f"{share:.2%} of the mask entries changed in the middle epoch",
            flush=True,
        )
    axes.set(xlabel="epoch", ylabel=f"test accuracy in %, mean of {options.seeds} seeds")
    axes.legend(ncols=2)
    figure.savefig(PLOT, dpi=110)
    print(f"Wrote {PLOT}")


if __name__ == "__main__":
    main()
