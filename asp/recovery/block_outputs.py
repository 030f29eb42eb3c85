"""A distillation loss on the outputs of a model's repeated blocks, such as transformer layers.

A classifier's few logits carry too little information to repair millions of weights from a few
hundred samples. The hidden states between its blocks carry much more.

A *block* is an element of a `ModuleList` or `Sequential` that has submodules. The *teacher* is the
dense model that the pruned model is trained to match. A block is *pruned* if one of its weights
has a pruning mask.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from asp.calibration.batches import Padding
from asp.calibration.outputs import float_tensors_of, logits_of
from asp.evaluation.divergence import relative_squared_error
from asp.state import model_state
from asp.state.weights import named_modules, unwrapped_key


class BlockOutputs(contextlib.ExitStack):
    """A context that records the outputs of the model's pruned blocks, and of the teacher's."""

    def __init__(self, model: nn.Module, teacher: nn.Module) -> None:
        super().__init__()
        teachers = dict(named_modules(teacher))
        # `unwrapped_key` drops name levels that wrappers such as `torch.compile` add.
        blocks = [(unwrapped_key(name), block) for name, block in _pruned_blocks(model)]
        self._pairs = [(block, teachers[name]) for name, block in blocks if name in teachers]
        self._outputs: dict[nn.Module, Tensor] = {}
        for block in (block for pair in self._pairs for block in pair):
            self.enter_context(block.register_forward_hook(self._record))

    def loss(self, output: object, padding: Padding) -> Tensor | None:
        """Return the blocks' mean relative squared error in the two models' latest forward passes.

        The tokens that `padding` marks are left out. The result is None if no block gave outputs of
        one shape in both models. It is also None if the logits in the model's `output` have at
        least as many entries as the last block's output, as in a language model. Such logits carry
        enough information by themselves.
        """
        seen, self._outputs, logits = self._outputs, {}, logits_of(output)
        pairs = [(seen[a], seen[b]) for a, b in self._pairs if a in seen and b in seen]
        pairs = [(hidden, target) for hidden, target in pairs if hidden.shape == target.shape]
        if not pairs or (logits is not None and logits.numel() >= pairs[-1][0].numel()):
            return None
        return relative_squared_error([a for a, _ in pairs], [b for _, b in pairs], padding)

    def _record(self, block: nn.Module, inputs: object, output: object) -> None:
        if tensors := float_tensors_of(output):
            self._outputs[block] = tensors[0]


def _pruned_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and module of each outermost block that contains a masked weight."""
    for name, child in module.named_children():
        is_block = isinstance(module, (nn.ModuleList, nn.Sequential)) and any(child.children())
        if is_block and not isinstance(child, nn.ModuleList) and model_state.masked_weights(child):
            yield prefix + name, child
        else:
            yield from _pruned_blocks(child, f"{prefix}{name}.")
