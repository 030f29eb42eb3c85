"""Train on Fashion-MNIST from scratch, dense and with SemiSparseLinear, and print the accuracies.

This needs Debian's package dataset-fashion-mnist.
"""

from __future__ import annotations

import statistics

import fashion_mnist
import torch

from asp.training import swap_linear_with_semi_sparse_linear


def main() -> None:
    options = fashion_mnist.parse_options(__doc__, epochs=10)
    training, test = (fashion_mnist.load(options.data, part) for part in ("train", "t10k"))
    for name in ("dense", "SemiSparseLinear"):
        scores = []
        for seed in range(options.seeds):
            model = fashion_mnist.mlp(seed)
            if name != "dense":
                swap_linear_with_semi_sparse_linear(model)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
            for _ in fashion_mnist.train(model, optimizer, training, options.epochs, seed):
                pass
            scores.append(fashion_mnist.accuracy(model, test))
        by_seed = ", ".join(f"{score:.2%}" for score in scores)
        print(f"{name:<18}{statistics.mean(scores):.2%}  ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
