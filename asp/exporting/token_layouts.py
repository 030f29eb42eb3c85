"""Finds the batch and token dimensions of every value in a text model's graph, by running it.

The graph runs on two small *probes*, which are batches of different shapes with padding on the
right. A dimension that has the batch's size in both is the batch dimension. The token dimension is
found in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

BATCH: Literal["batch"] = "batch"
TOKENS: Literal["tokens"] = "tokens"
# A size is a constant, BATCH or TOKENS. It is None if it varies in any other way.
Size = int | Literal["batch", "tokens"] | None
_PROBE_LENGTHS = ((11, 3, 6), (4, 13, 2, 9, 13))  # The number of real tokens in each row.
_PROBE_IDS = 5  # Every vocabulary has at least so many tokens.


class Probe(NamedTuple):
    """One run of the graph."""

    inputs: dict[str, Tensor]
    values: dict[str, Any]  # What each node computed, by its name.

    @property
    def is_real(self) -> Tensor:
        """Whether each position holds a token and not padding."""
        return self.inputs["attention_mask"] != 0

    def at_real_tokens(self, output: Tensor) -> Tensor:
        """Return an output without its padded positions, if it has a value for each position."""
        return output[self.is_real] if output.shape[:2] == self.is_real.shape else output


class Layouts:
    """The probes of one graph. `example` holds its inputs by name, each [batch, tokens]."""

    def __init__(self, module: fx.GraphModule, example: Mapping[str, Tensor]) -> None:
        self.probes, generator = [], torch.Generator().manual_seed(0)
        for lengths in _PROBE_LENGTHS:
            is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
            ids = torch.randint(2, _PROBE_IDS, is_real.shape, generator=generator)
            given = {"input_ids": ids, "attention_mask": is_real}
            inputs = {
                name: given.get(name, torch.zeros_like(ids)).to(tensor.dtype)
                for name, tensor in example.items()
            }
            interpreter = fx.Interpreter(module, garbage_collect_values=False)
            interpreter.run(*map(torch.clone, inputs.values()))
            values = {node.name: value for node, value in interpreter.env.items()}
            self.probes.append(Probe(inputs, values))

    def value(self, node: fx.Node) -> Any:
        """Return what the node computed for the last probe."""
        return self.probes[-1].values[node.name]

    def number(self, node: fx.Node) -> Size:
        """Return the meaning of a node that computes an integer, such as a size."""
        return self._size(tuple(probe.values[node.name] for probe in self.probes))

    def shape(self, node: fx.Node) -> list[Size] | None:
        """Return the shape of the node's tensor, or of the first of several. None means neither."""
        values = [probe.values[node.name] for probe in self.probes]
        tensors = [x[0] if isinstance(x, (tuple, list)) and x else x for x in values]
        if not all(isinstance(x, Tensor) and x.dim() == tensors[0].dim() for x in tensors):
            return None
        return [self._size(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]

    def token_dim(self, node: fx.Node) -> int | None:
        """Return the token dimension, if the node holds one block of constant shape for each token.

        Its first dimension is then the batch, or has size 1 and is broadcast over the batch.
        """
        shape = self.shape(node)
        if not shape or shape[0] not in (BATCH, 1):
            return None
        varying = [dim for dim, size in enumerate(shape) if dim and not isinstance(size, int)]
        return varying[0] if len(varying) == 1 and shape[varying[0]] == TOKENS else None

    def _size(self, values: tuple[int, ...]) -> Size:
        batches, tokens = zip(*(probe.is_real.shape for probe in self.probes), strict=True)
        meanings: dict[tuple[int, ...], Size] = {batches: BATCH, tokens: TOKENS}
        return values[0] if len(set(values)) == 1 else meanings.get(values)
