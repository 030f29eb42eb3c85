"""Greedy decoding of a Llama with a key-value cache on ONNX Runtime, in a bare loop."""

from collections.abc import Callable

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.peers import onnx_session


class Step(nn.Module):
    """(new tokens, each layer's keys and values) -> (last logits, the longer keys and values)"""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, past: list[Tensor]) -> list[Tensor]:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        seen = torch.arange(past[0].shape[2] + tokens.shape[1])
        positions = torch.arange(tokens.shape[1]) + past[0].shape[2]
        mask = torch.where(seen <= positions[:, None], 0.0, torch.finfo().min)[None, None]
        logits = self.model(tokens, mask, positions[None], cache, logits_to_keep=1).logits
        return [logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))]


def greedy(model: nn.Module, prompt: Tensor, new_tokens: int) -> Callable[[], Tensor]:
    config, dynamic = model.config, torch.export.Dim.DYNAMIC
    past = [
        torch.zeros(1, config.num_key_value_heads, 3, config.head_dim)
        for _ in range(2 * config.num_hidden_layers)
    ]
    shapes = ({1: dynamic}, [{2: dynamic}] * len(past))
    session = onnx_session(Step(model).eval(), (prompt, past), dynamic_shapes=shapes)
    names = [node.name for node in session.get_inputs()]

    def generate() -> Tensor:
        text, cache = [prompt.numpy()], [each[:, :, :0].numpy() for each in past]
        for _ in range(new_tokens):
            logits, *cache = session.run(None, dict(zip(names, [text[-1], *cache], strict=True)))
            logits[..., config.eos_token_id] = -np.inf  # as min_new_tokens does
            text.append(logits.argmax(axis=-1))
        return torch.from_numpy(np.concatenate(text, axis=1))

    return generate
