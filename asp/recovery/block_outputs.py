"""Compare the outputs of a model's repeated blocks with its teacher's.

A classifier's few logits say too little to mend millions of weights from a few hundred samples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from asp.calibration.batches import Padding
from asp.evaluation.divergence import error_term, floats_of, logits_of, mean_ratio
from asp.state import model_state
from asp.state.weights import named_modules, plain_key


class Blocks:
    def __init__(self, model: nn.Module, teacher: nn.Module) -> None:
        theirs = dict(named_modules(teacher))
        blocks = [(plain_key(name), block) for name, block in _blocks(model)]
        self._pairs = [(block, theirs[name]) for name, block in blocks if name in theirs]
        self._outputs: dict[nn.Module, Tensor] = {}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for block in (each for pair in self._pairs for each in pair):
                hooks.callback(block.register_forward_hook(self._note).remove)
            yield

    def error(self, output: Any, padding: Padding) -> Tensor | None:
        """Of the last passes. None if logits say more than a block does, as a vocabulary's."""
        seen, self._outputs, logits = self._outputs, {}, logits_of(output)
        pairs = [(seen[a], seen[b]) for a, b in self._pairs if a in seen and b in seen]
        pairs = [(ours, theirs) for ours, theirs in pairs if ours.shape == theirs.shape]
        if not pairs or (logits is not None and logits.numel() >= pairs[-1][0].numel()):
            return None
        return mean_ratio([error_term(*pair, padding) for pair in pairs])

    def _note(self, block: nn.Module, inputs: Any, output: Any) -> None:
        if floats := floats_of(output):
            self._outputs[block] = floats[0]


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost pruned members of a list, that are more than a single layer."""
    for name, child in module.named_children():
        is_listed = isinstance(module, (nn.ModuleList, nn.Sequential)) and any(child.children())
        if is_listed and not isinstance(child, nn.ModuleList) and model_state.masked_weights(child):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
