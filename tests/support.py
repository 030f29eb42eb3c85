"""Models and probes that many tests share."""

import os
import re
import subprocess
import sys

import torch
from torch import nn

import asp


def mlp(seed=0, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 8))


def pruned(model, *args, **options):
    asp.prune_model(model, *args, **options)
    return model


def with_another_mask(model):
    """Return the model with one large weight zeroed, so that pruning gives it another mask."""
    group = next(x for x in model.modules() if isinstance(x, nn.Linear)).weight.data[0, :4]
    group[group.abs().argmax()] = 0
    return model


def rows(model_or_summary):
    is_model = isinstance(model_or_summary, nn.Module)
    summary = asp.summary(model_or_summary) if is_model else model_or_summary
    return {row["name"]: row for row in summary.to_dict()["layers"]}


def error(y, expected):
    return float((y.float() - expected.float()).norm() / expected.float().norm())


def dtypes(model):
    return [row["dtype"] for row in rows(model).values()]


def runs_sparse(model):
    return [name for name, row in rows(model).items() if (row["kernel"] or "").startswith("sparse")]


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same_state(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0, equal_nan=True)


def assert_on_masks(model, masks):
    """Pruned entries are +0.0 exactly, and the kept ones are not."""
    assert masks
    for name, mask in masks.items():
        weight = model.get_parameter(name).detach()
        assert torch.equal(weight != 0, mask), name
        assert not weight[~mask].signbit().any(), name


def batch(step=0, size=6):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(size, 16, generator=generator), torch.randn(size, 8, generator=generator)


def loss_of(model, x, y):
    return (model(x) - y).square().mean()


def train(model, optimizer, steps):
    for step in steps if isinstance(steps, range) else range(steps):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_of(model, *batch(step))
            loss.backward()
            return loss

        optimizer.step(closure)


class Recorder:
    """A backend that keeps each graph and runs it as it is."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward

    def targets(self):
        return [str(node.target) for graph in self.graphs for node in graph.graph.nodes]

    def asp_ops(self):
        return [target for target in self.targets() if target.startswith("asp.")]


class Call(nn.Module):
    """`function(x, *parameters)` as a module, with parameters named a, b, ..."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.names = function, "abcdef"[: len(shapes)]
        for name, shape in zip(self.names, shapes, strict=True):
            setattr(self, name, nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.function(x, *[getattr(self, name) for name in self.names])


def torchrun(*arguments, cwd=None):
    """The output of two ranks on loopback, which must succeed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [*launcher, *loopback, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
    )
    # After a crash, Python lists its extension modules, which would push the cause out of view.
    errors = re.sub("Extension modules: .*", "", done.stderr)
    assert done.returncode == 0, done.stdout[-6000:] + errors[-9000:]
    return done.stdout
